"""The rules for operators that pick some steps of a sequence, or add steps to it."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtrnn.export.graph.data_flow import operand
from trtrnn.export.graph.streaming.conversion import Conversion, Place
from trtrnn.export.graph.streaming.framewise import framewise, refuse_sizes, tracks_of
from trtrnn.export.graph.streaming.tracks import Final, Track, Why
from trtrnn.export.graph.streaming.windows import sliding, window

# An end of a slice that is at least this large means "to the end".
_OPEN = 2**30


class _Bound(NamedTuple):
    """An index, as its distance from the start of the sequence or from the end."""

    distance: int
    from_end: bool


def slice_(g: Conversion, node: ir.Node) -> None:
    (_, starts, ends, *_), [result] = filter(None, node.inputs), node.outputs
    track = tracks_of(g, node)[0]
    rank = len(g.measured.shape(track.value))
    axes = g.numbers(operand(node, 3)) or range(len(g.measured.elements(starts)))
    if track.axis not in [axis % rank for axis in axes]:
        return framewise(g, node)
    if len(axes) > 1:
        raise g.refuse(Why.MOVES)
    if (step := next(iter(g.numbers(operand(node, 4))), 1)) < 0:
        raise g.refuse(Why.BACKWARDS)
    start, end = _bound(g, track, starts), _bound(g, track, ends)
    if start.from_end == end.from_end and step == 1:
        return _pick(g, track, start, end, result)
    if start.from_end or not end.from_end:
        raise g.refuse(Why.MOVES)
    tensor, ready = sliding(g, track, (-start.distance, 0), None, stride=step)
    if step > 1:
        tensor = g("Slice", tensor, *map(g.ints, (0, _OPEN, track.axis, step)))
    if not g.measured.elements(result).size:
        raise g.measured.too_short()
    g.define(result, ready, track, tensor=tensor)
    return None


def gather(g: Conversion, node: ir.Node) -> None:
    (data, indices), [result] = filter(None, node.inputs), node.outputs
    track, axis = g.tracks.get(data), node.attributes.get_int("axis", 0)
    if track is None or track.axis != axis % len(g.measured.shape(data)):
        framewise(g, node)
    elif indices in g.tracks:
        _unfold(g, track, indices, result)
    else:
        start = _bound(g, track, indices)
        end = start._replace(distance=start.distance + (-1 if start.from_end else 1))
        _pick(g, track, start, end, result, squeezes=not g.measured.shape(indices))


def _bound(g: Conversion, track: Track, index: ir.Value) -> _Bound:
    arrays = g.known(index), g.known(index, long=True)
    if any(array is None or array.size != 1 for array in arrays):
        raise g.refuse(Why.MOVES)
    short, long = (int(array.item()) for array in arrays if array is not None)
    if short == long:
        return _Bound(0, True) if short >= _OPEN else _Bound(abs(short), short < 0)
    rate, offset = g.measured.line(short, long)
    if abs(rate) != track.rate:
        raise g.refuse(Why.MOVES)
    # A bound such as -n counts from the end, and so is a fixed distance from the start.
    return _Bound(max(track.extra + (offset if rate < 0 else -offset), 0), rate > 0)


def _pick(
    g: Conversion,
    track: Track,
    start: _Bound,
    end: _Bound,
    result: ir.Value,
    *,
    squeezes: bool = False,
) -> None:
    """Take the last frames of the sequence so far, or keep the first ones as a state."""
    if track.is_folded:
        raise g.refuse(Why.MOVES)
    if start.from_end:
        count, stop = start.distance - end.distance, track.extra - end.distance
        if stop > track.ready:
            raise track.obstacle(Why.AHEAD)
        if not 0 < count <= 1 + max(stop, 0):
            raise g.refuse(Why.MOVES)
        frames = g.cut(window(g, track, min(stop, track.start), stop), track.axis, -count, None)
    elif end.distance > track.ready + 1:
        raise track.obstacle(Why.AHEAD) if track.ready < 0 else g.refuse(Why.AHEAD)
    else:
        frames = g.cut(track.tensor, track.axis, start.distance, end.distance)
    frames = g("Squeeze", frames, g.ints(track.axis)) if squeezes else frames
    if start.from_end:
        g.obstacles[result] = Final(g.node)
    else:
        first = g.carry("first", result, frames)
        first.update(frames := first.value)
    g.substitutes[result] = frames


def _unfold(g: Conversion, track: Track, indices: ir.Value, result: ir.Value) -> None:
    """Stream a Gather whose indices slide a window along time, as those of `unfold` do."""
    array, axis = g.known(indices), g.tracks[indices].axis
    if array is None:
        raise g.refuse(Why.MOVES)
    if array.shape[axis] < 2:
        raise g.measured.too_short()
    first, steps = array.take([0], axis), np.unique(np.diff(array, axis=axis))
    if len(steps) > 1 or steps[0] < 1 or first.min() < 0:
        raise g.refuse(Why.BACKWARDS if steps[-1] < 0 else Why.MOVES)
    skipped, span, step = int(first.min()), int(np.ptp(first)) + 1, int(steps[0])
    tensor, ready = sliding(g, track, (-skipped, 0), None, span, step)
    starts = g.range(g("Sub", g.size(Place(tensor, track.axis)), g.ints(span - 1)), step)
    offsets = g.weight((first - skipped).astype(np.int64))
    picks = g("Add", g.along(starts, axis, array.ndim), offsets)
    g.define(result, ready, track, tensor=g("Gather", tensor, picks, axis=track.axis))


def pad(g: Conversion, node: ir.Node) -> None:
    track, [result] = tracks_of(g, node)[0], node.outputs
    rank, pads = len(g.measured.shape(track.value)), g.numbers(node.inputs[1])
    axes = [axis % rank for axis in g.numbers(operand(node, 3)) or range(rank)]
    places = [i for i, axis in enumerate(axes * 2) if axis == track.axis]
    if not any(pads[i] for i in places):
        return framewise(g, node)
    refuse_sizes(g, node)
    left, right = (pads[i] for i in places)
    fill, mode = operand(node, 2) or g.scalar(0, result), node.attributes.get_string("mode")
    if left > 0 and mode == "edge":
        if track.ready < 0:
            raise track.obstacle(Why.AHEAD)
        fill = g.cut(track.tensor, track.axis, 0, 1)
    elif left > 0 and mode not in (None, "constant"):
        raise g.refuse(Why.AHEAD)
    tensor, ready = sliding(g, track, (left, right), fill)
    if any(others := [0 if i in places else n for i, n in enumerate(pads)]):
        node.replace_input_with(0, tensor)
        node.replace_input_with(1, g.ints(*others))
        tensor = result
    g.define(result, ready, track, tensor=tensor)
    return None


def concat(g: Conversion, node: ir.Node) -> None:
    parts, [result] = list(filter(None, node.inputs)), node.outputs
    (index, track), *others = tracks_of(g, node).items()
    if track.axis != node.attributes.get_int("axis", 0) % len(g.measured.shape(result)):
        return framewise(g, node)
    refuse_sizes(g, node)
    if others:
        raise g.refuse(Why.MOVES)
    before, after = parts[:index], parts[index + 1 :]
    left, right = (sum(g.measured.shape(v)[track.axis] for v in vs) for vs in (before, after))
    if g.carried.intersection(before) and not track.ready:
        g.define(result, left, track)  # The model keeps this context itself.
        return None
    fill = before[0] if before else None
    if len(before) > 1:
        fill = g("Concat", *map(g.streamed, before), axis=track.axis)
    if fill and track.ready < 0 and left > 1 and (fill := _one_number(g, fill)) is None:
        raise g.refuse(Why.MOVES)
    tensor, ready = sliding(g, track, (left, right), fill)
    g.define(result, ready, track, tensor=tensor)
    return None


def scatter(g: Conversion, node: ir.Node) -> None:
    """Stream an assignment to a slice of time that reaches its end, as in `y[1:] = x[:-1]`."""
    (data, indices, updates), [result] = filter(None, node.inputs), node.outputs
    target, source, steps = g.tracks.get(data), g.tracks.get(updates), g.known(indices)
    if not target or target.axis:
        return framewise(g, node)
    length = g.measured.shape(data)[0]
    if steps is None or not source or node.attributes.get_string("reduction") not in (None, "none"):
        raise g.refuse(Why.MOVES)
    kept = length - len(steps)
    if steps.tolist() != [[n] for n in range(kept, length)] or source.rate != target.rate:
        raise g.refuse(Why.MOVES)
    fill = _one_number(g, data)
    if kept and fill is None:
        if kept > 1 or target.ready < 0:
            raise g.refuse(Why.MOVES)
        fill = g.cut(target.tensor, 0, 0, 1)
    tensor, ready = sliding(g, source, (kept, 0), fill)
    g.define(result, ready, source, tensor=tensor)
    return None


def _one_number(g: Conversion, value: ir.Value) -> ir.Value | None:
    """Return the number that fills a value in every run, or None if there is no such number."""
    if (array := g.known(value)) is None or len(numbers := np.unique(array)) != 1:
        return None
    return g.scalar(numbers[0], value)
