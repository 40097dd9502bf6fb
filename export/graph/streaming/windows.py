"""Getting other frames of a track than its tensor holds, which is what most states are for."""

import onnx_ir as ir

from trtrnn.export.graph.streaming.conversion import Conversion
from trtrnn.export.graph.streaming.tracks import Track, Why


def window(
    g: Conversion, track: Track, start: int, stop: int, fill: ir.Value | None = None
) -> ir.Value:
    """Return the frames from `rate * t + start` up to `rate * (t + n) + stop`.

    `stop` is at most `track.ready`. Frames that earlier chunks computed come from a new state.
    Those before frame 0 are `fill`, or else are meaningless.
    """
    lags = track.ready < 0 and fill is not None
    if (start, stop) == (track.start, track.ready) and not lags:
        return track.tensor
    if track.is_folded:
        raise g.refuse(Why.MOVES)
    tensor, axis = track.tensor, track.axis
    if (missing := track.start - start) > 0:
        past = g.carry("context", track.value, None if lags else fill, frames=missing)
        tensor = g("Concat", past.value, tensor, axis=axis)
        tensor.type = past.value.type
        past.update(g.cut(tensor, axis, -missing - track.overlap, -track.overlap or None))
    tensor = g.cut(tensor, axis, max(-missing, 0), stop - track.ready or None)
    if lags and fill is not None:
        tensor = g.select(g.is_early(track, tensor, start), g.streamed(fill), tensor, track.value)
    return tensor


def held_back(g: Conversion, track: Track, ready: int) -> ir.Value:
    """Return the tensor that the track would have if fewer of its frames were ready."""
    return window(g, track, min(ready, 0), ready)


def sliding(
    g: Conversion,
    track: Track,
    pads: tuple[int, int],
    fill: ir.Value | None,
    span: int = 1,
    stride: int = 1,
) -> tuple[ir.Value, int]:
    """Prepare for an operator that pads a track, and slides a window of `span` frames along it.

    Return the frames on which to run it with no padding, and the `ready` of its result. A negative
    pad drops frames.
    """
    left, right = pads
    g.require(track.rate / stride)
    known = min(track.ready, track.extra) if right > 0 else track.ready
    ready = (known + left - span) // stride + 1
    start = min(ready, 0) * stride - left
    return window(g, track, start, known, fill if left > 0 else None), ready
