"""Streaming whole inputs through a model in chunks, and joining its outputs, for `trtrnn run`."""

import contextlib
import copy
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtrnn.export.base.specs import Arrays, TensorSpec, shape_text
from trtrnn.export.graph.chunk_axes import growing_axes
from trtrnn.export.graph.input_hints import InputHints
from trtrnn.export.graph.probes import GUARD
from trtrnn.export.graph.stream_plan import StreamPlan
from trtrnn.export.runtime.loading import is_engine
from trtrnn.export.runtime.runner import Runner, open_stream
from trtrnn.export.runtime.size_search import guarded_runner
from trtrnn.export.runtime.stream import Stream


class ChunkedRun:
    """One pass over whole inputs, in chunks that hold `size` steps of the first sequence.

    `arrays` has every input that is no state, and any states that the user gave.
    """

    def __init__(
        self,
        file: Path,
        runner: Runner,
        plan: StreamPlan,
        hints: InputHints,
        arrays: Arrays,
        size: int,
    ) -> None:
        self._file, self._runner, self._hints, self._size = file, runner, hints, size
        self._arrays = {spec.name: arrays[spec.name] for spec in plan.inputs}
        self._axes = _time_axes(plan, self._arrays, size)
        self._lengths = {name: arrays[name].shape[axis] for name, axis in self._axes.items()}
        self._first, self._total = next(iter(self._lengths.items()))
        declared = {spec.name: spec.shape for spec in plan.inputs}
        self._fixed = {
            name: length
            for name, axis in self._axes.items()
            if (shape := declared[name]) and isinstance(length := shape[axis], int)
        }
        self._unit = self._check_size(plan)
        # The last chunk may end within a stride, as the whole input would. No state follows it.
        self._plan = copy.copy(plan)
        self._plan.multiples = {}
        self._start = given_state(plan, arrays) if arrays.keys() & plan.states.keys() else None
        self._guard: Runner | None = None
        with contextlib.suppress(ValueError):  # A file that runs on a GPU may not load on the CPU.
            self._guard = None if is_engine(file) or self._fixed else guarded_runner(file)
        self._tried: set[int] = set()
        self.streamed = list(self._axes)
        """The inputs that are cut into chunks."""
        self.count = 0
        """How many chunks have run."""

    def run(self) -> Arrays:
        """Return the outputs for the whole input.

        One with a time axis is joined along it. Any other is the last chunk's if the file records
        that it is no sequence, and otherwise has all chunks' along a new first axis.
        """
        stream, pieces = self._new_stream(self._runner), []
        starts = list(range(0, self._total, self._size))
        ends = [*starts[1:], self._total]
        if len(starts) > 1 and not self._fixed and self._total - starts[-1] < self._unit:
            # Less than a stride may be too short for a kernel, so it joins the stride before it.
            starts[-1] = ends[-2] = starts[-1] - self._unit
        padded_from = None
        for start, end in zip(starts, ends, strict=True):
            if start == end:
                continue
            try:
                pieces.append(self._step(stream, start, end, end - start))
            except (ValueError, RuntimeError) as error:
                steps = self._padded_length(end - start)
                if end < self._total or steps == end - start:
                    raise self._refusal(start, end, error) from error
                try:
                    pieces.append(self._step(stream, start, end, steps))
                except (ValueError, RuntimeError):
                    raise self._refusal(start, end, error) from error
                warnings.warn(
                    f"the model refuses the last {end - start} steps of {self._first!r}, so they "
                    f"were padded with zeros to {steps}",
                    stacklevel=2,
                )
                padded_from = (end - start, steps)
        self.count = len(pieces)
        return self._joined(pieces, padded_from)

    def _check_size(self, plan: StreamPlan) -> int:
        """Check the size of a chunk, and return the number that it must be a multiple of."""
        if empty := [name for name, length in self._lengths.items() if not length]:
            raise ValueError(f"input {empty[0]!r} has no steps to stream")
        unit = 1
        for name, length in self._lengths.items():
            whole = self._total * plan.multiples.get(name, 1)
            unit = math.lcm(unit, whole // math.gcd(whole, length))
            if name in self._fixed and self._size * length != self._fixed[name] * self._total:
                raise ValueError(
                    f"input {name!r} takes chunks of exactly {self._fixed[name]} steps, so --chunk "
                    f"must be {self._fixed[name] * self._total / length:g}, got {self._size}"
                )
        if self._size % unit:
            cause = "the model's stride"
            if len(set(self._lengths.values())) > 1:
                cause = f"to cut inputs of the lengths {self._lengths} at the same times"
            raise ValueError(f"--chunk must be a multiple of {unit}, {cause}, got {self._size}")
        return unit

    def _padded_length(self, steps: int) -> int:
        whole_strides = -(-steps // self._unit) * self._unit
        return (
            whole_strides if whole_strides > steps and not self._fixed else max(self._size, steps)
        )

    def _new_stream(self, runner: Runner) -> Stream:
        stream = open_stream(runner, self._plan)
        if self._start is not None:
            stream.state = self._start
        return stream

    def _chunk(self, start: int, end: int, steps: int) -> Arrays:
        """Return the inputs from `start` to `end`, padded with zeros to `steps`."""
        chunk = dict(self._arrays)
        for name, array in self._arrays.items():
            if (axis := self._axes.get(name)) is not None:
                low, high, size = (
                    n * self._lengths[name] // self._total for n in (start, end, steps)
                )
                widths = [(0, (size - high + low) * (i == axis)) for i in range(array.ndim)]
                piece = array[(*[slice(None)] * axis, slice(low, high))]
                chunk[name] = np.pad(piece, widths) if steps > end - start else piece
            elif array.dtype.kind in "iu" and self._hints.holds_lengths(name):
                chunk[name] = np.clip(array.astype(np.int64) - start, 0, end - start)
                chunk[name] = np.asarray(chunk[name], array.dtype)
        return chunk

    def _step(self, stream: Stream, start: int, end: int, steps: int) -> Arrays:
        chunk = self._chunk(start, end, steps)
        if self._guard and steps not in self._tried:
            self._new_stream(self._guard).run(chunk)
            self._tried.add(steps)
        outputs = stream.run(chunk)
        # A model that returns only its state, as a bare cell does, has that for its result.
        return outputs or {self._plan.states[name]: a for name, a in stream.state.items()}

    def _refusal(self, start: int, end: int, error: Exception) -> ValueError:
        reason = "a GRU would get an empty sequence" if GUARD in str(error) else str(error)
        reason = " ".join(reason.split())
        return ValueError(f"the model refuses steps {start} to {end} of {self._first!r}: {reason}")

    def _joined(self, pieces: list[Arrays], padded_from: tuple[int, int] | None) -> Arrays:
        record = self._plan.clues.record
        for name, array in pieces[0].items():
            if not isinstance(array, np.ndarray):
                raise TypeError(f"output {name!r} is no tensor, so its chunks cannot be joined")
        axes = record.time_axes if record else self._output_axes(pieces[0])
        joined = {}
        for name in pieces[0]:
            parts, axis = [piece[name] for piece in pieces], axes.get(name)
            if axis is not None and padded_from:
                kept = -(-parts[-1].shape[axis] * padded_from[0] // padded_from[1])
                parts[-1] = parts[-1].take(range(kept), axis)
            try:
                if axis is not None:
                    joined[name] = np.concatenate(parts, axis)
                else:
                    joined[name] = parts[-1] if record else np.stack(parts)
            except ValueError:
                shapes = list(dict.fromkeys(part.shape for part in parts))
                raise ValueError(
                    f"output {name!r} cannot be joined, as its chunks have the shapes {shapes[:3]}"
                ) from None
        return joined

    def _output_axes(self, first: Arrays) -> dict[str, int]:
        """Return the time axis of each output of a file with no record, where it has one."""
        steps = self._size if self._total >= self._size or self._fixed else self._total
        if self._fixed:
            found = {} if is_engine(self._file) else growing_axes(self._file, self._axes)
        else:
            for other in (2 * steps, steps // 2):
                with contextlib.suppress(ValueError, RuntimeError):
                    end = min(other, self._total)
                    probe = self._step(self._new_stream(self._runner), 0, end, other)
                    changes = {name: _changed_axes(a, probe[name]) for name, a in first.items()}
                    return {name: axes[0] for name, axes in changes.items() if len(axes) == 1}
            found = {}
        like = self._arrays[self._first].ndim, self._axes[self._first]
        guessed = {name: _axis_of_length(array, steps, *like) for name, array in first.items()}
        return {name: axis for name, axis in guessed.items() if axis is not None} | found


def given_state(plan: StreamPlan, arrays: Arrays) -> Arrays:
    """Return the states among these inputs, and the first values of the others."""
    specs = [spec for spec in (*plan.inputs, *plan.specs.values()) if spec.name in arrays]
    sizes = {
        axis: size
        for spec in specs
        for axis, size in zip(spec.shape or (), arrays[spec.name].shape, strict=False)
        if isinstance(axis, str)
    }
    counts = (arrays[n].shape[i : i + 1] for n, i in plan.batch_axes.items() if n in arrays)
    [rows] = next(filter(None, counts), (1,))
    return {
        name: arrays[name] if name in arrays else plan.first_state(name, rows, sizes)
        for name in plan.states
    }


def _time_axes(plan: StreamPlan, arrays: Mapping[str, NDArray[Any]], size: int) -> dict[str, int]:
    """Return the axis along which each sequence is cut. Other inputs go whole into every chunk."""
    axes = {}
    for spec in plan.inputs:
        shape = arrays[spec.name].shape
        if spec.shape is None and spec.name not in plan.time_axes:
            raise ValueError(f"the file states no shape for {spec.name!r}, so it has no time axis")
        longer = _longer_axes(spec, shape)
        if spec.name in plan.time_axes:
            axes[spec.name] = plan.time_axes[spec.name]
        elif longer and not plan.clues.record:
            axes[spec.name] = longer[0]
        if len(shape) != len(spec.shape or shape) or set(longer) - {axes.get(spec.name)}:
            raise ValueError(
                f"input {spec.name!r} must be {shape_text(spec.shape or ())}, with any length "
                f"along its time axis, got {shape}"
            )
    if not axes and plan.inputs:  # The input is exactly one chunk of a fixed length.
        name = plan.inputs[0].name
        axes = dict([(name, i) for i, n in enumerate(arrays[name].shape) if n == size][-1:])
    if not axes:
        shapes = ", ".join(f"{s.name} {shape_text(s.shape or ())}" for s in plan.inputs)
        raise ValueError(
            f"no input has a time axis to cut into chunks of {size}: {shapes or 'all are states'}. "
            "If the file takes a fixed length, give an input that is longer along that axis."
        )
    if plan.clues.record:
        return axes
    # A sequence whose length is unrelated to the first's, as an enrolment's is, does not stream.
    lengths = {name: arrays[name].shape[axis] for name, axis in axes.items()}
    first = next(iter(lengths.values()))
    related = (n for n, length in lengths.items() if math.gcd(first, length) == min(first, length))
    return {name: axes[name] for name in related}


def _longer_axes(spec: TensorSpec, shape: tuple[int, ...]) -> list[int]:
    """Return the axes at which an array differs from a size that the file fixes."""
    pairs = enumerate(zip(spec.shape or (), shape, strict=False))
    return [i for i, (declared, size) in pairs if isinstance(declared, int) and declared != size]


def _changed_axes(first: NDArray[Any], second: NDArray[Any]) -> list[int]:
    return [i for i, (a, b) in enumerate(zip(first.shape, second.shape, strict=False)) if a != b]


def _axis_of_length(output: NDArray[Any], steps: int, rank: int, place: int) -> int | None:
    """Return the output's axis of a chunk's length, if it is in the input's place or alone."""
    axes = [axis for axis, size in enumerate(output.shape) if size == steps]
    if place in axes and output.ndim >= rank:
        return place
    return axes[0] if len(axes) == 1 and steps > 1 else None
