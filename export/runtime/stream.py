"""Running a model a chunk at a time, with its state carried from one call to the next."""

import operator
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trtrnn.export.base.specs import UNNAMED, Arrays, TensorSpec, fits, is_named, shape_text
from trtrnn.export.graph.stream_plan import StreamPlan
from trtrnn.export.runtime.gpu.arrays import AnyArray, AnyArrays, GpuArray
from trtrnn.export.runtime.state_arrays import chosen_rows, host_copy, with_rows_from

# A stream remembers up to this many sets of input types and shapes as checked.
_MOST_SIGNATURES = 1024
kind_of = operator.attrgetter("dtype", "shape")


class Host(NamedTuple):
    """What a stream needs of its runner."""

    accept: Callable[[TensorSpec, Any, dict[str, int]], AnyArray]
    """Check one input, as `TensorSpec.accept` does."""
    run: Callable[[AnyArrays, Any, Mapping[str, str]], dict[str, Any]]
    """Run checked inputs on a CUDA stream or on None, and leave these states on the device."""
    run_bare: Callable[[list[str], AnyArrays, None], list[Any]] | None
    """Return the named outputs with no checks, for a runner in which checks take a visible time."""
    copying: Callable[[], AbstractContextManager[int]]
    """Give a CUDA stream that follows all runs so far, and wait for it afterwards."""


