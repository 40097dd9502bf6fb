"""Finding out which of the inputs' dynamic axes are time and batch, and which cannot vary."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from trtrnn.export.base.specs import UNNAMED, Shape, TensorSpec, is_batch
from trtrnn.export.graph.data_flow import DataFlow, operand
from trtrnn.export.graph.declarations import declared_shape, input_specs
from trtrnn.export.graph.onnx_api import infer_shapes
from trtrnn.export.graph.queries import all_values, is_onnx_op
from trtrnn.export.graph.recurrences import layer_of
from trtrnn.export.graph.stock import STOCK

# An axis has a size, or the name of a dynamic axis of an input. It is None if neither is known.
Size = int | str | None

_TIME_NAME = re.compile(r"^[tl]$|time|seq|step|frame|len|sample", re.IGNORECASE)
# Exporters and `with_named_axes` make up such names, which say nothing about the axis.
_GENERATED_NAME = re.compile(r"(:|_dynamic_axes_|_dim_?|^s|^unk__)\d+$")


class Axes(NamedTuple):
    """The dynamic axes of a model's inputs, by what they are for."""

    time: tuple[str, ...]
    batch: tuple[str, ...]
    sizes: Mapping[str, int]
    """The size of each other axis."""
    state_rows: tuple[int, ...] = ()
    """The batch sizes of the initial states that have a fixed one."""


def with_named_axes(spec: TensorSpec) -> TensorSpec:
    """Give each unnamed axis a name of its own, such as x:0."""
    if spec.shape is None:
        return spec
    axes = (f"{spec.name}:{i}" if axis == UNNAMED else axis for i, axis in enumerate(spec.shape))
    return spec._replace(shape=tuple(axes))


def with_traced_axes(model: ir.Model) -> ir.Model:
    """Return a model in which a value's shape names each input axis that reaches it unchanged.

    Use only the result, since `model` is changed too.
    """
    shapes = {spec.name: with_named_axes(spec).shape for spec in input_specs(model)}
    names = {axis for shape in shapes.values() for axis in shape or () if isinstance(axis, str)}
    for value in all_values(model):
        if value.shape is None or value.is_initializer():
            continue
        if value in model.graph.inputs:
            value.shape = ir.Shape(shapes[str(value.name)] or ())
        else:  # Files often state the sizes of the example that they were traced with.
            value.shape = ir.Shape([n if n in names else None for n in declared_shape(value) or ()])
    # A runtime may accept a model that ONNX's inference gives up on. Fewer axes are then known.
    with contextlib.suppress(ValueError):
        model = infer_shapes(model, through_values=True)
    for value in all_values(model):  # Inference invents a name for each size that it does not know.
        if shape := not value.is_initializer() and declared_shape(value):
            value.shape = ir.Shape([n if isinstance(n, int) or n in names else None for n in shape])
    return model


def size_of(value: ir.Value | None, axis: int) -> Size:
    """Return the size of an axis of a value, in a model from `with_traced_axes`."""
    shape = (declared_shape(value) if value is not None else None) or ()
    return shape[axis] if -len(shape) <= axis < len(shape) and shape[axis] != UNNAMED else None


def find_axes(
    flow: DataFlow,
    specs: Sequence[TensorSpec],
    recorded: Mapping[str, int],
    lengths: Sequence[ir.Value] = (),
) -> Axes:
    """Sort the axes by where they reach the recurrent nodes, and the rest as `guess_axes` does.

    `lengths` are the inputs that are known to hold a length for each row.
    """
    time: list[Size] = []
    batch: list[Size] = [n for v in lengths for n in declared_shape(v) or () if isinstance(n, str)]
    for layer in filter(None, map(layer_of, flow.nodes)):
        time.append(size_of(layer.sequence, int(layer.batch_first)))
        batch += [size_of(layer.sequence, int(not layer.batch_first)), size_of(layer.lengths, 0)]
        batch += [size_of(state.initial, layer.state_batch_axis) for state in layer.states]
    required = {
        axis: size
        for node in flow.nodes
        for axis, size in _required_sizes(node)
        if isinstance(axis, str) and isinstance(size, int)
    }
    axes = guess_axes(specs, time=time, batch=batch, sizes={**required, **recorded})
    return axes._replace(state_rows=tuple(sorted({n for n in batch if isinstance(n, int)})))


