"""Python objects that describe the ops of the core's table, and plan and run them."""

import ctypes
import functools
import itertools
import struct
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trtrnn.native import abi
from trtrnn.native.files import library_path

DOMAIN = "ai.trtrnn"
DOMAIN_VERSION = 1

# The values of an op's attributes, in the order of `Op.attributes`. An empty tuple stands for a
# missing attribute, which gets its default if it has one. Those with defaults may also be left off
# the end.
Attributes = tuple[int | tuple[int, ...], ...]


class TensorType(NamedTuple):
    dtype: int
    shape: tuple[int, ...]


class Port(NamedTuple):
    """An input or output of an op. `Op.dtype_of` turns its role into an element type."""

    name: str
    role: int


class AttributeSpec(NamedTuple):
    """An attribute of an op, with its values' range. `default` is None if it is required."""

    name: str
    is_list: bool
    min: int
    max: int
    default: int | tuple[int, ...] | None


class Axis(NamedTuple):
    """The rule for one axis's size.

    The size is `factor` times that of axis number `axis` of input number `input`, or `factor` alone
    if `input` is negative. If `broadcasts` is true, a size of 1 is accepted too.
    """

    name: str
    factor: int
    input: int
    axis: int
    broadcasts: bool

    def size(self, shapes: Sequence[Any]) -> Any:
        """Return this axis's size, given the inputs' shapes, whose sizes may be symbols."""
        return self.factor if self.input < 0 else self.factor * shapes[self.input][self.axis]


class Rule(NamedTuple):
    """The rule for one port's shape. An optional input that is absent acts as if full of `fill`."""

    axes: tuple[Axis, ...]
    optional: bool
    fill: int

    def shape(self, shapes: Sequence[Any]) -> list[Any]:
        return [axis.size(shapes) for axis in self.axes]

    def placeholder_shape(self, shapes: Sequence[Any]) -> list[Any]:
        """Return the shape of the constant that replaces this input where it cannot be left out."""
        return [1 if axis.broadcasts else axis.size(shapes) for axis in self.axes]


class Op:
    """An entry of the op table. If `is_node`, it is also an ONNX node.

    A node is either a layer, which runs only on the CPU, or also a TensorRT plugin.
    """

    def __init__(self, library: ctypes.CDLL, pointer: Any) -> None:
        entry = pointer.contents
        self.library = library
        self.name: str = entry.name.decode()
        self.is_node = bool(entry.is_node)
        self.is_layer = entry.is_node == abi.NodeKind.LAYER
        self.inputs = _ports(entry.inputs[: entry.input_count])
        self.outputs = _ports(entry.outputs[: entry.output_count])
        self.attributes = tuple(
            _attribute_spec(library, pointer, index) for index in range(entry.attribute_count)
        )
        self.pointer = pointer

    def dtype_of(self, port: Port, first_input: int, attributes: Attributes = ()) -> int:
        """Return the port's element type. Only a layer's weights need the attributes for that."""
        if port.role == abi.WEIGHT_ROLE:
            named = dict(zip((spec.name for spec in self.attributes), attributes, strict=False))
            return abi.WEIGHT_TYPES[typing.cast(int, named["weight_type"])]
        return int(self.library.trtrnn_role_dtype(port.role, first_input))

    def rules(self, attributes: Attributes) -> tuple[list[Rule], list[Rule]]:
        """Check the attributes, and return the rules of the inputs and of the outputs."""
        found = (abi.Rule * (len(self.inputs) + len(self.outputs)))()
        handle = _unplanned(self, attributes, abi.Device.CPU)
        _call(self.library.trtrnn_handle_rules, handle.pointer, found, len(found))
        rules = [
            Rule(tuple(map(_axis, rule.axes[: rule.rank])), bool(rule.optional), rule.fill)
            for rule in found
        ]
        return rules[: len(self.inputs)], rules[len(self.inputs) :]


class _Handle:
    """Owns a trtrnn_handle, and destroys it when this object is collected."""

    def __init__(self, op: Op, make: Any, *arguments: Any) -> None:
        self.pointer, self._destroy = ctypes.c_void_p(), op.library.trtrnn_handle_destroy
        _call(make, *arguments, self.pointer)

    # weakref.finalize would also run at exit, while a daemon thread may still be using the handle.
    def __del__(self) -> None:
        self._destroy(self.pointer)


