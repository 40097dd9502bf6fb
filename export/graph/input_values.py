"""Finding the values that an input should take, from the nodes that it reaches.

An input holds lengths if it reaches the lengths of a recurrent node or is compared with a row of
step numbers, and ids if it indexes a table. One that decides a branch has values worth trying.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtrnn.export.graph.data_flow import DataFlow, Edge, anything, copies, operand, reads_elements
from trtrnn.export.graph.declarations import declared_shape
from trtrnn.export.graph.input_axes import Size, size_of
from trtrnn.export.graph.queries import is_onnx_op
from trtrnn.export.graph.recurrences import layer_of

_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg")
# Each result of these is about as large as an element of the first input, or of any for Min or Max.
_BOUNDING = ("Clip", "Relu", "Abs", "Mod", "Floor", "Ceil", "Round", "TopK", "ReverseSequence")
_REDUCING = ("ReduceMax", "ReduceMin", "ReduceMean", "ReduceSum")

# This input of each operator sets the size of a result, or a number of steps.
_SIZING = {"ConstantOfShape": 0, "Loop": 0} | dict.fromkeys(("Range", "Expand", "Tile", "Pad"), 1)

# A constant with more elements than this is a table, and not a list of cases.
_MOST_CASES = 16

# Lengths that are fractions of an axis are made as if it had this many steps. Any number would do.
_FINE_STEPS = 1024


class Use(NamedTuple):
    """A place where `scale * input + offset` is a length along an axis, or an index into it."""

    is_length: bool
    size: Size
    scale: float = 1
    offset: float = 0
    allocates: bool = False
    """Whether the input sets a size here, so that a large value takes much memory or time."""


class _Path(NamedTuple):
    """What has become of an input on its way to a value: about `scale * input + offset`."""

    scale: float = 1
    offset: float = 0
    exact: bool = True
    """Whether only constants took part in the arithmetic."""
    relative: bool = False
    """Whether it was multiplied by a size, as lengths are that count in fractions of an axis."""
    summed: bool = False


def find_uses(flow: DataFlow, value: ir.Value, time_axes: Sequence[str]) -> list[Use]:
    """Return the places where an input is used as lengths, as ids or as a size."""
    is_vector = sum(size != 1 for size in declared_shape(value) or ()) <= 1
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    uses: list[Use] = []
    masks: list[Use] = []
    for reached, path in _paths(flow, value).items():
        for node, index in reached.uses():
            if path.scale <= 0 or not (found := _use_at(flow, node, index, path)):
                continue
            use, measured = found
            if path.summed:  # The sum of a mask is its length.
                masks += [Use(False, 2)] * (use.is_length and not is_vector)
            elif not use.is_length:
                uses += [use._replace(scale=path.scale, offset=path.offset)] * path.exact
            elif is_vector and path.relative and is_float:
                uses.append(Use(True, _FINE_STEPS, scale=_FINE_STEPS))
            elif is_vector and use.size is not None and path.exact:
                uses.append(use._replace(scale=path.scale, offset=path.offset))
            elif is_vector:
                # A model that shortens the sequence shortens its lengths alike.
                uses.append(Use(True, _time_axis_behind(flow, measured, time_axes)))
    sizes = [Use(False, None, allocates=True)] if not is_float and _sets_a_size(flow, value) else []
    return (uses or masks) + sizes


def _sets_a_size(flow: DataFlow, value: ir.Value) -> bool:
    sizes = (operand(n, _SIZING[n.op_type]) for n in flow.nodes if is_onnx_op(n, *_SIZING))
    return value in flow.upstream(sizes, reads_elements)


def _use_at(
    flow: DataFlow, node: ir.Node, index: int, path: _Path
) -> tuple[Use, ir.Value | None] | None:
    """Return what this input of the node is, and the value whose axis it refers to."""
    first = operand(node, 0)
    if (layer := layer_of(node)) and layer.lengths is node.inputs[index]:
        return Use(True, size_of(first, int(layer.batch_first))), first
    if is_onnx_op(node, "ReverseSequence") and index == 1:
        return Use(True, size_of(first, node.attributes.get_int("time_axis", 0))), first
    if is_onnx_op(node, "Gather", "GatherElements") and index == 1:
        size = size_of(first, node.attributes.get_int("axis", 0))
        return None if size is None else (Use(False, size), first)
    if is_onnx_op(node, "GatherND") and index == 1 and size_of(node.inputs[1], -1) == 1:
        size = size_of(first, node.attributes.get_int("batch_dims", 0))
        return None if size is None else (Use(False, size), first)
    if is_onnx_op(node, "OneHot") and index == 0:
        size = _size_in(flow, operand(node, 1))
        return None if size is None else (Use(False, size), None)
    if is_onnx_op(node, *_COMPARISONS):
        other = operand(node, 1 - index)
        for size in _counted_sizes(flow, other):
            # Comparing ids with every possible one makes a one-hot vector.
            return Use(node.op_type != "Equal" or size is None, size), other
    ends = {"Range": 1, "Slice": 2, "Loop": 0}
    if is_onnx_op(node, *ends) and index == ends[node.op_type] and path.exact:
        return Use(True, None), first
    return None


def _counted_sizes(flow: DataFlow, value: ir.Value | None) -> Iterator[Size]:
    """Yield the length of each row of numbers 0, 1, 2 and so on that `value` is made from."""
    for source in flow.upstream([value], _keeps_magnitude):
        node = source.producer()
        if node is not None and is_onnx_op(node, "Range"):
            start = flow.constant(operand(node, 0))
            from_zero = start is not None and not start.any()
            yield _size_in(flow, operand(node, 1)) if from_zero else None
        elif source in flow.step_numbers or (node is not None and is_onnx_op(node, "CumSum")):
            yield None
        elif node is None or is_onnx_op(node, "Constant"):
            row = flow.constant(source)
            if row is not None and row.size > 2 and (row.ravel() == np.arange(row.size)).all():
                # A slice of a stored row is as long as some axis, and not as the whole row.
                whole = value is not None and row.size in (declared_shape(value) or ())
                yield row.size if whole else None


def _size_in(flow: DataFlow, value: ir.Value | None) -> Size:
    """Return the size that a value of one element holds."""
    if (array := flow.constant(value)) is not None and array.size == 1:
        return int(array.item())
    node, position = value and value.producer(), 0
    while node and is_onnx_op(
        node, "Gather", "Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"
    ):
        if node.op_type == "Gather":
            if (index := flow.constant(operand(node, 1))) is None or index.size != 1:
                return None
            position = int(index.item())
        node = node.inputs[0] and node.inputs[0].producer()
    if not node or not is_onnx_op(node, "Shape"):
        return None
    start = node.attributes.get_int("start", 0)
    return size_of(node.inputs[0], start + position) if position >= 0 else None


def _time_axis_behind(flow: DataFlow, value: ir.Value | None, time_axes: Sequence[str]) -> Size:
    """Return a time axis of the inputs, and if possible of one that `value` is computed from."""
    sources = [source for source in flow.upstream([value], anything) if source in flow.inputs]
    shapes = [declared_shape(source) or () for source in (*sources, *flow.inputs)]
    dynamic = (axis for shape in shapes for axis in shape if axis in time_axes)
    # Failing that, time is fixed, and is most likely the longest axis that is not the features.
    fixed = (size for shape in shapes for size in shape[: max(2, len(shape) - 1)])
    return next(dynamic, None) or max((n for n in fixed if isinstance(n, int)), default=None)


def find_cases(flow: DataFlow, value: ir.Value) -> list[float]:
    """Return the values of an input that lie on each side of the conditions that read it."""
    deciding = set(flow.upstream(_conditions(flow), reads_elements))
    is_single = all(size == 1 for size in declared_shape(value) or ())
    is_whole = not (value.dtype and value.dtype.is_floating_point())
    cases = [
        case
        for node, bound, unit in _bounds(flow, value)
        if is_single or node.outputs[0] in deciding
        for case in _around(bound, unit, whole=is_whole)
    ]
    is_flag = value.dtype == ir.DataType.BOOL
    if (is_flag and is_single) or (value in deciding and (is_flag or (is_single and not cases))):
        return [1, 0]
    return list(dict.fromkeys(cases))


def find_critical_sizes(flow: DataFlow) -> list[int]:
    """Return the sizes on each side of the conditions that read a shape."""
    deciding = set(flow.upstream(_conditions(flow), reads_elements))
    shapes = [n.outputs[0] for n in flow.nodes if is_onnx_op(n, "Shape", "Size")]
    sizes = {
        int(size)
        for shape in deciding.intersection(shapes)
        for node, bound, unit in _bounds(flow, shape)
        if node.outputs[0] in deciding
        for size in _around(bound, unit, whole=True)
    }
    return sorted(size for size in sizes if size > 0)


def _conditions(flow: DataFlow) -> list[ir.Value | None]:
    tested = {"If": 0, "Loop": 1}
    return [operand(n, tested[n.op_type]) for n in flow.nodes if is_onnx_op(n, *tested)]


def _bounds(flow: DataFlow, value: ir.Value) -> Iterator[tuple[ir.Node, float, float]]:
    """Yield each comparison of the value with a constant, and the value that makes them equal.

    The third item is the change in the value that changes the compared number by one.
    """
    for reached, path in _paths(flow, value).items():
        for node, index in reached.uses():
            if is_onnx_op(node, *_COMPARISONS) and path.scale:
                array = flow.constant(operand(node, 1 - index))
                if array is not None and array.size <= _MOST_CASES:
                    bounds = ((float(n) - path.offset) / path.scale for n in array.flat)
                    unit = 1 / abs(path.scale)
                    yield from ((node, b, unit) for b in bounds if math.isfinite(b + unit))


def _around(bound: float, unit: float, *, whole: bool) -> list[float]:
    if whole:  # A division of integers rounds a smaller step away.
        return [round(bound) + sign * math.ceil(unit) for sign in (0, 1, -1)]
    step = max(abs(bound), 1) / 64  # This is more than bfloat16 rounds away.
    return [bound, bound + step, bound - step]


def _keeps_magnitude(node: ir.Node, index: int) -> bool:
    if is_onnx_op(node, *_BOUNDING, *_REDUCING, "Div"):
        return index == 0
    return copies(node, index) or is_onnx_op(node, "Min", "Max", *_ARITHMETIC)


def _paths(flow: DataFlow, start: ir.Value) -> dict[ir.Value, _Path]:
    """Return the values that hold the elements of `start`, after at most some arithmetic."""
    paths = {start: _Path()}
    for edge in flow.walk(start, _keeps_magnitude):
        # The second output of TopK is the order of the elements.
        is_order = edge.node and is_onnx_op(edge.node, "TopK") and edge.target.index() == 1
        if edge.source in paths and not is_order:
            paths[edge.target] = _extended(flow, paths[edge.source], edge)
    return paths


def _extended(flow: DataFlow, path: _Path, edge: Edge) -> _Path:
    node = edge.node
    if node is None or not is_onnx_op(node, *_ARITHMETIC, "ReduceSum"):
        return path
    if node.op_type == "ReduceSum":
        return path._replace(summed=True)
    if node.op_type == "Neg":
        return path._replace(scale=-path.scale, offset=-path.offset)
    other = operand(node, 1 - edge.operand)
    if (array := flow.constant(other)) is None:
        makers = filter(None, (value.producer() for value in flow.upstream([other], copies)))
        by_size = node.op_type == "Mul" and any(is_onnx_op(maker, "Shape") for maker in makers)
        return path._replace(exact=False, relative=path.relative or by_size)
    number = float(array.max())
    if node.op_type == "Add":
        return path._replace(offset=path.offset + number)
    if node.op_type == "Sub" and edge.operand == 0:
        return path._replace(offset=path.offset - number)
    if node.op_type == "Sub":
        return path._replace(scale=-path.scale, offset=number - path.offset)
    factor = 1 / number if node.op_type == "Div" and number else number
    return path._replace(scale=path.scale * factor, offset=path.offset * factor)
