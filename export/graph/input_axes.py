"""Finding out which of the inputs' dynamic axes are time and batch, and which cannot vary."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from trtrnn.export.base.specs import UNNAMED, Shape, TensorSpec, is_batch
from trtrnn.export.graph.data_flow import DataFlow, copies, operand, reads_elements
from trtrnn.export.graph.declarations import declared_shape, input_specs
from trtrnn.export.graph.onnx_api import infer_shapes
from trtrnn.export.graph.queries import all_values, attributes_of, is_onnx_op
from trtrnn.export.graph.recurrences import layer_of
from trtrnn.export.graph.size_multiples import find_frame_size
from trtrnn.export.graph.stock import STOCK
from trtrnn.native import DOMAIN, core

# An axis has a size, or the name of a dynamic axis of an input. It is None if neither is known.
Size = int | str | None

_TIME_NAME = re.compile(r"^[tl]$|time|seq|step|frame|len|sample", re.IGNORECASE)
# Exporters and `with_named_axes` make up such names, which say nothing about the axis.
_GENERATED_NAME = re.compile(r"(:|_dynamic_axes_|_dim_?|^s|^unk__)\d+$")

# A Slice that ends beyond this row means "to the end", and says nothing about the number of rows.
_MOST_STACKED_STATES = 1024


class Axes(NamedTuple):
    """The dynamic axes of a model's inputs, by what they are for."""

    time: tuple[str, ...]
    batch: tuple[str, ...]
    sizes: Mapping[str, int]
    """The size of each other axis."""
    state_rows: tuple[int, ...] = ()
    """The batch sizes of the initial states that have a fixed one."""
    frame: int = 1
    """The number of steps that a length must be a multiple of, if the model cuts it into frames."""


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
    pairs = [*_stacked_states(flow), *(p for node in flow.nodes for p in _required_sizes(node))]
    required = {a: n for a, n in pairs if isinstance(a, str) and isinstance(n, int)}
    axes = guess_axes(specs, time=time, batch=batch, sizes={**required, **recorded})
    return axes._replace(
        state_rows=tuple(sorted({n for n in batch if isinstance(n, int)})),
        frame=find_frame_size(flow, axes.time, axes.sizes),
    )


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
    for shape in named:  # Beside a batch, and with no other axis to be time, N counts the steps.
        if len(own := set(free).intersection(shape)) > 1 and own <= rows:
            rows -= own.intersection(("N", "n")).difference(batch)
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
    elif node.domain == DOMAIN:
        yield from _sizes_in_op_table(node)
    elif layer := layer_of(node):
        hidden_size: Size = node.attributes.get_int("hidden_size")
        if is_onnx_op(node, *STOCK):  # ONNX Runtime's own nodes may transpose their weights.
            hidden_size = size_of(operand(node, 2), 2) or hidden_size
            yield size_of(x, 2), size_of(weight, 2)
        for state in layer.states:
            yield size_of(state.initial, int(layer.batch_first)), size_of(weight, 0)
            yield size_of(state.initial, 2), hidden_size


def _sizes_in_op_table(node: ir.Node) -> Iterator[tuple[Size, Size]]:
    """Yield each axis of the inputs of one of trtrnn's nodes, with the size that its rule gives."""
    try:
        op = core().nodes[node.op_type]
        rules, _ = op.rules(attributes_of(node, op))
    except (KeyError, ValueError):  # Loading the file tells the user what is wrong with the node.
        return
    for value, rule in zip(node.inputs, rules, strict=False):
        for place, axis in enumerate(rule.axes):
            unit = 1 if axis.input < 0 else size_of(operand(node, axis.input), axis.axis)
            if isinstance(unit, int) and axis.name not in ("time", "batch"):
                yield size_of(value, place), axis.factor * unit


def _stacked_states(flow: DataFlow) -> Iterator[tuple[Size, Size]]:
    """Yield the first axis of each input that only holds the states of layers, with their count."""
    layers = filter(None, map(layer_of, flow.nodes))
    states = set(flow.upstream((s.initial for layer in layers for s in layer.states), copies))
    for value in states.intersection(flow.inputs):
        readers = [node for node, index in value.uses() if reads_elements(node, index)]
        rows = [_rows_needed(flow, node) for node in readers]
        if rows and all(rows) and not any(states.isdisjoint(node.outputs) for node in readers):
            yield size_of(value, 0), max(rows)


def _rows_needed(flow: DataFlow, node: ir.Node) -> int:
    """Return how long the first axis must be for a node that cuts fixed rows from it, or else 0."""

    def numbers(index: int, attribute: str) -> list[int]:
        if (array := flow.constant(operand(node, index))) is not None:
            return [int(number) for number in array.flat]
        return list(node.attributes.get_ints(attribute, ()))  # Old opsets have attributes.

    rows = []
    if is_onnx_op(node, "Slice"):
        rows = numbers(2, "ends") if numbers(3, "axes") in ([], [0]) else []
    elif is_onnx_op(node, "Gather") and node.attributes.get_int("axis", 0) == 0:
        rows = [index + 1 for index in numbers(1, "indices")]
    elif is_onnx_op(node, "Split") and node.attributes.get_int("axis", 0) == 0:
        rows = [sum(numbers(1, "split"))]
    return max(rows) if rows and all(0 < n <= _MOST_STACKED_STATES for n in rows) else 0