@functools.lru_cache(maxsize=256)
def _unplanned(op: Op, attributes: Attributes, device: abi.Device) -> _Handle:
    """Return a handle for plans to clone, which spares each of them the decoding of a program."""
    views = (abi.AttributeView * len(attributes))(*map(abi.AttributeView.of, attributes))
    return _Handle(op, op.library.trtrnn_handle_create, op.pointer, views, len(views), device)


class Plan:
    """An op with checked attributes and input shapes. It never changes, so threads may share it."""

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
        original = _unplanned(op, attributes, device)
        self._handle = _Handle(op, op.library.trtrnn_handle_clone, original.pointer)
        arguments = tensors, len(tensors), outputs, len(outputs), workspace
        _call(op.library.trtrnn_handle_plan, self._handle.pointer, *arguments)
        self.outputs = [TensorType(t.dtype, tuple(t.shape[: t.rank])) for t in outputs]
        self.workspace_bytes = workspace.value
        self._run, self._schedule = op.library.trtrnn_handle_run, op.library.trtrnn_handle_schedule
        self._pack = struct.Struct(f"{len(inputs) + len(outputs)}P").pack

    def run(self, addresses: Sequence[int], workspace: int, executor: abi.Executor) -> None:
        """Run the op, or on CUDA enqueue it.

        `addresses` are those of the inputs, then of the outputs, with 0 for an absent tensor.
        `workspace` is the address of at least `workspace_bytes` bytes.
        """
        data, count, size = self._pack(*addresses), len(addresses), self.workspace_bytes
        _call(self._run, self._handle.pointer, data, count, workspace, size, executor)

    def schedule(self) -> str:
        """Return the name of the schedule that `run` would take on the current device."""
        name = ctypes.c_char_p()
        _call(self._schedule, self._handle.pointer, name)
        return ctypes.string_at(name).decode()


class Core:
    """A loaded core library. `ops` holds its whole table by name, and `nodes` the ONNX nodes.

    `layers` and `plugins` hold the two kinds of nodes.
    """

    def __init__(self, path: Path) -> None:
        self.library = abi.bind(path)
        pointers = itertools.takewhile(bool, map(self.library.trtrnn_op_at, itertools.count()))
        self.ops = {op.name: op for op in (Op(self.library, pointer) for pointer in pointers)}
        self.nodes = {name: op for name, op in self.ops.items() if op.is_node}
        self.layers = {name: op for name, op in self.nodes.items() if op.is_layer}
        self.plugins = {name: op for name, op in self.nodes.items() if not op.is_layer}

    def cpu_level(self) -> str:
        """Return the instruction set of the CPU kernels: "avx512", "avx2" or "baseline"."""
        level: bytes | None = self.library.trtrnn_cpu_level()
        if level is None:
            raise RuntimeError(
                "TRTRNN_CPU_LEVEL must be avx512, avx2 or baseline. `make demo` builds only this "
                "CPU's best level, so run `make install` for the others."
            )
        return level.decode()

    def cuda_version(self) -> int:
        """Return the CUDA version of the kernels, such as 13000, or 0 for a CPU-only build."""
        return int(self.library.trtrnn_cuda_version())


@functools.cache
def core() -> Core:
    """Return the installed core library, which the first call loads."""
    return Core(library_path("trtrnn"))


def _call(function: Any, *arguments: Any) -> None:
    error = abi.Error()
    if status := function(*arguments, error):
        raise error.exception(status)


def _attribute_spec(library: ctypes.CDLL, op: Any, index: int) -> AttributeSpec:
    spec, view = op.contents.attributes[index], abi.AttributeView()
    _call(library.trtrnn_attribute_default, op, index, view)
    default = None
    if view.count:
        default = tuple(view.values[: view.count]) if spec.is_list else view.values[0]
    return AttributeSpec(spec.name.decode(), bool(spec.is_list), spec.min, spec.max, default)


def _ports(ports: Sequence[abi.Port]) -> tuple[Port, ...]:
    return tuple(Port(port.name.decode(), port.role) for port in ports)


def _axis(axis: abi.Axis) -> Axis:
    return Axis(axis.name.decode(), axis.factor, axis.input, axis.axis, bool(axis.broadcasts))


def _tensor(spec: TensorType | None) -> abi.Tensor:
    if spec is None:
        return abi.Tensor()
    return abi.Tensor(spec.dtype, len(spec.shape), tuple(spec.shape[: abi.MAX_RANK]))
