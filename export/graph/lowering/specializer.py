"""A builder for one known node, which computes whatever that node's constants decide.

A fallback function serves every node of its op, so it branches on attributes and measures its
inputs. Written through this builder, the same body keeps only what one node needs.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir import Value

from trtrnn.export.graph.fallbacks.builder import Branch, Builder, Values
from trtrnn.export.graph.onnx_api import evaluate_node, infer_node

Sizes = tuple[int | None, ...]

_TENSOR_OF: dict[str, Callable[[Any], NDArray[Any]]] = {
    "value": lambda tensor: tensor.numpy(),
    "value_float": lambda number: np.array(number, np.float32),
    "value_int": lambda number: np.array(number, np.int64),
    "value_ints": lambda numbers: np.array(numbers.value, np.int64),
}


class Specializer(Builder):
    """Folds constants and leaves out idle nodes, as each node is written.

    A constant is a value with no producer, which whoever inserts the nodes must store.
    """

    def __init__(self, opset: int, attributes: Mapping[str, Any]) -> None:
        super().__init__()
        self._opset, self._attributes = opset, attributes
        self.constants: dict[Value, NDArray[Any]] = {}
        self.originals: dict[Value, Value] = {}
        """The value of the model for which each result of `given` stands."""

    def given(self, value: Value, dtype: int, sizes: Sizes, array: NDArray[Any] | None) -> Value:
        """Return a stand-in for a value of the model, whose own declared shape may be wrong."""
        stand_in = self._value(dtype, sizes) if array is None else self.constant(array)
        if array is None or value.is_initializer():
            self.originals[stand_in] = value
        return stand_in

    def constant(self, array: NDArray[Any]) -> Value:
        value = self._value(ir.DataType.from_numpy(array.dtype), array.shape)
        self.constants[value] = array
        return value

    def is_zeros(self, value: Value) -> bool:
        return value in self.constants and not self.constants[value].any()

    def cast(self, x: Value, dtype: int) -> Value:
        return self("Cast", x, to=int(dtype))

    def multi_output(self, count: int, op_type: str, *inputs: Any, **attributes: Any) -> Values:
        if op_type == "Constant":
            [(field, content)] = attributes.items()
            return [self.constant(_TENSOR_OF[field](content))]
        if op_type == "CastLike":
            return [self.cast(inputs[0], inputs[1].dtype)]
        if (same := self._unchanged(op_type, inputs, attributes)) is not None:
            return [same]
        outputs = super().multi_output(count, op_type, *inputs, **attributes)
        node = self.nodes[-1]
        arrays = {str(v.name): self.constants[v] for v in inputs if v in self.constants}
        if op_type in ("If", "Scan"):
            _declare_by_subgraph(node)
        # A subgraph returns a constant through an Identity, which must stay.
        elif op_type != "Identity" and all(v in self.constants for v in inputs):
            with np.errstate(all="ignore"):
                results = evaluate_node(self.nodes.pop(), arrays, self._opset)
            return list(map(self.constant, results))
        else:
            infer_node(node, arrays, self._opset)
        return outputs

    def attribute(self, name: str, kind: ir.AttributeType = ir.AttributeType.INT) -> Value:
        return self.constant(np.array(self._attributes[name], np.int64))

    def choose(self, attribute: str, *branches: Branch, first: int = 0) -> Values:
        return branches[min(self._attributes[attribute], len(branches) - 1)]()

    def size(self, x: Value, axis: int) -> Value:
        size = _sizes(x)[axis]
        return self("Shape", x, start=axis, end=axis + 1) if size is None else self.ints(size)

    def swap_leading_axes(self, flag: Value, *sequences: Value) -> Values:
        if self.is_zeros(flag):
            return sequences
        return [self("Transpose", x, perm=[1, 0, 2]) for x in sequences]

    def mask_over_time(self, mask: Value, sequence: Value) -> Value:
        return mask if self.is_zeros(mask) else super().mask_over_time(mask, sequence)

    def over_time(self, x: Value, sequence: Value) -> Value:
        is_fixed = x in self.constants and _sizes(x)[0] == 1
        return x if is_fixed else super().over_time(x, sequence)

    def scan(
        self, step: Callable[..., Values], states: Values, sequences: Values, *, reverse: bool
    ) -> Values:
        """Append a Scan. A constant of one step stands for every step, and is not scanned."""
        fixed = {
            x: self.constant(self.constants[x][0])
            for x in sequences
            if x in self.constants and _sizes(x)[0] == 1
        }
        scanned = [x for x in sequences if x not in fixed]

        def typed_step(*inputs: Value) -> Values:
            for index, (inner, outer) in enumerate(zip(inputs, [*states, *scanned], strict=True)):
                inner.type = outer.type
                inner.shape = ir.Shape(_sizes(outer)[index >= len(states) :])
            frames = iter(inputs[len(states) :])
            return step(*inputs[: len(states)], *(fixed.get(x) or next(frames) for x in sequences))

        return super().scan(typed_step, states, scanned, reverse=reverse)

    def _value(self, dtype: int, sizes: Sizes) -> Value:
        type_ = ir.TensorType(ir.DataType(dtype))
        return Value(name=self._name("value"), type=type_, shape=ir.Shape(sizes))

    def _unchanged(self, op_type: str, inputs: Values, attributes: Any) -> Value | None:
        """Return the input that this node would only pass on, if there is one."""
        x, arrays = inputs[0], [self.constants.get(value) for value in inputs]
        match op_type, arrays:
            case "Cast", _ if x.dtype == attributes["to"]:
                return x
            case "Where", _ if self.is_zeros(x) and _fit_into(inputs[:2], inputs[2]):
                return inputs[2]
            case "Tile", [_, np.ndarray() as counts] if (counts == 1).all():
                return x
            case "Slice", [_, np.ndarray() as start, np.ndarray() as end, np.ndarray() as axis]:
                with contextlib.suppress(ValueError):  # It has several axes.
                    if (start.item(), end.item()) == (0, _sizes(x)[axis.item()]):
                        return x
            case "Mul", _:
                for index, array in enumerate(arrays):
                    other = inputs[1 - index]
                    if array is not None and (array == 1).all():
                        return other if _fit_into([inputs[index]], other) else None
        return None


def _sizes(value: Value) -> Sizes:
    assert value.shape is not None, f"the rank of {value.name} is unknown"
    return tuple(size if isinstance(size, int) else None for size in value.shape)


def _fit_into(values: Values, target: Value) -> bool:
    """Return whether broadcasting with these values leaves the target's shape as it is."""
    wanted = _sizes(target)[::-1]
    return all(
        len(sizes := _sizes(value)[::-1]) <= len(wanted)
        and all(n == 1 or (n is not None and n == m) for n, m in zip(sizes, wanted, strict=False))
        for value in values
    )


def _declare_by_subgraph(node: ir.Node) -> None:
    """Give the outputs of an If or a Scan the types and shapes that its subgraph returns."""
    is_scan = node.op_type == "Scan"
    graph = node.attributes["body" if is_scan else "else_branch"].as_graph()
    states = len(node.inputs) - node.attributes.get_int("num_scan_inputs", 0)
    for index, (outer, inner) in enumerate(zip(node.outputs, graph.outputs, strict=True)):
        steps = (None,) if is_scan and index >= states else ()
        outer.type, outer.shape = inner.type, ir.Shape((*steps, *_sizes(inner)))
