"""Writing a lowered step as a CellRecurrence, with the nodes that join and split its tensors."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtrnn.export.graph.cell_nodes import RECURRENCE, Cell, make_cell_node
from trtrnn.export.graph.lifting.lowering import Layout, Lowering
from trtrnn.export.graph.lifting.scope import Scope
from trtrnn.export.graph.queries import is_zeros

SequenceOf = Callable[[Hashable], tuple[ir.Value, int]]
"""Returns the tensor that holds a frame for each step, and its time axis, given the frame's key."""


class Written(NamedTuple):
    finals: list[ir.Value]
    outputs: list[ir.Value]
    """Each has time as its first axis."""


class _Part(NamedTuple):
    """A tensor of ([time,] batch, width), or with one row that stands for all."""

    value: ir.Value
    is_shared: bool


def write_cell(f: Lowering, name: str, sequence_of: SequenceOf, *, reverse: bool) -> Written:
    s, program = f.scope, f.program
    frames = [f.frames[value] for value in program.sequences]
    sequences = [(*sequence_of(key), layout) for key, layout in frames]
    matrices = [f.matrices[matrix] for matrix in program.matrices]
    layouts = [layout for _, layout in (*frames, *f.states.values())]
    data_type = _widest([x.dtype for x in (*layouts, *f.outputs)] + [m.dtype for m in matrices])
    state_type = data_type if data_type == ir.DataType.DOUBLE else ir.DataType.FLOAT

    def zeros(dtype: ir.DataType, *shape: int) -> ir.Value:
        return s.g.weight(np.zeros(shape, dtype.numpy()), "zeros")

    def joined(parts: list[_Part], *, has_all_rows: bool = False) -> ir.Value:
        if len(f.batch_axes) > 1:  # Axes of different names may differ, if one of them is 1.
            parts = [_for_each_row(f, _Part(part.value, True), sequences) for part in parts]
        elif f.batch > 1 and (has_all_rows or not all(part.is_shared for part in parts)):
            parts = [_for_each_row(f, part, sequences) for part in parts]
        values = [part.value for part in parts]
        return s("Concat", *values, axis=-1) if len(values) > 1 else values[0]

    parts = [_rows(s, value, layout, data_type, axis) for value, axis, layout in sequences]
    x = joined(parts, has_all_rows=True)
    x.dtype = data_type
    flat = [_cast(s, s("Reshape", m.value, (-1,)), m.dtype, data_type) for m in matrices]
    weight = s("Concat", *flat, axis=0) if flat else zeros(data_type, 1)
    weight.dtype = data_type
    constants = [_rows(s, *f.constants[value], state_type) for value in program.constants]
    if constants[1:] and not all(part.is_shared for part in constants):
        # A dynamic axis may have size 1 in a run, and then broadcasts.
        constants = [_for_each_row(f, _Part(part.value, True), sequences) for part in constants]
    # Zeros that a file expands to the batch need not be computed.
    states = [
        _rows(s, initial, layout, state_type)
        if initial and not is_zeros(initial)
        else _Part(zeros(state_type, 1, value.width), True)
        for value, (initial, layout) in f.states.items()
    ]
    inputs = x, weight, joined(constants) if constants else zeros(state_type, 1, 1), joined(states)
    y, h = s.g.add(make_cell_node(RECURRENCE, inputs, Cell(f.words, int(reverse)), name)).outputs
    y.dtype, h.dtype = data_type, state_type
    finals = _tensors(s, h, [layout for _, layout in f.states.values()], has_time=False)
    return Written(finals, _tensors(s, y, f.outputs, has_time=True))


def _cast(s: Scope, value: ir.Value, present: ir.DataType | None, wanted: ir.DataType) -> ir.Value:
    return value if present == wanted else s("Cast", value, to=int(wanted))


def _transposed(s: Scope, value: ir.Value, perm: list[int]) -> ir.Value:
    return value if perm == sorted(perm) else s("Transpose", value, perm=perm)


def moved_axis(s: Scope, value: ir.Value, rank: int, source: int, target: int) -> ir.Value:
    perm = list(range(rank))
    perm.insert(target % rank, perm.pop(source))
    return _transposed(s, value, perm)


def flipped(s: Scope, value: ir.Value, axis: int) -> ir.Value:
    return s("Slice", value, (-1,), (1 - 2**63,), (axis,), (-1,))