class Stream:
    """A model with the state of one stream, or of one batch of them. `Runner.stateful` makes it.

    Any number of streams may share a runner, from any threads. Calls of one stream take turns.
    """

    def __init__(self, host: Host, plan: StreamPlan) -> None:
        self._host, self._plan, self._lock = host, plan, threading.Lock()
        self.inputs, self.outputs = plan.inputs, plan.outputs
        self.input_names = tuple(spec.name for spec in self.inputs)
        self.output_names = tuple(spec.name for spec in self.outputs)
        self._run_bare, self._fetched = host.run_bare, [*self.output_names, *plan.states.values()]
        self._results = tuple(enumerate(self.output_names))
        self._carried = tuple(enumerate(plan.states, len(self.output_names)))
        # The state is None until the first chunk shows the batch size. No caller has its arrays.
        self._state: dict[str, AnyArray] | None = None
        self._accepted: set[object] = set()

    @property
    def pairs(self) -> dict[str, str]:
        """For each input of the model that is a state, the output that is its next value."""
        return dict(self._plan.states)

    def run(self, inputs: Mapping[str, Any], *, stream: Any = None) -> dict[str, Any]:
        """Run the next chunk, as `Runner.run` does, but with no states among the arrays.

        A call that fails leaves the state as it was.
        """
        with self._lock:
            # A frame may take 5 microseconds, so chunks like earlier ones skip the checks. Whatever
            # goes wrong here happens again below, where it gets a clear message.
            try:
                if stream is None and (*inputs, *map(kind_of, inputs.values())) in self._accepted:
                    feed = {**inputs, **self._state}  # type: ignore[dict-item]
                    arrays = self._run_bare(self._fetched, feed, None)  # type: ignore[misc]
                    # These loops take half as long as `dict(zip(...))`.
                    state, results = {}, {}
                    for index, name in self._carried:
                        state[name] = arrays[index]
                    for index, name in self._results:
                        results[name] = arrays[index]
                    self._state = state
                    return results
            except Exception:
                pass
            return self._run_checked(inputs, stream)

    def reset(self, rows: int | Iterable[int] | ArrayLike | None = None) -> None:
        """Start again from the first state, after which the batch size may change.

        Args:
            rows: start only these rows of the batch again: an index, several, or a boolean mask.
                A state with no batch axis belongs to all rows, and is reset only if all are.
        """
        with self._lock:
            if rows is None:
                self._replace_state(None)
            elif (state := self._state) is None:
                chosen_rows(rows, None)
            elif state:
                self._reset_rows(state, rows)

    @property
    def state(self) -> Arrays:
        """A copy of the state in NumPy arrays, by input name. Assign such a dict to restore it.

        Before the first chunk this is the first state of one row, which suits any batch size.
        """
        with self._lock:
            if self._state is None:
                return self._first_state(1, {})
            with self._host.copying() as stream:
                return {name: host_copy(array, stream) for name, array in self._state.items()}

    @state.setter
    def state(self, arrays: Mapping[str, ArrayLike]) -> None:
        names = list(self._plan.states)
        if not isinstance(arrays, Mapping):
            raise TypeError(
                f"the state must be a dict with the keys {names}, got {type(arrays).__name__}"
            )
        if set(arrays) != set(names):
            raise ValueError(f"the state must have the keys {names}, got {list(arrays)}")
        sizes: dict[str, int] = {}
        state = {n: _own_copy(spec, arrays[n], sizes) for n, spec in self._plan.specs.items()}
        axes = self._plan.batch_axes
        # The check above covers axes with names.
        unnamed = [n for n, spec in self._plan.specs.items() if UNNAMED in (spec.shape or ())]
        rows = {name: state[name].shape[axes[name]] for name in unnamed if name in axes}
        if len(set(rows.values())) > 1:
            raise ValueError(f"the states must have one batch size, got {rows}")
        is_first = all(
            array.shape == self._plan.first_shape(name, 1, {})
            and array.tobytes() == self._plan.first_value(name, array.shape).tobytes()
            for name, array in state.items()
        )
        with self._lock:
            self._replace_state(None if is_first else dict(state))

    def _replace_state(self, state: dict[str, AnyArray] | None) -> None:
        self._accepted.clear()
        self._state = state

    def _run_checked(self, inputs: Mapping[str, Any], stream: Any) -> dict[str, Any]:
        plan, sizes = self._plan, dict[str, int]()
        self._check_names(inputs)
        chunk = {s.name: self._host.accept(s, inputs[s.name], sizes) for s in self.inputs}
        self._check_lengths(chunk)
        rows = self._rows_of(chunk)
        if rows == 0:
            raise ValueError("a chunk must have at least one row, and this one has none")
        if (state := self._state) is None:
            state = dict(self._first_state(rows or 1, sizes))
        else:
            self._check_state(state, rows, sizes)
        outputs = self._host.run({**chunk, **state}, stream, plan.states)
        following = {name: outputs[output] for name, output in plan.states.items()}
        for name, _, shape in plan.specs.values():
            if shape is not None and not fits(following[name].shape, shape):
                raise ValueError(
                    f"output {plan.states[name]!r} must be {shape_text(shape)} to be the next "
                    f"{name!r}, got {following[name].shape}"
                )
        if self._run_bare and all(type(array) is np.ndarray for array in inputs.values()):
            if len(self._accepted) >= _MOST_SIGNATURES:
                self._accepted.clear()
            self._accepted.add((*inputs, *map(kind_of, inputs.values())))
        self._state = following
        return {name: outputs[name] for name in self.output_names}

    def _check_names(self, inputs: object) -> None:
        names = list(self.input_names)
        if not isinstance(inputs, Mapping):
            raise TypeError(
                f"inputs must be a dict with the keys {names}, got {type(inputs).__name__}"
            )
        if set(inputs) != set(names):
            carried = [name for name in inputs if name in self._plan.states]
            note = f". The stream carries {carried}: assign `state` to set them." if carried else ""
            raise ValueError(f"the inputs must be {names}, got {list(inputs)}{note}")

    def _check_lengths(self, chunk: AnyArrays) -> None:
        plan = self._plan
        # In a file with no record, a further sequence may be a prompt, which can be empty.
        for name in chunk if plan.clues.record else [n for n in chunk if n in plan.time_axes][:1]:
            array = chunk[name]
            if name in plan.time_axes and not array.shape[plan.time_axes[name]]:
                raise ValueError(
                    f"a chunk must have at least one step, and input {name!r} is empty: "
                    f"{array.shape}"
                )
            if name in plan.multiples:
                multiple, length = plan.multiples[name], array.shape[plan.time_axes[name]]
                if length % multiple:
                    raise ValueError(
                        f"the length of a chunk of {name!r} must be a multiple of {multiple}, the "
                        f"model's stride, got {length}. Keep the rest for the next chunk."
                    )

    def _rows_of(self, arrays: AnyArrays) -> int | None:
        """Return the batch size of these arrays, or None if none has a batch."""
        axes = self._plan.batch_axes
        rows = [array.shape[axes[name]] for name, array in arrays.items() if name in axes]
        # An array of one row may serve all rows.
        return next((count for count in rows if count != 1), 1) if rows else None

    def _check_state(self, state: AnyArrays, rows: int | None, sizes: Mapping[str, int]) -> None:
        advice = "Call reset() to start a new stream."
        if rows is not None and (held := self._rows_of(state)) not in (None, rows):
            # A state whose axis has another name than the batch may hold several rows for each.
            shapes = ((self._plan.first_shape(n, rows, sizes), a.shape) for n, a in state.items())
            if any(first != shape for first, shape in shapes):
                raise ValueError(
                    f"the stream's state has a batch size of {held}, and this chunk has {rows}. "
                    f"{advice}"
                )
        for name, _, shape in self._plan.specs.values():
            for axis, size in zip(shape or (), state[name].shape, strict=False):
                if is_named(axis) and sizes.get(axis, size) != size:
                    raise ValueError(
                        f"the state {name!r} has {axis}={size}, and this chunk has "
                        f"{axis}={sizes[axis]}. {advice}"
                    )

    def _first_state(self, rows: int, sizes: Mapping[str, int]) -> Arrays:
        return {name: self._plan.first_state(name, rows, sizes) for name in self._plan.states}

    def _reset_rows(self, state: dict[str, AnyArray], rows: object) -> None:
        plan = self._plan
        axes = {name: plan.batch_axes[name] for name in state if name in plan.batch_axes}
        counts = {state[name].shape[axis] for name, axis in axes.items()}
        if len(counts) != 1:
            raise ValueError(
                "the file does not show which part of the state belongs to each row. Call reset() "
                "for all rows, or change the stream's `state`."
            )
        [count] = counts
        if not (chosen := chosen_rows(rows, count)):
            return
        if len(chosen) == count:
            shapes = {n: plan.first_shape(n, count, {}) or a.shape for n, a in state.items()}
            self._replace_state({name: plan.first_value(name, s) for name, s in shapes.items()})
            return
        if growing := [n for n in axes if 0 in (plan.first_shape(n, count, {}) or ())]:
            raise ValueError(f"the states {growing} grow for all rows at once. Call reset().")
        if shared := [name for name in state if name not in axes]:
            message = (
                f"the states {shared} have no batch axis, so reset(rows) leaves them as they are"
            )
            warnings.warn(message, stacklevel=3)
        first = {name: plan.first_value(name, state[name].shape) for name in axes}
        with self._host.copying() as stream:
            self._state = state | {
                name: with_rows_from(first[name], state[name], axis, chosen, stream)
                for name, axis in axes.items()
            }


def _own_copy(spec: TensorSpec, value: Any, sizes: dict[str, int]) -> NDArray[Any]:
    """Return a checked copy of one array of a saved state."""
    if isinstance(value, GpuArray) or hasattr(value, "__cuda_array_interface__"):
        raise TypeError(f"the state {spec.name!r} must be in host memory, got a GPU array")
    array = np.asarray(value).copy()
    if spec.dtype.kind == "V" and array.dtype == np.dtype(f"V{spec.dtype.itemsize}"):
        array = array.view(spec.dtype)  # A .npz file holds bfloat16 as raw bytes.
    return spec.check(array, sizes)
