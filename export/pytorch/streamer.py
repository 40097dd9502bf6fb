"""Converting each traced graph of a model to a streaming one, or saying why it cannot stream."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from trtrnn.export.base.temporary import temporary_folder
from trtrnn.export.graph.editing import make_names_unique
from trtrnn.export.graph.module_paths import path_in
from trtrnn.export.graph.state_pairs import AmbiguousStates, find_pairs
from trtrnn.export.graph.stream_clues import read_clues
from trtrnn.export.graph.stream_record import StreamRecord
from trtrnn.export.graph.streaming.conversion import Place
from trtrnn.export.graph.streaming.converter import make_streaming
from trtrnn.export.graph.streaming.measurements import Measurements, Remeasure
from trtrnn.export.graph.streaming.states import compact
from trtrnn.export.graph.streaming.tracks import Obstacle, Why
from trtrnn.export.pytorch.example import to_numpy
from trtrnn.export.pytorch.free_axes import FreeAxis, axes_of
from trtrnn.export.pytorch.graphs import Traced
from trtrnn.export.pytorch.source import Source
from trtrnn.export.pytorch.streaming.chunks import run_in_chunks
from trtrnn.export.pytorch.tracing import USER_LINE
from trtrnn.export.pytorch.user_code import at
from trtrnn.export.pytorch.whole_graph import WholeGraph, divisors
from trtrnn.export.runtime.comparison import error_of

# A model that streams by itself differs from its own whole run by rounding alone.
_ROUNDING = 1e-5

# No length is measured that is this many times the example's.
_LONGEST = 256

_ADVICE = {
    Why.BACKWARDS: "A stream has no later steps to start from. Make it run forward only.",
    Why.AHEAD: "Pad it on the left alone, with a constant, by as many steps as it spans.",
    Why.ACROSS: "Use the last step or a running form, such as cumsum, or move it out of the model.",
    Why.PAIRS: "That needs a state that grows without end. Use a convolution or a recurrence.",
    Why.LENGTH: "A stream has no length, but torch.arange counts its steps so far.",
    Why.LAST: "Use each step's own value, or move what follows out of the model.",
    Why.LONGER: "Cut them off its end, so that each chunk has its own share of the output.",
    Why.SHORTER: "Pad it on the left, so that each chunk has its own share of the output.",
    Why.MOVES: "Write it with padding on the left and slices.",
    Why.FOLDED: "Return it with time as an axis of its own.",
    Why.CONTROL: "Use torch.where for a branch, and trtrnn.ops.scan for a loop.",
}
_FIXED_CHUNKS = "If the model takes chunks of one size, fix that axis in dynamic_shapes instead."


class StreamingError(ValueError):
    """The model does something that no stream can, whatever the route."""


class Streamer:
    """Converts the graphs of one model. Its temporary files go into `folder`."""

    def __init__(self, source: Source, folder: Path) -> None:
        self._source, self._folder = source, folder
        self.record = StreamRecord()
        """The record of the last graph."""
        self.multiple = 1
        """The number that the last graph's lengths must be a multiple of."""

    def convert(self, traced: Traced) -> Traced:
        model, source = traced.model, self._source
        make_names_unique(model)
        if source.full_rows:
            source.full_rows.compute_in(model)
        time, batch = (_traced_form(free, traced) for free in (source.time, source.batch))
        with temporary_folder(self._folder) as folder:
            whole = WholeGraph(model, source, time, batch, Path(folder, "whole.onnx"))
            own = self._own_record(whole, time, batch)
            if time:
                model, self.record, self.multiple = self._along(model, whole, own, time, batch)
            elif own.states:
                self.record, self.multiple = own, 1
            else:
                raise StreamingError(
                    "the model cannot stream: it keeps no state, and no axis of its inputs that "
                    "could be time may change its size. Give an example of several steps, and "
                    "leave time dynamic."
                )
        for index in reversed(source.full_rows.inputs if source.full_rows else ()):
            name = model.graph.inputs.pop(index).name
            axes = {n: axis for n, axis in self.record.batch_axes.items() if n != name}
            self.record = dataclasses.replace(self.record, batch_axes=axes)
        model.metadata_props.update(self.record.entries())
        return traced._replace(model=model)

    def _own_record(
        self, whole: WholeGraph, time: FreeAxis | None, batch: FreeAxis | None
    ) -> StreamRecord:
        """Return the record of the inputs' axes, and of the states that the model itself has."""
        source, runner = self._source, whole.runner
        names, kept = source.input_names, range(-source.kept, 0)
        time_axes, batch_axes = (
            {names[index]: dim for index, dim in axes_of([free] if free else [])}
            for free in (time, batch)
        )
        states = {names[i]: source.output_names[i] for i in kept}
        initial = {}
        for name, array in ((names[i], to_numpy(source.tensors[i])) for i in kept):
            row = array.take([0], batch_axes[name]) if name in batch_axes else array
            if (values := compact(row if (row == array).all() else array)) is not None:
                initial[name] = values
        inputs = [spec for spec in runner.inputs if spec.name not in states]
        outputs = [spec for spec in runner.outputs if spec.name not in states.values()]
        # Without its pair, such an input still gives the first value of a new state.
        with contextlib.suppress(AmbiguousStates):
            if len(inputs) > 1:
                pairs = find_pairs(inputs, outputs, read_clues(whole.file))
                states = {n: pairs[n] for n in pairs if n not in time_axes} | states
        return StreamRecord(states, initial, time_axes, batch_axes)

    def _along(
        self,
        model: ir.Model,
        whole: WholeGraph,
        own: StreamRecord,
        time: FreeAxis,
        batch: FreeAxis | None,
    ) -> tuple[ir.Model, StreamRecord, int]:
        """Return the streaming graph, its record and its multiple.

        A model with states of its own may stream as it is, in ways that no rule follows.
        """
        tensors, names = self._source.tensors, self._source.input_names
        for axis, rate in time.rates.items():
            if axis.size_in(tensors) != rate * time.size:
                raise StreamingError(
                    f"the model cannot stream: the length of {names[axis.input]!r} is no multiple "
                    f"of that of {names[time.first.input]!r}, so they cannot be cut into the same "
                    "chunks. Pad the inputs inside the model, on the left."
                )
        whole.measure(1, 1)
        refusal = None
        try:
            streaming, added, multiple = self._converted(model, whole, own, time, batch)
        except StreamingError as error:
            refusal = error
        for length in divisors(time.size) if refusal else [multiple]:
            record = self._with_lengths(own, model, whole.measured, time, length)
            if own.states and _streams_as_it_is(whole, record, length):
                return model, record, length
        if refusal:
            raise StreamingError(f"{refusal} {_FIXED_CHUNKS}") if own.states else refusal
        merged = {name: table | getattr(added, name) for name, table in vars(record).items()}
        return streaming, StreamRecord(**merged), multiple

    def _converted(
        self,
        model: ir.Model,
        whole: WholeGraph,
        own: StreamRecord,
        time: FreeAxis,
        batch: FreeAxis | None,
    ) -> tuple[ir.Model, StreamRecord, int]:
        lines = {node.name: node.meta.get(USER_LINE, "") for node in model.graph}
        multiple = 1
        while whole.measured.length <= _LONGEST * max(time.size, multiple):
            copy = model.clone()
            inputs = copy.graph.inputs
            steps = Place(inputs[time.first.input], time.first.dim)
            rows = Place(inputs[batch.first.input], batch.first.dim) if batch else None
            try:
                return copy, *make_streaming(copy, whole.measured, steps, rows, own.states)
            except Remeasure as wanted:
                multiple = math.lcm(multiple, wanted.multiple)
                whole.measure(multiple, wanted.least)
            except Obstacle as obstacle:
                raise _refusal(obstacle, lines) from None
        raise StreamingError("the model cannot stream: it slices time down to no steps at all")

    def _with_lengths(
        self,
        own: StreamRecord,
        model: ir.Model,
        measured: Measurements,
        time: FreeAxis,
        multiple: int,
    ) -> StreamRecord:
        """Add the time axes of the outputs, and the lengths that the inputs may have."""
        outputs = (v for v in model.graph.outputs if v.name not in own.states.values())
        axes = {str(value.name): axis for value in outputs for axis in measured.time_axes(value)}
        names = self._source.input_names
        lengths = {names[axis.input]: rate * multiple for axis, rate in time.rates.items()}
        multiples = {name: length for name, length in lengths.items() if length > 1}
        return dataclasses.replace(own, time_axes={**own.time_axes, **axes}, multiples=multiples)


def _traced_form(free: FreeAxis | None, traced: Traced) -> FreeAxis | None:
    """Return an axis with those that the graph ties to it, or None if the graph fixes it."""
    return next((other for other in traced.dynamic if free and free.first in other.rates), None)


def _streams_as_it_is(whole: WholeGraph, record: StreamRecord, multiple: int) -> bool:
    inputs = whole.inputs(5 * multiple, 2)
    try:
        expected, actual = whole.runner.run(inputs), run_in_chunks(whole.runner, inputs, record)
    except (ValueError, RuntimeError):
        return False
    return all(error_of(actual[name], array) <= _ROUNDING for name, array in expected.items())


def _refusal(obstacle: Obstacle, lines: Mapping[str | None, str]) -> StreamingError:
    node = obstacle.node
    path = path_in(str(node.name))
    what = f"the {node.op_type} of {path!r}" if path else f"the {node.op_type}"
    return StreamingError(
        f"the model cannot stream: {what}{at(lines.get(node.name, ''))} {obstacle.why}. "
        f"{_ADVICE[obstacle.why]}"
    )