def merged_steps(s: Scope, steps: ir.Value, layout: Layout, axis: int) -> ir.Value:
    """Return the Concat of all steps' outputs along one of their axes."""
    axis = range(layout.rank)[axis]
    steps = moved_axis(s, steps, layout.rank + 1, 0, axis)
    if layout.batch_axis is None or layout.batch_axis == axis:
        sizes = list(layout.shape)
        sizes[axis : axis + (layout.batch_axis is None)] = [-1]
        return s("Reshape", steps, tuple(sizes))
    pair = s("Shape", steps, start=axis, end=axis + 2)
    length = s("Mul", s("Gather", pair, (0,)), s("Gather", pair, (1,)))
    around = s("Shape", steps, end=axis), s("Shape", steps, start=axis + 2)
    parts = [*around[: axis > 0], length, *(around[1:] if axis + 1 < layout.rank else ())]
    return s("Reshape", steps, s("Concat", *parts, axis=0), allowzero=1)


def _widest(dtypes: Sequence[ir.DataType]) -> ir.DataType:
    """Return the type in which the node takes these. Integers would be rounded in 16 bits."""
    kinds = set(dtypes) - {ir.DataType.BOOL}
    if kinds in ({ir.DataType.FLOAT16}, {ir.DataType.BFLOAT16}):
        return kinds.pop()
    return ir.DataType.DOUBLE if ir.DataType.DOUBLE in kinds else ir.DataType.FLOAT


def _rows(
    s: Scope, value: ir.Value, layout: Layout, dtype: ir.DataType, time_axis: int | None = None
) -> _Part:
    if layout.leading_ones and not time_axis:
        value = s("Squeeze", value, tuple(axis + (time_axis == 0) for axis in layout.leading_ones))
        layout = layout.squeezed()
    axes = list(range(layout.rank + (time_axis is not None)))
    leading = [axes.pop(axis) for axis in (time_axis, layout.batch_axis) if axis is not None]
    value = _transposed(s, _cast(s, value, layout.dtype, dtype), leading + axes)
    is_shared = layout.batch_axis is None
    if is_shared or len(layout.shape) != 1:
        kept = [0] * len(leading) + [1] * is_shared
        value = s("Reshape", value, (*kept, math.prod(layout.shape)))
    return _Part(value, is_shared)


def _for_each_row(
    f: Lowering, part: _Part, sequences: Sequence[tuple[ir.Value, int, Layout]]
) -> _Part:
    if not part.is_shared:
        return part
    places = [
        (value, layout.batch_axis + (layout.batch_axis >= time_axis))
        for value, time_axis, layout in sequences
        if layout.batch_axis is not None
    ]
    places += [(value, layout.batch_axis or 0) for value, layout in f.states.values() if value]
    value, axis = places[0]
    s = f.scope
    batch = s("Shape", value, start=axis, end=axis + 1) if f.is_dynamic else (f.batch,)
    for size in f.batch_axes.values() if len(f.batch_axes) > 1 else ():
        other = s("Shape", size.value, start=size.axis, end=size.axis + 1)
        batch = s("Where", s("Equal", batch, (1,)), other, batch)
    return _Part(s("Expand", part.value, s("Concat", batch, (1,), axis=0)), False)


def _tensors(
    s: Scope, joined: ir.Value, layouts: Sequence[Layout], *, has_time: bool
) -> list[ir.Value]:
    """Undo `_rows` for each part of one of the node's outputs."""
    parts, tensors = [joined], []
    if len(layouts) > 1:
        widths = s.g.ints(*(math.prod(layout.shape) for layout in layouts))
        split = ir.node("Split", [joined, widths], {"axis": -1}, num_outputs=len(layouts))
        parts = list(s.g.add(split).outputs)
    for value, layout in zip(parts, layouts, strict=False):
        ones, layout = layout.leading_ones, layout.squeezed()
        has_batch = layout.batch_axis is not None
        if not has_batch or len(layout.shape) != 1:
            value = s("Reshape", value, (*[0] * (has_time + has_batch), *layout.shape))
        if layout.batch_axis:
            rank = has_time + layout.rank
            value = moved_axis(s, value, rank, has_time, has_time + layout.batch_axis)
        if ones:
            value = s("Unsqueeze", value, tuple(axis + has_time for axis in ones))
        tensors.append(_cast(s, value, joined.dtype, layout.dtype))
    return tensors
