"""Deciding how a model is streamed: its states, their first values, and the axes of its chunks."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtrnn.export.base.specs import TensorSpec, is_named, shape_text
from trtrnn.export.graph.derived_axes import derived_sizes
from trtrnn.export.graph.input_axes import with_named_axes
from trtrnn.export.graph.state_pairs import check_pairs, find_pairs, unpaired_states
from trtrnn.export.graph.stream_clues import StreamClues
from trtrnn.export.graph.stream_record import StreamRecord


class StreamPlan:
    """How one model is streamed. Streams, `trtrnn run` and `trtrnn triton` all follow it.

    `states` are the user's pairs, which replace those that the file records or shows.
    """

    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        clues: StreamClues,
        states: Mapping[str, str] | None = None,
    ) -> None:
        if states is not None:
            check_pairs(states, inputs, outputs)
        if clues.record:
            _check_record(clues.record, inputs, outputs)
        self.clues = clues
        self.states = find_pairs(inputs, outputs, clues) if states is None else dict(states)
        self.unpaired = unpaired_states(inputs, outputs, clues, self.states)
        """The other inputs that look like states, each with the outputs that may continue it."""
        self.inputs = tuple(spec for spec in inputs if spec.name not in self.states)
        self.outputs = tuple(spec for spec in outputs if spec.name not in self.states.values())
        self.specs = {spec.name: spec for spec in inputs if spec.name in self.states}
        self._next = {spec.name: spec for spec in outputs}

        known = clues.record or clues
        self.initial = clues.record.initial if clues.record else {}
        self.multiples = clues.record.multiples if clues.record else {}
        self.time_axes = {n: axis for n, axis in known.time_axes.items() if n not in self.states}
        self.batch_axes = dict(known.batch_axes)
        for spec in self.specs.values():
            shape = with_named_axes(spec).shape or ()
            free = [i for i, a in enumerate(shape) if isinstance(a, str) and a not in clues.sizes]
            # One dynamic axis before the features is a state's batch, whatever the file calls it.
            if len(free) == 1 and (clues.record or free[0] < len(shape) - 1):
                self.batch_axes.setdefault(spec.name, free[0])

    def first_shape(self, name: str, rows: int, sizes: Mapping[str, int]) -> tuple[int, ...] | None:
        """Return a state's shape at the start, or None if the file does not show it.

        `sizes` are those of the named axes of the first chunk.
        """
        if (declared := with_named_axes(self.specs[name]).shape) is None:
            return None
        ends = self._next[self.states[name]].shape or declared
        known = {**sizes, **derived_sizes(filter(is_named, declared), sizes)}
        shape = []
        for place, (axis, end) in enumerate(zip(declared, ends, strict=True)):
            if isinstance(axis, int) or axis in known:
                shape.append(axis if isinstance(axis, int) else known[axis])
            elif place == self.batch_axes.get(name):
                shape.append(rows)
            elif (size := end if isinstance(end, int) else self.clues.sizes.get(axis)) is not None:
                shape.append(size)
            else:
                return None
        return tuple(shape)

    def first_state(self, name: str, rows: int, sizes: Mapping[str, int]) -> NDArray[Any]:
        """Return a state at the start, or raise if the file does not show its shape."""
        if (shape := self.first_shape(name, rows, sizes)) is None:
            declared = self.specs[name].shape
            raise ValueError(
                f"the file does not show the first size of the state {name!r}, for which it "
                f"declares {'no shape' if declared is None else shape_text(declared)}. Assign the "
                "stream's `state`, or give it with --input."
            )
        return self.first_value(name, shape)

    def first_value(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """Return a new array with the value from which a state of this shape starts."""
        values, dtype = self.initial.get(name, np.zeros(1)), self.specs[name].dtype
        row = [1 if i == self.batch_axes.get(name) else size for i, size in enumerate(shape)]
        for layout in ((), row, shape):
            if values.size == math.prod(layout):
                return np.array(
                    np.broadcast_to(_cast(values, dtype).reshape(layout), shape), order="C"
                )
        raise ValueError(
            f"the file records {values.size} first values for the state {name!r}, which do not "
            f"fill its shape {shape_text(shape)}"
        )

    def warnings(self, option: str) -> Iterator[str]:
        """Yield a sentence for each input that looks like a state and is not paired.

        `option` is how the user names a pair, with a {} for the input and one for the output.
        """
        for name, outputs in self.unpaired.items():
            if self.clues.runs_backwards and not self.states:
                advice = "A layer runs backwards through time, so chunks would not equal the whole."
            elif outputs:
                # Results usually come before states.
                others = f" (or pair it with one of {outputs[:-1]})" if outputs[:-1] else ""
                advice = f"If it is one, give {option.format(name, outputs[-1])}{others}."
            else:
                advice = "No free output has its type and shape."
            yield f"input {name!r} looks like a state, and is not carried. {advice}"


def without_inputs(record: StreamRecord, names: Sequence[str]) -> StreamRecord:
    """Return the record of a model from which these inputs were removed."""
    tables = {
        kind: {name: fact for name, fact in table.items() if name not in names}
        for kind, table in vars(record).items()
    }
    return dataclasses.replace(record, **tables)


def record_report(record: StreamRecord | None) -> dict[str, Any] | None:
    """Return a record as `--json` prints it, with only the number of each state's first values."""
    if record is None:
        return None
    tables = {kind: dict(table) for kind, table in vars(record).items()}
    return tables | {"initial": {name: values.size for name, values in record.initial.items()}}


def _cast(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind not in "iu":
        return values.astype(dtype)
    # The record holds doubles, in which the largest int64 is rounded up to one that does not fit.
    most = np.iinfo(dtype).max
    is_most = values >= most
    return np.where(is_most, np.array(most, dtype), np.where(is_most, 0, values).astype(dtype))


def _check_record(
    record: StreamRecord, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> None:
    """Raise if the record contradicts the model, as after a tool renamed its tensors."""
    shapes = {spec.name: spec.shape for spec in (*outputs, *inputs)}
    try:
        check_pairs(record.states, inputs, outputs)
        for name, axis in (*record.time_axes.items(), *record.batch_axes.items()):
            shape = shapes.get(name, ())
            if axis < 0 or (shape is not None and axis >= len(shape)):
                raise ValueError(f"it has no tensor {name!r} with an axis {axis}")
        for name, multiple in record.multiples.items():
            if multiple < 1 or name not in record.time_axes:
                raise ValueError(f"the chunks of {name!r} cannot be multiples of {multiple}")
    except ValueError as error:
        raise ValueError(
            f"the file's record of its stream does not fit its model: {error}. Export it again, or "
            "remove the metadata that starts with 'trtrnn.stream.'."
        ) from None
