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

_INT64 = ir.DataType.INT64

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
        if op_type == "Cast" and attributes["to"] == ir.DataType.BOOL and self._is_a_part(*inputs):
            # OpenVINO refuses this Cast of one of a node's several outputs.
            return [self("Not", self("Equal", *inputs, self.number(0, *inputs)))]
        outputs = super().multi_output(count, op_type, *inputs, **attributes)
        node = self.nodes[-1]
        arrays = {str(v.name): self.constants[v] for v in inputs if v in self.constants}
        if op_type == "Scan":
            _declare_by_body(node)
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

    def unless_empty(self, is_empty: Value, empty: Branch, loops: Branch) -> Values:
        """Leave that case to `scan`. OpenVINO can give wrong values for a Scan inside an If."""
        return loops()

    def size(self, x: Value, axis: int) -> Value:
        size = _sizes(x)[axis]
        return self("Shape", x, start=axis, end=axis + 1) if size is None else self.ints(size)

    def swap_leading_axes(self, flag: Value, *sequences: Value) -> Values:
        if self.is_zeros(flag):
            return sequences
        return [self("Transpose", x, perm=[1, 0, 2]) for x in sequences]

    def mask_over_time(self, mask: Value, sequence: Value) -> Value:
        return mask if self.is_zeros(mask) else super().mask_over_time(mask, sequence)

    def unless_padded(self, is_padding: Value, state: Value, updated: Value) -> Value:
        if self.is_zeros(is_padding):
            return updated
        return super().unless_padded(is_padding, state, updated)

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

        # A Scan fails on an empty sequence, so that gets one step, whose results are dropped.
        steps, zero = self.size(scanned[0], 0), self.ints(0)
        is_empty = self("Equal", steps, zero)
        pads = self(
            "Concat", self.ints(0, 0, 0), self.cast(is_empty, _INT64), self.ints(0, 0), axis=0
        )
        padded = [self._padded(x, pads) for x in scanned]
        outputs = super().scan(typed_step, states, padded, reverse=reverse)
        outputs = self._with_captures_as_states(outputs, count := len(states))
        finals = (self("Where", is_empty, *pair) for pair in zip(states, outputs, strict=False))
        cut = (self._as_sized(self("Slice", y, zero, steps, zero), y) for y in outputs[count:])
        return [*finals, *cut]

    def _padded(self, x: Value, pads: Value) -> Value:
        if x.dtype == ir.DataType.BOOL:  # Runtimes lack a Pad of booleans.
            return self.cast(self._padded(self.cast(x, ir.DataType.INT32), pads), ir.DataType.BOOL)
        return self._as_sized(self("Pad", x, pads), x)

    @staticmethod
    def _as_sized(result: Value, sequence: Value) -> Value:
        """State that only the number of steps differs, which ONNX does not infer."""
        result.shape = ir.Shape((None, *_sizes(sequence)[1:]))
        return result

    def _with_captures_as_states(self, outputs: Values, count: int) -> Values:
        """Hand the last Scan each outer value that it reads as a state that never changes.

        OpenVINO refuses a Scan whose body reads an outer value that is no constant.
        """
        scan = self.nodes[-1]
        body = scan.attributes["body"].as_graph()
        read = (value for node in body for value in node.inputs if value)
        outer = [v for v in dict.fromkeys(read) if v.graph is not body and v not in self.constants]
        if not outer:
            return outputs
        for value in reversed(outer):
            given, kept = (self._value(value.dtype, _sizes(value)) for _ in range(2))
            for user, index in value.uses():
                if user.graph is body:
                    user.replace_input_with(index, given)
            body.append(ir.node("Identity", [given], outputs=[kept]))
            body.inputs.insert(count, given)
            body.outputs.insert(count, kept)
        inputs = [*scan.inputs[:count], *outer, *scan.inputs[count:]]
        self.nodes.pop().resize_inputs(0)
        results = self.multi_output(len(body.outputs), "Scan", *inputs, **scan.attributes)
        return [*results[:count], *results[count + len(outer) :]]

    def _is_a_part(self, value: Value) -> bool:
        node = self.originals.get(value, value).producer()
        return node is not None and len(node.outputs) > 1

    def _value(self, dtype: Any, sizes: Sizes) -> Value:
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


def _declare_by_body(scan: ir.Node) -> None:
    """Give the outputs of a Scan the types and shapes that its body returns."""
    body = scan.attributes["body"].as_graph()
    states = len(scan.inputs) - scan.attributes.get_int("num_scan_inputs", 0)
    for index, (outer, inner) in enumerate(zip(scan.outputs, body.outputs, strict=True)):
        steps = (None,) if index >= states else ()
        outer.type, outer.shape = inner.type, ir.Shape((*steps, *_sizes(inner)))
