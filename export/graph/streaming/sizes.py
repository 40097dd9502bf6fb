"""The rules for numbers that follow the length, and for the tensors that are made from them.

In the streaming graph such a number is what the whole graph would compute for the chunk alone.
"""

from fractions import Fraction

import numpy as np
import onnx_ir as ir

from trtrnn.export.graph.data_flow import operand
from trtrnn.export.graph.streaming.conversion import Conversion, replaced
from trtrnn.export.graph.streaming.tracks import Size, Track, Why

# The operand that gives each of these its shape.
_SHAPE_OPERANDS = {"ConstantOfShape": 0, "Expand": 1, "Tile": 1}


def shape(g: Conversion, node: ir.Node) -> None:
    """Convert a Shape or a Size."""
    [value], [result] = filter(None, node.inputs), node.outputs
    _mark(g, node)
    if (track := g.tracks.get(value)) and node.op_type == "Shape" and not track.is_regular:
        rank, get = len(g.measured.shape(value)), node.attributes.get_int
        corrections = replaced([0] * rank, track.axis, track.extra - track.overlap)
        if any(corrections := corrections[get("start", 0) : get("end", rank)]):
            g.substitutes[result] = g("Add", result, g.ints(*corrections))


def from_sizes(g: Conversion, node: ir.Node) -> None:
    """Convert a node that reads numbers that follow the length, and no track."""
    _require_divisible(g, node)
    if not any(map(g.measured.time_axes, node.outputs)):
        _mark(g, node)
    elif node.op_type in _SHAPE_OPERANDS:
        _broadcast(g, node)
    elif node.op_type == "Range":
        start, _, step = node.inputs
        _count(g, node, start, step)
    elif node.op_type == "Slice" and len(axes := g.numbers(operand(node, 3))) == 1:
        _look_up(g, node, axes[0])
    else:
        raise g.refuse(Why.LENGTH)


def fill_if_uniform(g: Conversion, value: ir.Value) -> None:
    """Make a track of a value that is one number at any length, such as a mask of no padding."""
    short, long = g.known(value), g.known(value, long=True)
    if short is None or long is None or len(axes := g.measured.time_axes(value)) != 1:
        return
    if len(numbers := np.union1d(short, long)) == 1 and axes != g.measured.batch_axes(value):
        track, rank = g.define(value, None), short.ndim
        frames = g("Mul", g.frame_count(track), g.ints(*replaced([0] * rank, track.axis, 1)))
        sizes = g("Add", g.shape_like(value, track.axis, 0), frames)
        g.define(value, None, tensor=g("Expand", g.scalar(numbers[0], value), sizes))
        del g.obstacles[value]


def _mark(g: Conversion, node: ir.Node) -> None:
    # A bound may hide the length at both of the measured ones.
    sizes = (v for v in node.inputs if v and isinstance(g.obstacles.get(v), Size))
    is_bounded = node.op_type in ("Min", "Max", "Clip") or any(_is_steady(g, v) for v in sizes)
    for value in node.outputs:
        if (is_bounded and node.op_type != "Shape") or not _is_steady(g, value):
            g.obstacles[value] = Size(node)


def _is_steady(g: Conversion, value: ir.Value) -> bool:
    short, long = g.known(value), g.known(value, long=True)
    return short is not None and long is not None and np.array_equal(short, long)


def _require_divisible(g: Conversion, node: ir.Node) -> None:
    """A quotient or a remainder of the length adds up over chunks only if they divide evenly."""
    if node.op_type not in ("Div", "Mod", "Range"):
        return
    *_, size, divisor = filter(None, node.inputs)
    arrays = g.known(size), g.known(size, long=True), g.known(divisor)
    if divisor not in g.obstacles and all(a is not None and a.size == 1 for a in arrays):
        short, long, number = (float(a.item()) for a in arrays if a is not None)
        if number and all(map(float.is_integer, (short, long, number))):
            g.require(g.measured.line(int(short), int(long))[0] / Fraction(int(number)))


def _broadcast(g: Conversion, node: ir.Node) -> None:
    """Convert a node that repeats one frame over time."""
    index, [result] = _SHAPE_OPERANDS[node.op_type], node.outputs
    track, frame, sizes = g.define(result, None), node.inputs[0], node.inputs[index]
    assert frame is not None
    assert sizes is not None
    if index and frame in g.obstacles:
        raise g.refuse(Why.LENGTH)
    if node.op_type == "Tile" and g.measured.shape(frame)[track.axis] != 1:
        raise g.refuse(Why.MOVES)
    if not track.is_regular:
        corrections = replaced([0] * len(g.measured.shape(result)), track.axis, -track.extra)
        [count] = g.measured.shape(sizes)
        node.replace_input_with(index, g("Add", g.streamed(sizes), g.ints(*corrections[-count:])))


def _count(g: Conversion, node: ir.Node, start: ir.Value | None, step: ir.Value | None) -> None:
    """Make a Range go on from where the previous chunk's stopped."""
    [result] = node.outputs
    track = g.define(result, None)
    if start not in g.carried:
        g.define(result, None, tensor=_counted(g, track, start, step, result))


def _look_up(g: Conversion, node: ir.Node, axis: int) -> None:
    """Do the same for a slice of a table, such as one of position codes."""
    (table, start, *_), [result] = filter(None, node.inputs), node.outputs
    track = g.define(result, None)
    if table in g.obstacles:
        raise g.refuse(Why.LENGTH)
    if start not in g.carried:
        indices = _counted(g, track, start, operand(node, 4), start)
        g.define(result, None, tensor=g("Gather", g.streamed(table), indices, axis=axis))


def _counted(
    g: Conversion, track: Track, start: ir.Value | None, step: ir.Value | None, like: ir.Value
) -> ir.Value:
    """Return the vector `start + step * i`, for the numbers i of a track's frames."""
    if start is None or start in g.obstacles or step in g.obstacles or track.is_folded:
        raise g.refuse(Why.LENGTH)
    numbers = g.frame_numbers(track)
    numbers = g("Cast", numbers, to=int(ir.DataType.from_numpy(g.measured.elements(like).dtype)))
    scaled = numbers if step is None else g("Mul", numbers, g.streamed(step))
    return g("Add", scaled, g.streamed(start))
