"""Recognizing where a Loop reads a frame of a sequence, and where it writes one."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtrnn.cell.errors import Refusal
from trtrnn.export.graph.data_flow import operand
from trtrnn.export.graph.lifting.integers import ONE, Linear, NotLinear, from_array
from trtrnn.export.graph.lifting.lowering import Fixed, Rows
from trtrnn.export.graph.lifting.scope import unstacked
from trtrnn.export.graph.lifting.shapes import Dims
from trtrnn.export.graph.lifting.tensors import Tensors, Unread
from trtrnn.export.graph.queries import is_onnx_op


class Frame(NamedTuple):
    """The slice of a tensor at an index that changes with each step."""

    tensor: ir.Value
    axis: int
    position: Linear


def read_frame(t: Tensors, node: ir.Node) -> Rows | Unread | None:
    """Return the node's result if it takes a frame from a tensor, and otherwise None."""
    if not is_onnx_op(node, "Gather", "Slice", "SequenceAt"):
        return None
    data, index, *bounds = filter(None, node.inputs)
    try:
        positions = t.integers(index)
    except NotLinear:
        return None
    stepping = [i for i, position in enumerate(positions.flat) if position.stride]
    if len(stepping) != 1:
        return None
    position = positions.flat[stepping[0]]
    if node.op_type == "SequenceAt":
        if data in t.known or not (split := unstacked(t.outer(data))):
            raise Refusal("reads a list of tensors that are not the frames of one")
        return _frame(t, node, split[0], split[1], position, kept_axes=int(split[2]))
    if node.op_type == "Gather":
        axis = node.attributes.get_int("axis", 0)
        is_one = positions.size == 1
        return _frame(t, node, data, axis, position, kept_axes=positions.ndim) if is_one else None

    count, ends = positions.size, t.integers(bounds[0])
    axes = t.array(given).tolist() if (given := operand(node, 3)) else list(range(count))
    steps = t.array(given).tolist() if (given := operand(node, 4)) else [1] * count
    others = list(zip(axes, positions, ends, steps, strict=True))
    axis, _, end, step = others.pop(stepping[0])
    if (end - position, step) != (ONE, 1) or not all(
        a.is_constant and b.is_constant for _, a, b, _ in others
    ):
        return None
    frame = _frame(t, node, data, axis, position, kept_axes=1)
    for axis, start, end, step in others if isinstance(frame, Rows) else ():
        assert isinstance(frame, Rows)
        wanted = range(frame.elements.shape[axis])[start.offset : end.offset : step]
        frame = Rows(frame.elements.take(wanted, axis), frame.dtype)
    return frame


def _frame(
    t: Tensors, node: ir.Node, data: ir.Value, axis: int, position: Linear, *, kept_axes: int
) -> Rows | Unread | None:
    if not isinstance(source := t[data], Fixed | Unread):
        return None
    axis = range(len(source.dims))[axis]
    before, after = source.dims[:axis], source.dims[axis + 1 :]
    if isinstance(source, Unread):
        return Unread((*before, *[1] * kept_axes, *after))
    # The values that have the axis of time can give only the width.
    aliases = [node.outputs[0], data, source.value] if after else []
    dims = t.f.scope.shapes.completed((*before, *after), *aliases)
    frame = t.f.frame(Frame(source.value, axis, position), dims, source.dtype)
    return Rows(np.expand_dims(frame.elements, tuple(range(axis, axis + kept_axes))), frame.dtype)


def written_frame(t: Tensors, scatter: ir.Node, dims: Dims) -> tuple[Rows, int, Linear]:
    """Return the frame that a ScatterND writes into a tensor of this shape, its axis and index."""
    _, indices, updates = filter(None, scatter.inputs)
    places = t.integers(indices)
    places = places.reshape(-1, places.shape[-1])
    axis, position = places.shape[1] - 1, places[0, -1]
    # The axes before that of time are indexed too, each in full.
    grid = np.array(list(np.ndindex(t.f.shape(dims[:axis]))), np.int64)
    is_frame = (
        np.array_equal(places[:, :-1], from_array(grid)) and (places[:, -1] == position).all()
    )
    if not (is_frame and position.stride):
        raise NotLinear
    frame = t.rows(updates)
    shape = t.f.shape((*dims[:axis], *dims[axis + 1 :]))
    return Rows(frame.elements.reshape(shape), frame.dtype), axis, position
