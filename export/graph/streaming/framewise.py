"""The rules for operators that take each frame by itself."""

import math
from collections.abc import Collection
from fractions import Fraction

import onnx_ir as ir

from trtrnn.export.graph.data_flow import operand, reads_elements
from trtrnn.export.graph.streaming.conversion import Conversion
from trtrnn.export.graph.streaming.tracks import Track, Why
from trtrnn.export.graph.streaming.windows import held_back

# These keep an axis and yet compute across it. A reduction or a product removes the axis, which the
# measurements show. For each, the default of the attribute `axis`:
_ALONG_AN_AXIS = dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "TopK"), -1)
_ALONG_AN_AXIS |= {"GatherElements": 0, "ScatterElements": 0, "DFT": 1}
_FROM_AN_AXIS_ON = ("LayerNormalization", "RMSNormalization")
_WITHIN_A_SAMPLE = (
    *("InstanceNormalization", "GroupNormalization", "LRN", "GridSample", "STFT", "Col2Im"),
    *("DeformConv", "Attention", "MaxUnpool"),
)
_ANYWHERE = (
    *("MeanVarianceNormalization", "ReverseSequence", "EyeLike", "NonZero", "Unique", "Compress"),
    *("LSTM", "GRU", "RNN", "SplitToSequence", "SequenceConstruct", "SequenceInsert"),
)


def tracks_of(g: Conversion, node: ir.Node) -> dict[int, Track]:
    """Return the tracks among a node's inputs, by their position."""
    inputs = ((i, v) for i, v in enumerate(node.inputs) if v and reads_elements(node, i))
    return {index: g.tracks[value] for index, value in inputs if value in g.tracks}


def refuse_sizes(g: Conversion, node: ir.Node) -> None:
    """Refuse a node that computes with a number that follows the length."""
    if any(v in g.obstacles and reads_elements(node, i) for i, v in enumerate(node.inputs)):
        raise g.refuse(Why.LENGTH)


def align(g: Conversion, node: ir.Node, most: int | None = None) -> tuple[Track, int]:
    """Give a node the same frames of each of its tracks. Return the slowest, and their `ready`."""
    tracks = tracks_of(g, node)
    slowest = min(tracks.values(), key=lambda track: track.ready)
    ready = slowest.ready if most is None else min(slowest.ready, most)
    if len({(t.rate * t.outer, t.extra * t.outer) for t in tracks.values()}) > 1:
        raise g.refuse(Why.MOVES)
    for index, track in tracks.items():
        node.replace_input_with(index, held_back(g, track, ready))
    return slowest, ready


def framewise(g: Conversion, node: ir.Node) -> None:
    refuse_sizes(g, node)
    tracks = tracks_of(g, node)
    for index, track in tracks.items():
        if track.axis in _mixed_axes(g, node, index, len(g.measured.shape(track.value))):
            raise g.refuse(Why.ACROSS)
    slowest, ready = align(g, node)
    outer = max(track.outer for track in tracks.values())
    for value in node.outputs:
        result = g.define(value, ready, slowest, outer=outer)
        if result.rate * outer != slowest.rate * slowest.outer:
            raise g.refuse(Why.MOVES)


def _mixed_axes(g: Conversion, node: ir.Node, index: int, rank: int) -> Collection[int]:
    """Return the axes of an input along which a node's result depends on more than one element."""
    op, get = node.op_type, node.attributes.get_int
    if op == "DFT" and (axis := operand(node, 2)):
        return [number % rank for number in g.numbers(axis)]
    if op in _ALONG_AN_AXIS and (index == 0 or op == "ScatterElements"):
        return [get("axis", _ALONG_AN_AXIS[op]) % rank]
    if op in _FROM_AN_AXIS_ON:
        return range(get("axis", -1) % rank, rank)
    if op in ("ScatterND", "GatherND") and index == 0 and (indices := node.inputs[1]):
        return range(get("batch_dims", 0) + g.measured.shape(indices)[-1])
    if op == "Einsum":
        terms, _, result = node.attributes.get_string("equation", "").partition("->")
        term = terms.replace(" ", "").split(",")[index]
        letters = term.replace("...", "." * (rank - len(term) + 3))
        return [axis for axis, letter in enumerate(letters) if result and letter not in result]
    if op == "Trilu":
        return [rank - 2, rank - 1]
    return range(rank) if op in _ANYWHERE else range(1, rank) if op in _WITHIN_A_SAMPLE else ()


def reshape(g: Conversion, node: ir.Node) -> None:
    """Follow time through a Reshape or a Flatten, which may cut it into frames or join frames."""
    track, [result] = tracks_of(g, node)[0], node.outputs
    before, after = g.measured.shape(track.value), g.measured.shape(result)
    axis, *others = g.measured.time_axes(result)
    outer, rest = divmod(math.prod(before[: track.axis]) * track.outer, math.prod(after[:axis]))
    if rest or others:
        raise g.refuse(Why.MOVES)
    ratio = Fraction(math.prod(before[track.axis + 1 :]), math.prod(after[axis + 1 :]))
    whole = track.ready - track.ready % ratio.denominator
    tensor = held_back(g, track, whole)
    node.replace_input_with(0, tensor)
    reshaped = g.define(result, int(whole * ratio), track, outer=outer)
    if not reshaped.is_regular:
        tensor = g("Reshape", tensor, g.shape_like(result, axis, -1))
        g.define(result, reshaped.ready, track, tensor=tensor, outer=outer)


def expand(g: Conversion, node: ir.Node) -> None:
    track, [result] = tracks_of(g, node)[0], node.outputs
    expanded = g.define(result, track.ready, track, outer=track.outer)
    if not expanded.is_regular:
        node.replace_input_with(1, g.shape_like(result, expanded.axis, 1))


def shuffle(g: Conversion, node: ir.Node) -> None:
    """Stream a DepthToSpace, which makes several frames of each unless time is its batch."""
    track, [result] = tracks_of(g, node)[0], node.outputs
    if track.axis == 1:
        raise g.refuse(Why.MOVES)
    ratio = node.attributes.get_int("blocksize", 1) if track.axis else 1
    g.define(result, track.ready * ratio, track, outer=track.outer)


def resize(g: Conversion, node: ir.Node) -> None:
    """Stream a Resize that leaves time alone, or that repeats each frame."""
    track, [result] = tracks_of(g, node)[0], node.outputs
    ratio = g.define(result, 0, outer=track.outer).rate / track.rate
    get = node.attributes.get_string
    repeats = (get("mode", "nearest"), get("coordinate_transformation_mode"), get("nearest_mode"))
    if ratio.denominator > 1 or (ratio > 1 and repeats != ("nearest", "asymmetric", "floor")):
        raise g.refuse(Why.AHEAD)
    resized = g.define(result, int(track.ready * ratio), track, outer=track.outer)
    if resized.extra != track.extra * ratio:
        raise g.refuse(Why.MOVES)
    if operand(node, 3) and not resized.is_regular:
        raise track.obstacle(Why.AHEAD if track.ready < track.extra else Why.SHORTER)