def guess_axes(
    specs: Sequence[TensorSpec],
    *,
    time: Collection[Size] = (),
    batch: Collection[Size] = (),
    sizes: Mapping[str, int] | None = None,
) -> Axes:
    """Sort the axes, beyond those that are already known, by their names and places.

    An axis is time unless it is named like a batch. But most tensors have a batch, so in one that
    shows none, it is one of several unknown axes, or a single one in the usual place.
    """
    sizes = sizes or {}
    named: list[Shape] = [with_named_axes(spec).shape or () for spec in specs]
    dynamic = dict.fromkeys(axis for shape in named for axis in shape if isinstance(axis, str))
    free = [axis for axis in dynamic if axis not in sizes]
    declared = {axis for spec in specs for axis in spec.shape or ()}
    rows = {a for a in free if a not in time and (a in batch or (a in declared and is_batch(a)))}
    known = {*time, *rows}
    # Tensors that are dynamic in the same places, as a sequence and its mask, have one layout.
    places: dict[tuple[int, ...], int] = {}
    for spec, shape in sorted(zip(specs, named, strict=True), key=lambda p: known.isdisjoint(p[1])):
        dynamic_places = tuple(i for i, axis in enumerate(shape) if axis in free)
        unknown = [i for i in dynamic_places if shape[i] not in time and not _names_time(shape[i])]
        if unknown and rows.isdisjoint(shape):
            place = places.get(dynamic_places) if len(dynamic_places) > 1 else None
            if len(dynamic_places) > 1 or _is_lone_batch(spec, shape, unknown[0]):
                rows.add(str(shape[place if place in unknown else unknown[0]]))
        for place in (i for i in dynamic_places if shape[i] in rows):
            places.setdefault(dynamic_places, place)
    return Axes(
        tuple(axis for axis in free if axis not in rows),
        tuple(axis for axis in free if axis in rows),
        {axis: size for axis, size in sizes.items() if axis in dynamic},
    )


def _names_time(axis: int | str) -> bool:
    return bool(_TIME_NAME.search(str(axis))) and not _GENERATED_NAME.search(str(axis))


def _is_lone_batch(spec: TensorSpec, shape: Shape, place: int) -> bool:
    """Return whether a tensor's only dynamic axis is more likely its batch than its time."""
    if not _GENERATED_NAME.search(str(shape[place])):
        return False
    if len(shape) == 1:  # Integers are most often lengths, and floats a signal.
        return spec.dtype.kind in "iu"
    return place < len(shape) - 1 and shape[0] != 1


def _required_sizes(node: ir.Node) -> Iterator[tuple[Size, Size]]:
    """Yield each axis of the node's inputs that must match a weight, with that weight's size."""
    x, weight = operand(node, 0), operand(node, 1)
    if is_onnx_op(node, "MatMul"):
        yield size_of(x, -1), size_of(weight, -2)
    elif is_onnx_op(node, "Gemm") and not node.attributes.get_int("transA", 0):
        yield size_of(x, 1), size_of(weight, node.attributes.get_int("transB", 0))
    elif is_onnx_op(node, "Conv") and node.attributes.get_int("group", 1) == 1:
        yield size_of(x, 1), size_of(weight, 1)
    elif is_onnx_op(node, *STOCK) and (layer := layer_of(node)):
        yield size_of(x, 2), size_of(weight, 2)
        for state in layer.states:
            yield size_of(state.initial, int(layer.batch_first)), size_of(weight, 0)
            yield size_of(state.initial, 2), size_of(operand(node, 2), 2)
