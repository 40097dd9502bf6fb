"""The rules for convolutions and poolings, whose left context becomes a state."""

import math
from typing import NamedTuple

import onnx_ir as ir

from trtrnn.export.graph.data_flow import operand
from trtrnn.export.graph.streaming.conversion import Conversion, replaced
from trtrnn.export.graph.streaming.framewise import framewise, tracks_of
from trtrnn.export.graph.streaming.tracks import Track, Why
from trtrnn.export.graph.streaming.windows import sliding, window


class _Kernel(NamedTuple):
    """A node's window along time."""

    axis: int
    """The position of time among the spatial axes."""
    span: int
    stride: int
    pads: list[int]
    """The node's padding, of all axes."""

    @property
    def time_pads(self) -> tuple[int, int]:
        return self.pads[self.axis], self.pads[self.axis + len(self.pads) // 2]

    def set_time_pads(self, node: ir.Node, left: int, right: int) -> None:
        pads = replaced(self.pads, self.axis, left)
        node.attributes.pop("auto_pad", None)
        _set(node, "pads", replaced(pads, self.axis + len(pads) // 2, right))


def convolution(g: Conversion, node: ir.Node) -> None:
    """Convert a Conv or a pooling."""
    if (track := _along_time(g, node)) is None:
        return framewise(g, node)
    kernel, result = _kernel(g, node, track), node.outputs[0]
    counts_pads = node.op_type != "AveragePool" or node.attributes.get_int("count_include_pad")
    if any(value.uses() for value in node.outputs[1:]) or (kernel.time_pads[0] and not counts_pads):
        raise g.refuse(Why.AHEAD if kernel.time_pads[1] else Why.MOVES)
    fill = g.scalar(-math.inf if node.op_type == "MaxPool" else 0, result)
    left, right = kernel.time_pads
    rounds_up = node.attributes.get_int("ceil_mode", 0)
    tensor, ready = sliding(g, track, (left, right + rounds_up), fill, kernel.span, kernel.stride)
    if rounds_up:  # Frames that start no whole window would give a further result.
        spare = (min(track.ready, track.extra) + left - kernel.span) % kernel.stride
        tensor = g.cut(tensor, track.axis, 0, -spare or None)
    node.replace_input_with(0, tensor)
    kernel.set_time_pads(node, 0, 0)
    g.define(result, ready, track)
    return None


def transposed(g: Conversion, node: ir.Node) -> None:
    """Convert a ConvTranspose. A frame of its result is ready once no later input can add to it."""
    if (track := _along_time(g, node)) is None:
        return framewise(g, node)
    kernel, [result] = _kernel(g, node, track), node.outputs
    index, span, stride, pads = kernel
    known, cropped = min(track.ready, track.extra), kernel.time_pads[0]
    ready = known * stride - cropped
    first = min(ready, 0) + cropped
    start = min(first // stride, -((span - 1 - first) // stride))
    node.replace_input_with(0, window(g, track, start, known, g.scalar(0, result)))
    kernel.set_time_pads(node, first - start * stride, max(span - stride, 0))
    gaps = node.attributes.get_ints("output_padding", [0] * (len(pads) // 2))
    _set(node, "output_padding", replaced(gaps, index, max(stride - span, 0)))
    g.define(result, ready, track)
    return None


def _along_time(g: Conversion, node: ir.Node) -> Track | None:
    """Return the node's input if its window slides along time, or None if time is its batch."""
    tracks = tracks_of(g, node)
    if tracks.keys() != {0} or tracks[0].axis == 1:
        raise g.refuse(Why.ACROSS)
    return tracks[0] if tracks[0].axis else None


def _kernel(g: Conversion, node: ir.Node, track: Track) -> _Kernel:
    sizes, get = g.measured.shape(track.value)[2:], node.attributes.get_ints
    weights = operand(node, 1)
    widths = g.measured.shape(weights)[2:] if weights else get("kernel_shape", ())
    ones = [1] * len(sizes)
    spans = [d * (width - 1) + 1 for d, width in zip(get("dilations", ones), widths, strict=True)]
    strides, pads, index = get("strides", ones), get("pads", [0] * 2 * len(sizes)), track.axis - 2
    if (mode := node.attributes.get_string("auto_pad", "")).startswith("SAME"):
        g.require(track.rate / strides[index])
        windows = zip(sizes, spans, strides, strict=True)
        totals = [max(span - (size % stride or stride), 0) for size, span, stride in windows]
        halves = [n // 2 for n in totals], [n - n // 2 for n in totals]
        pads = halves[0] + halves[1] if mode == "SAME_UPPER" else halves[1] + halves[0]
    return _Kernel(index, spans[index], strides[index], list(pads))


def _set(node: ir.Node, name: str, numbers: list[int]) -> None:
    node.attributes[name] = ir.AttrInt64s(name, numbers)
