"""The op table as Python objects: what each op takes, the shapes it gives, and running it."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trtrnn.native import abi
from trtrnn.native.files import library_path

DOMAIN = "ai.trtrnn"
DOMAIN_VERSION = 1

# In the table's order. An empty tuple stands for a missing attribute.
Attributes = tuple[int | tuple[int, ...], ...]


class TensorType(NamedTuple):
    dtype: int
    shape: tuple[int, ...]


class Port(NamedTuple):
    name: str
    role: int


class AttributeSpec(NamedTuple):
    name: str
    is_list: bool


class Axis(NamedTuple):
    """A size: `factor` times axis `axis` of input `input`, or `factor` alone if `input` < 0."""

    name: str
    factor: int
    input: int
    axis: int
    broadcasts: bool

    def size(self, shapes: Sequence[Any]) -> Any:
        """The sizes in `shapes` may be symbols."""
        return self.factor if self.input < 0 else self.factor * shapes[self.input][self.axis]


class Rule(NamedTuple):
    axes: tuple[Axis, ...]
    optional: bool
    fill: int

    def shape(self, shapes: Sequence[Any]) -> list[Any]:
        return [axis.size(shapes) for axis in self.axes]

    def placeholder_shape(self, shapes: Sequence[Any]) -> list[Any]:
        """The shape of the constant that stands for this input where it cannot be left out."""
        return [1 if axis.broadcasts else axis.size(shapes) for axis in self.axes]


class Op:
    def __init__(self, library: ctypes.CDLL, pointer: Any) -> None:
        entry = pointer.contents
        self.library = library
        self.name: str = entry.name.decode()
        self.is_node = bool(entry.is_node)
        self.inputs = _ports(entry.inputs[: entry.input_count])
        self.outputs = _ports(entry.outputs[: entry.output_count])
        self.attributes = tuple(
            AttributeSpec(spec.name.decode(), bool(spec.is_list))
            for spec in entry.attributes[: entry.attribute_count]
        )
        self._pointer = pointer

    def dtype_of(self, port: Port, first_input: int) -> int:
        return int(self.library.trtrnn_role_dtype(port.role, first_input))

    def rules(self, attributes: Attributes) -> tuple[list[Rule], list[Rule]]:
        """Check the attributes, and return the rules of the inputs and of the outputs."""
        found = (abi.Rule * (len(self.inputs) + len(self.outputs)))()
        _call(self.library.trtrnn_shape_rules, self.node(attributes), found, len(found))
        rules = [
            Rule(tuple(map(_axis, rule.axes[: rule.rank])), bool(rule.optional), rule.fill)
            for rule in found
        ]
        return rules[: len(self.inputs)], rules[len(self.inputs) :]

    def node(self, attributes: Attributes) -> abi.Node:
        lists = [value if isinstance(value, tuple) else (value,) for value in attributes]
        packed = (abi.Attribute * len(lists))(
            *(abi.Attribute(len(v), v[: abi.MAX_RANK]) for v in lists)
        )
        return abi.Node(self._pointer, packed, len(packed))


class Plan:
    """A checked problem. Immutable, so threads may share it."""

    def __init__(
        self,
        op: Op,
        attributes: Attributes,
        inputs: Sequence[TensorType | None],
        device: abi.Device,
    ) -> None:
        tensors = (abi.Tensor * len(inputs))(*map(_tensor, inputs))
        outputs = (abi.Tensor * len(op.outputs))()
        workspace = ctypes.c_size_t()
        self._problem = abi.Problem(op.node(attributes), tensors, len(inputs), len(outputs), device)
        _call(op.library.trtrnn_plan, self._problem, outputs, workspace)
        self.outputs = [TensorType(t.dtype, tuple(t.shape[: t.rank])) for t in outputs]
        self.workspace_bytes = workspace.value
        self._run, self._schedule = op.library.trtrnn_run, op.library.trtrnn_schedule
        self._pack = struct.Struct(f"{len(inputs) + len(outputs)}P").pack

    def run(self, addresses: Sequence[int], workspace: int, executor: abi.Executor) -> None:
        """`addresses` are those of the inputs, then of the outputs; 0 for an absent one."""
        data = self._pack(*addresses)
        _call(self._run, self._problem, data, workspace, self.workspace_bytes, executor)

    def schedule(self) -> str:
        """Return the name of the schedule that `run` would take on the current device."""
        name = ctypes.c_char_p()
        _call(self._schedule, self._problem, name)
        return ctypes.string_at(name).decode()


class Core:
    def __init__(self, path: Path) -> None:
        self.library = abi.bind(path)
        pointers = itertools.takewhile(bool, map(self.library.trtrnn_op_at, itertools.count()))
        self.ops = {op.name: op for op in (Op(self.library, pointer) for pointer in pointers)}
        self.nodes = {name: op for name, op in self.ops.items() if op.is_node}

    def cpu_level(self) -> str:
        level: bytes | None = self.library.trtrnn_cpu_level()
        if level is None:
            raise RuntimeError("TRTRNN_CPU_LEVEL must be avx512, avx2 or baseline")
        return level.decode()

    def cuda_version(self) -> int:
        """Return the CUDA version of the kernels, such as 13000, or 0 if they have none."""
        return int(self.library.trtrnn_cuda_version())


@functools.cache
def core() -> Core:
    return Core(library_path("trtrnn"))


def _call(function: Any, *arguments: Any) -> None:
    error = abi.Error()
    if status := function(*arguments, error):
        raise error.exception(status)


def _ports(ports: Sequence[abi.Port]) -> tuple[Port, ...]:
    return tuple(Port(port.name.decode(), port.role) for port in ports)


def _axis(axis: abi.Axis) -> Axis:
    return Axis(axis.name.decode(), axis.factor, axis.input, axis.axis, bool(axis.broadcasts))


def _tensor(spec: TensorType | None) -> abi.Tensor:
    if spec is None:
        return abi.Tensor()
    return abi.Tensor(spec.dtype, len(spec.shape), tuple(spec.shape[: abi.MAX_RANK]))
