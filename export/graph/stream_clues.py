"""All that a file shows about how to stream it, in a form that an engine can keep."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtrnn.export.base.specs import TensorSpec
from trtrnn.export.graph.input_axes import guess_axes, with_named_axes
from trtrnn.export.graph.state_flow import StateFlow, Successors
from trtrnn.export.graph.stream_record import StreamRecord


@dataclass(frozen=True)
class StreamClues:
    """A file's record, or else what its graph shows. Tensors and axes go by their names."""

    record: StreamRecord | None = None
    successors: Successors = field(default_factory=dict)
    # Engines store the fields below by these names.
    time_axes: Mapping[str, int] = field(default_factory=dict)
    batch_axes: Mapping[str, int] = field(default_factory=dict)
    sizes: Mapping[str, int | None] = field(default_factory=dict)
    """The first size of each dynamic axis that is neither time nor batch, or None if unknown."""
    starters: Sequence[str] = ()
    """The inputs that are the initial state of a recurrence."""
    dependents: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each input, the outputs of its type and shape that mix it with another input."""
    runs_backwards: bool = False

    def entries(self) -> dict[str, Any]:
        """Return the fields that an engine stores together, for JSON."""
        names = (each.name for each in dataclasses.fields(self)[2:])
        return {name: value for name in names if (value := getattr(self, name))}


def read_clues(path: Path) -> StreamClues:
    """Return what the data flow shows, for an ONNX file that has no record."""
    flow = StateFlow(path)
    successors, axes = flow.successors(), flow.axes
    sizes = {**flow.cache_lengths(successors), **axes.sizes}
    batch_axes = _places(flow.inputs, set(axes.batch) - sizes.keys())
    if (rows := _fixed_rows(flow, successors)) is not None:
        for name, _, shape in (spec for spec in flow.inputs if spec.name in successors):
            places = [i for i, size in enumerate(shape or ()) if size == rows]
            if places and (rows == 1 or len(places) == 1):
                batch_axes.setdefault(name, places[0])
    return StreamClues(
        successors=successors,
        time_axes=_places(flow.inputs, set(axes.time) - sizes.keys()),
        batch_axes=batch_axes,
        sizes=sizes,
        starters=flow.starters(),
        dependents=flow.dependents(),
        runs_backwards=flow.runs_backwards(),
    )


def guess_clues(inputs: Sequence[TensorSpec]) -> StreamClues:
    """Return what the names of the axes suggest, for a model whose graph cannot be read."""
    axes = guess_axes(inputs)
    return StreamClues(time_axes=_places(inputs, axes.time), batch_axes=_places(inputs, axes.batch))


def _fixed_rows(flow: StateFlow, successors: Successors) -> int | None:
    """Return the size of a fixed batch, if the recurrent nodes show it or the data has one row."""
    if rows := flow.axes.state_rows:
        return rows[0] if len(rows) == 1 else None
    data = (
        with_named_axes(spec).shape or () for spec in flow.inputs if spec.name not in successors
    )
    is_single = all(n == 1 or n in flow.axes.time for shape in data for n in shape[:-1])
    return 1 if is_single and not flow.axes.batch else None


def _places(inputs: Sequence[TensorSpec], axes: Collection[str]) -> dict[str, int]:
    """Return where each input first has one of these axes."""
    places: dict[str, int] = {}
    for name, _, shape in map(with_named_axes, inputs):
        for place in (i for i, axis in enumerate(shape or ()) if axis in axes):
            places.setdefault(name, place)
    return places
