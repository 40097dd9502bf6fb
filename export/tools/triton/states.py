"""Choosing the states that Triton carries, and the values from which it starts them."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from trtrnn.export.base.specs import Arrays, TensorSpec
from trtrnn.export.graph.state_pairs import AmbiguousStates
from trtrnn.export.graph.stream_clues import StreamClues
from trtrnn.export.graph.stream_plan import StreamPlan
from trtrnn.export.graph.stream_record import read_stream_record


class Carried(NamedTuple):
    """The states that a server carries."""

    pairs: Mapping[str, str]
    shapes: Mapping[str, tuple[int, ...]]
    """The first shape of each state, for one row, where the file shows it."""
    initial: Arrays
    """The first value of each state that does not start from zero."""
    warnings: Mapping[str, str]
    """What to tell the user about each other input that looks like a state."""
    runs_backwards: bool = False
    """Whether none is carried because the model cannot stream, which is nothing to mend."""


def choose_states(
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    clues: StreamClues,
    given: Mapping[str, str] | None,
) -> Carried:
    """Take the user's pairs, or else the file's for which a server can make a first state."""
    if given is not None and not given:
        return Carried({}, {}, {}, {})
    try:
        plan = StreamPlan(inputs, outputs, clues, given)
    except AmbiguousStates as error:
        raise ValueError(f"{error} Give --state INPUT=OUTPUT, or --stateless.") from None
    if plan.states and not plan.inputs:
        raise ValueError("a request must have an input, and here every input is a state")
    warnings = dict(zip(plan.unpaired, plan.warnings("--state {}={}"), strict=True))
    pairs, shapes = dict(plan.states), {}
    for name in plan.states:
        if (shape := plan.first_shape(name, 1, {})) is not None and 0 not in shape:
            shapes[name] = shape
        elif given is None:
            warnings[name] = (
                f"input {name!r} is a state that starts empty or at an unknown size, which Triton "
                f"cannot make. It is not carried, so a client must send {pairs.pop(name)!r} back."
            )
    first = {name: plan.first_value(name, shape) for name, shape in shapes.items()}
    initial = {name: array for name, array in first.items() if array.any()}
    return Carried(pairs, shapes, initial, warnings, clues.runs_backwards and not pairs)


def with_extra_axis(spec: TensorSpec) -> TensorSpec:
    return spec._replace(shape=(*(spec.shape or ()), 1))


def add_extra_axes(model: ir.Model, names: Collection[str]) -> None:
    """Give these inputs and outputs a last axis of size 1, since Triton has no scalar states."""
    graph = model.graph

    def reshape(source: ir.Value, target: ir.Value, sizes: list[int]) -> list[ir.Node]:
        tensor = ir.tensor(sizes, ir.DataType.INT64)
        shape = ir.node("Constant", [], {"value": tensor}, outputs=[ir.val(f"{target.name}/shape")])
        return [shape, ir.node("Reshape", [source, *shape.outputs], outputs=[target])]

    def make_outer(inner: ir.Value) -> tuple[ir.Value, list[int]]:
        """Return a value that takes over the name of `inner`, and the sizes that keep its axes."""
        name, inner.name, dims = inner.name, f"{inner.name}/scalar", list(inner.shape or ())
        return ir.Value(name=name, type=inner.type, shape=ir.Shape([*dims, 1])), [0] * len(dims)

    for index, inner in enumerate(graph.outputs):
        if inner.name in names:
            graph.outputs[index], sizes = make_outer(inner)
            graph.extend(reshape(inner, graph.outputs[index], [*sizes, 1]))
    for index, inner in enumerate(graph.inputs):
        if inner.name in names:
            graph.inputs[index], sizes = make_outer(inner)
            graph.insert_before(graph[0], reshape(graph.inputs[index], inner, sizes))


def update_record(
    model: ir.Model, orders: Mapping[str, Sequence[int]], aliases: Mapping[str, str]
) -> None:
    """Make a streaming file's record follow its tensors, after their axes or names changed."""
    if (record := read_stream_record(model.metadata_props)) is None:
        return
    for key in record.entries():
        model.metadata_props.pop(key, None)
    time, batch = (
        {name: orders[name].index(axis) if name in orders else axis for name, axis in axes.items()}
        for axes in (record.time_axes, record.batch_axes)
    )
    moved = dataclasses.replace(record, time_axes=time, batch_axes=batch)
    tables = {
        kind: {aliases.get(name, name): fact for name, fact in table.items()}
        for kind, table in vars(moved).items()
    }
    model.metadata_props.update(dataclasses.replace(record, **tables).entries())
