"""The graph around a recurrence: what a step reads from it, and the nodes that are added to it."""

import contextlib
import functools
import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtrnn.cell.errors import Refusal
from trtrnn.export.graph.editing import Editor, prune
from trtrnn.export.graph.lifting import integers
from trtrnn.export.graph.lifting.integers import Integers, Linear, NotLinear
from trtrnn.export.graph.lifting.moves import is_move, moved
from trtrnn.export.graph.lifting.shapes import Dims, Shapes, Size
from trtrnn.export.graph.queries import is_onnx_op

# A larger constant is no shape, and no loop's index.
_MOST_INTEGERS = 64

# NumPy, ONNX's evaluator and the rules raise these for a node that is not valid.
MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError),
    *(ArithmeticError, RuntimeError, MemoryError),
)


@contextlib.contextmanager
def scope_before(node: ir.Node, g: Editor, shapes: Shapes) -> Iterator["Scope"]:
    """Add nodes and weights before this node, and remove those that are unused in the end.

    So a `Refusal` leaves the graph as it was. An invalid node becomes one too.
    """
    graph = node.graph
    assert isinstance(graph, ir.Graph)
    old = {*graph, *graph.initializers.values()}
    g.before(node)
    try:
        yield Scope(g, shapes)
    except MALFORMED as error:
        raise Refusal(f"has inputs or attributes that do not fit it: {error}") from error
    finally:
        prune(*(new.outputs[0] for new in graph if new not in old))
        prune(*(weight for weight in graph.initializers.values() if weight not in old))


class Scope:
    """Answers questions about the values that are the same at every step, and computes new ones."""

    def __init__(self, g: Editor, shapes: Shapes) -> None:
        self.g, self.shapes = g, shapes
        self.array = functools.cache(g.compute)
        """Returns a value's elements, or None if a run can change them."""
        self.integers = functools.cache(self._integers)
        """Returns a value in terms of sizes and of other scalars, or raises `NotLinear`."""
        self._derived: dict[Hashable, ir.Value] = {}

    def __call__(self, op_type: str, *inputs: ir.Value | tuple[int, ...], **given: Any) -> ir.Value:
        """Add a node, unless an earlier call has added the same. A tuple is a constant."""
        if (key := (op_type, inputs, repr(given))) not in self._derived:
            values = [self.g.ints(*x) if isinstance(x, tuple) else x for x in inputs]
            self._derived[key] = self.g(op_type, *values, **given)
        return self._derived[key]

    def scalar(self, number: Linear) -> ir.Value:
        """Compute the first value of an integer, as a tensor with no axes."""
        total = self.g.shared_weight(np.array(number.offset, np.int64), "constant")
        for unknown, factor in sorted(number.terms, key=lambda term: getattr(term[0], "name", "")):
            if isinstance(unknown, Size):
                unknown = self("Shape", unknown.value, start=unknown.axis, end=unknown.axis + 1)
            elif isinstance(unknown, ir.Value):
                unknown = self("Cast", unknown, to=int(ir.DataType.INT64))
            else:
                raise Refusal("counts its steps by the size of the batch")
            term = self("Squeeze", unknown)
            if (number.offset, len(number.terms), factor) == (0, 1, 1):
                return term
            total = self("Add", total, self("Mul", term, self.scalar(Linear(factor))))
        return total

    def _integers(self, value: ir.Value) -> Integers:
        if (array := self.array(value)) is not None:
            if array.size > _MOST_INTEGERS:
                raise NotLinear
            return integers.from_array(array)
        if node := value.producer():
            with contextlib.suppress(NotLinear):
                return self._outputs_of(node)[value.index() or 0]
        dims = self.shapes.dims(value)
        if not self.shapes.dtype(value).is_integer() or any(size != 1 for size in dims):
            raise NotLinear
        return np.full([1] * len(dims), Linear.of(value), object)

    def _outputs_of(self, node: ir.Node) -> list[Integers]:
        inputs = list(filter(None, node.inputs))
        if is_move(node):
            return moved(node, self.integers, self._constant, self.g.opset)
        if is_onnx_op(node, *integers.ARITHMETIC):
            return [integers.computed(node.op_type, *map(self.integers, inputs))]
        if is_onnx_op(node, "Cast"):
            return [integers.converted(node, self.integers(inputs[0]))]
        if is_onnx_op(node, "Shape", "Size"):
            return [sizes(node, self.shapes.dims(inputs[0]))]
        if is_onnx_op(node, "SequenceLength") and (split := unstacked(inputs[0])):
            tensor, axis, _ = split
            return [np.array(Linear.of(self.shapes.dims(tensor)[axis]), object)]
        raise NotLinear

    def _constant(self, value: ir.Value) -> NDArray[Any]:
        if (array := self.array(value)) is None:
            raise NotLinear
        return array


def sizes(node: ir.Node, dims: Dims | tuple[Hashable, ...]) -> Integers:
    """Return the result of a Shape or a Size node."""
    axes = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
    listed = [Linear.of(size) for size in dims[axes]]
    return np.array(
        math.prod(listed, start=integers.ONE) if node.op_type == "Size" else listed, object
    )


def unstacked(sequence: ir.Value) -> tuple[ir.Value, int, bool] | None:
    """Return the tensor whose slices a sequence holds, their axis, and whether they keep it."""
    node = sequence.producer()
    if not (node and is_onnx_op(node, "SplitToSequence") and (tensor := node.inputs[0])):
        return None
    keeps_axis = bool(node.attributes.get_int("keepdims", 1))
    if len(node.inputs) > 1 and node.inputs[1]:
        size = ir.convenience.get_const_tensor(node.inputs[1])
        if size is None or size.numpy().tolist() != 1:
            return None
        keeps_axis = True
    return tensor, node.attributes.get_int("axis", 0), keeps_axis
