"""What the rules share while they convert a graph: what each value is, and the states so far."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtrnn.export.graph.data_flow import DataFlow, reads_elements
from trtrnn.export.graph.declarations import shape_of
from trtrnn.export.graph.editing import Editor
from trtrnn.export.graph.module_paths import path_in
from trtrnn.export.graph.streaming.measurements import Measurements, Rows
from trtrnn.export.graph.streaming.states import Carried, State
from trtrnn.export.graph.streaming.tracks import Obstacle, Track, Why

END = np.iinfo(np.int64).max


class Place(NamedTuple):
    """An axis of one of the graph's inputs."""

    value: ir.Value
    axis: int


class Conversion(Editor):
    """An editor that knows how each value of the whole graph is computed for a chunk.

    Args:
        time: the axis in whose steps all rates are given.
        own_states: the inputs that the model itself carries, with their next values.
    """

    def __init__(
        self,
        model: ir.Model,
        measured: Measurements,
        time: Place,
        batch: Place | None,
        own_states: Mapping[str, str],
    ) -> None:
        super().__init__(model)
        self.measured, self._time, self._batch = measured, time, batch
        self.tracks: dict[ir.Value, Track] = {}
        self.obstacles: dict[ir.Value, Obstacle] = {}
        self.substitutes: dict[ir.Value, ir.Value] = {}
        """The tensor of the streaming graph for each value that does not stand for itself."""
        self.carried = {value for value in model.graph.inputs if value.name in own_states}
        """The values that are computed from the model's own states, and from no sequence."""
        self.states: list[State] = []
        self.multiple = 1
        """The number that a chunk's length must be a multiple of."""
        flow = DataFlow(model)
        nexts = (value for value in flow.outputs if value.name in own_states.values())
        self.handed_on = set(flow.upstream(nexts, reads_elements))
        """The values from which the model computes the next of its own states."""
        self._from_inputs = {v for i in flow.inputs for v in flow.downstream(i, reads_elements)}
        self._counters: dict[bool, ir.Value] = {}

    def before(self, node: ir.Node) -> None:
        super().before(node)
        self.node, self._path = node, path_in(str(node.name))

    def add(self, node: ir.Node) -> ir.Node:
        """Add a node under the module path of the one that is being converted."""
        node.name = self.name(f"{self._path}/{node.op_type}".lstrip("/"), keeps_case=True)
        return super().add(node)

    def refuse(self, why: Why) -> Obstacle:
        return Obstacle(self.node, why)

    def streamed(self, value: ir.Value) -> ir.Value:
        return self.substitutes.get(value, value)

    def known(self, value: ir.Value, *, long: bool = False) -> NDArray[Any] | None:
        """Return the measured elements of a value that reads no input's, or else None."""
        run = self.measured.long if long else self.measured.short
        if value in self._from_inputs or not (value.name in run or value.is_initializer()):
            return None
        return self.measured.elements(value, run)

    def numbers(self, value: ir.Value | None) -> list[int]:
        """Return the integers in an operand that must be the same in every run."""
        if value is None:
            return []
        if value in self.obstacles or (array := self.known(value)) is None:
            raise self.refuse(Why.LENGTH if value in self.obstacles else Why.MOVES)
        return [int(number) for number in array.flat]

    def require(self, rate: Fraction) -> None:
        """Allow only those chunks that give a whole number of frames at this rate."""
        self.measured.require(rate)
        self.multiple = math.lcm(self.multiple, rate.denominator)

    def define(
        self,
        value: ir.Value,
        ready: int | None,
        source: Track | None = None,
        *,
        tensor: ir.Value | None = None,
        outer: int = 1,
    ) -> Track:
        """Declare a value a track. With no `ready`, all of it is known as soon as it exists."""
        measured = self.measured
        if len(axes := measured.time_axes(value)) != 1:
            raise self.refuse(Why.PAIRS if axes else Why.ACROSS)
        [axis] = axes
        sizes = (measured.shape(value, run)[axis] for run in (measured.short, measured.long))
        rate, extra = measured.line(*(size // outer for size in sizes))
        self.require(rate)
        ready = max(extra, 0) if ready is None else ready
        # The first node that makes a track lag keeps the blame, until another makes up for the lag.
        inherits = source and (
            max(source.ready, ready) < 0 or (source.ready, source.extra) == (ready, extra)
        )
        cause = source.cause if source and inherits else self.node
        is_folded = outer > 1 or axis in measured.batch_axes(value)
        track = Track(value, tensor or value, axis, rate, extra, ready, outer, is_folded, cause)
        self.tracks[value], self.substitutes[value] = track, track.tensor
        return track

    def carry(
        self, what: str, like: ir.Value, initial: ir.Value | None, frames: int | None = None
    ) -> Carried:
        """Add a state that is shaped like a value, or like so many frames of a track.

        It starts from `initial`, which is broadcast, or else from zeros.
        """
        array, rows = self.measured.elements(like), self.measured.rows(like)
        shape = list(array.shape)
        if frames is not None:
            shape[self.tracks[like].axis] = frames
        zero = np.zeros((), array.dtype)
        first = zero if initial is None else self.known(initial)
        hint = f"{self._path}_{what}"
        carried = self._carried(
            hint, np.broadcast_to(zero if first is None else first, shape), rows
        )
        if initial is not None and (first is None or not carried.rows_start_alike):
            # Only the graph can compute this first value, so it asks whether the row has begun.
            carried.state.initial = zero
            steps = self._steps(rows, len(shape))
            begun = self("Greater", steps, self.scalar(0))
            carried.value = self.select(begun, carried.value, self.streamed(initial), like)
        return carried

    def is_early(self, track: Track, tensor: ir.Value, start: int) -> ir.Value:
        """Return which frames lie before frame 0, in a tensor that holds a track's from `start` on.

        The result broadcasts against the tensor.
        """
        rank = len(self.measured.shape(track.value))
        passed = self._frames(self._steps(self.measured.rows(track.value), rank), track.rate)
        offsets = self.along(self.range(self.size(Place(tensor, track.axis))), track.axis, rank)
        return self("Less", self("Add", passed, offsets), self.scalar(-start))

    def frame_numbers(self, track: Track) -> ir.Value:
        """Return the numbers of this chunk's frames, for a track that does not lag."""
        passed = self._frames(self._steps(None, 1), track.rate)
        return self("Add", passed, self.range(self.frame_count(track)))

    def frame_count(self, track: Track) -> ir.Value:
        """Return the number of frames in a track's tensor, as a vector of one element."""
        return self(
            "Add", self._frames(self.size(self._time), track.rate), self.ints(track.overlap)
        )

    def shape_like(self, value: ir.Value, axis: int, size: int) -> ir.Value:
        """Return a value's shape at the present batch size, with `size` for one of its axes."""
        measured = self.measured
        sizes = np.array(measured.shape(value), np.int64)
        slopes = np.array(measured.shape(value, measured.wide), np.int64) - sizes
        sizes -= measured.batch * slopes
        sizes[axis], slopes[axis] = size, 0
        if self._batch is None or not slopes.any():
            return self.weight(sizes)
        growing = self("Mul", self.size(self._batch), self.weight(slopes))
        return self("Add", self.weight(sizes), growing)

    def select(
        self, condition: ir.Value, chosen: ir.Value, other: ir.Value, like: ir.Value
    ) -> ir.Value:
        """Add a Where, in the type of `like`. ONNX Runtime has none for booleans."""
        dtype = ir.DataType.from_numpy(self.measured.elements(like).dtype)
        if dtype != ir.DataType.BOOL:
            result = self("Where", condition, chosen, other)
        else:
            rest = self("And", self("Not", condition), other)
            result = self("Or", self("And", condition, chosen), rest)
        result.dtype = dtype
        return result

    def cut(self, tensor: ir.Value, axis: int, start: int, stop: int | None) -> ir.Value:
        """Return `tensor[start:stop]` along an axis."""
        if not start and stop is None:
            return tensor
        bounds = (self.ints(n) for n in (start, END if stop is None else stop, axis))
        result = self("Slice", tensor, *bounds)
        result.type = tensor.type
        return result

    def size(self, place: Place) -> ir.Value:
        return self("Shape", place.value, start=place.axis, end=place.axis + 1)

    def range(self, stop: ir.Value, step: int = 1) -> ir.Value:
        return self("Range", self.scalar(0), self("Squeeze", stop), self.scalar(step))

    def scalar(self, number: float, like: ir.Value | None = None) -> ir.Value:
        dtype = np.int64 if like is None else self.measured.elements(like).dtype
        return self.weight(np.array(number, dtype))

    def along(self, vector: ir.Value, axis: int, rank: int) -> ir.Value:
        """Reshape a vector so that it broadcasts along one axis of a tensor of this rank."""
        return self("Reshape", vector, self.ints(*replaced([1] * rank, axis, -1)))

    def _frames(self, steps: ir.Value, rate: Fraction) -> ir.Value:
        for op_type, number in (("Div", rate.denominator), ("Mul", rate.numerator)):
            steps = self(op_type, steps, self.scalar(number)) if number > 1 else steps
        return steps

    def _steps(self, rows: Rows | None, rank: int) -> ir.Value:
        """Return the number of steps before this chunk, for each row of a tensor that has rows."""
        if (has_rows := rows is not None) not in self._counters:
            zeros = np.zeros(self.measured.batch if has_rows else 1, np.int64)
            counter = self._carried("steps" if has_rows else "position", zeros, rows and Rows(0))
            counter.update(self("Add", counter.value, self.size(self._time)))
            self._counters[has_rows] = counter.value
        steps = self._counters[has_rows]
        if rows and rows.before * rows.after > 1:
            steps = self("Expand", self.along(steps, 1, 3), self.ints(rows.before, 1, rows.after))
        return self.along(steps, rows.axis, rank) if rows else self("Squeeze", steps)

    def _carried(self, hint: str, initial: NDArray[Any], rows: Rows | None) -> Carried:
        name = shape_of(self._batch.value)[self._batch.axis] if self._batch else 1
        carried = Carried(self, hint, initial, rows, name)
        self.states.append(carried.state)
        return carried


def replaced(sizes: Sequence[int], axis: int, size: int) -> list[int]:
    return [size if i == axis else n for i, n in enumerate(sizes)]
