"""The interface that the ONNX Runtime and TensorRT runners share, and its checks of the inputs."""

import contextlib
import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtrnn.export.base.specs import Profile, TensorSpec
from trtrnn.export.graph.state_pairs import AmbiguousStates
from trtrnn.export.graph.stream_clues import StreamClues, guess_clues
from trtrnn.export.graph.stream_plan import StreamPlan
from trtrnn.export.graph.stream_record import StreamRecord
from trtrnn.export.runtime.gpu.arrays import AnyArrays, GpuArray, as_gpu_array, stream_handle
from trtrnn.export.runtime.stream import Host, Stream


class Runner(ABC):
    """A loaded model. Get one from `trtrnn.export.load`."""

    device = "cpu"
    """Where the model runs: "cpu", or a GPU such as "cuda:0"."""

    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        profiles: Sequence[Profile] = (),
    ) -> None:
        self.inputs, self.outputs, self.profiles = tuple(inputs), tuple(outputs), tuple(profiles)
        self._inputs = {spec.name: spec for spec in inputs}
        self._run_bare: Callable[[list[str], AnyArrays, None], list[Any]] | None = None
        self.input_names = tuple(self._inputs)
        self.output_names = tuple(spec.name for spec in outputs)

    def run(self, inputs: Mapping[str, Any], *, stream: Any = None) -> dict[str, Any]:
        """Run the model on arrays given by input name, and return arrays by output name.

        NumPy arrays give NumPy arrays. If any input is a GPU array, it is read in place, and the
        outputs are GPU arrays too: objects for `torch.from_dlpack` or `cupy.asarray`.

        Args:
            stream: the CUDA stream to run on. By default it is that of the first GPU input.
        """
        if not isinstance(inputs, Mapping):
            raise TypeError(
                f"inputs must be a dict with the keys {list(self._inputs)}, "
                f"got {type(inputs).__name__}"
            )
        if inputs.keys() != self._inputs.keys():
            raise ValueError(f"the inputs must be {list(self._inputs)}, got {list(inputs)}")
        sizes: dict[str, int] = {}
        arrays = {spec.name: self._accept(spec, inputs[spec.name], sizes) for spec in self.inputs}
        return self._run_on(arrays, stream, {})

    def stateful(self, states: Mapping[str, str] | None = None) -> Stream:
        """Return a new stream, which carries the model's state from one run to the next.

        Args:
            states: for each input that is a state, the output that is its next value. By default
                these are the pairs that the file records, or else those that its data flow and its
                names show. An input that looks like a state and is not paired gets a warning.
        """
        if states is not None and not (
            isinstance(states, Mapping)
            and all(isinstance(name, str) for pair in states.items() for name in pair)
        ):
            raise TypeError(f"states must be a dict from input to output names, got {states!r}")
        plan = plan_stream(self, states, "states={{{!r}: {!r}}}")
        return open_stream(self, plan)

    @functools.cached_property
    def _clues(self) -> StreamClues:
        record = self._read_stream_record()
        return StreamClues(record) if record else self._read_clues()

    def _read_stream_record(self) -> StreamRecord | None:
        return None

    def _read_clues(self) -> StreamClues:
        """Return what a model that has no record shows about streaming."""
        return guess_clues(self.inputs)

    def _copying(self) -> AbstractContextManager[int]:
        """Give a CUDA stream that follows all runs so far, and wait for it afterwards."""
        return contextlib.nullcontext(0)

    def _run_on(self, inputs: AnyArrays, stream: Any, carried: Mapping[str, str]) -> dict[str, Any]:
        if stream is not None and self.device == "cpu":
            raise ValueError("stream applies to a model on a GPU. Load it with device='cuda'.")
        return self._run(inputs, None if stream is None else stream_handle(stream), carried)

    def _accept(
        self, spec: TensorSpec, value: Any, sizes: dict[str, int]
    ) -> NDArray[Any] | GpuArray:
        on_gpu = None if type(value) is np.ndarray else as_gpu_array(spec.name, value, spec.dtype)
        if on_gpu is None:
            return spec.accept(value, sizes)
        if self.device == "cpu":
            raise TypeError(
                f"input {spec.name!r} must be in host memory, got a GPU array. "
                "Load the model with device='cuda'."
            )
        return spec.check(on_gpu, sizes)

    @abstractmethod
    def _run(
        self, inputs: AnyArrays, stream: int | None, carried: Mapping[str, str]
    ) -> dict[str, Any]:
        """Run the model on inputs that have been checked. `stream` is a raw CUDA handle.

        `carried` pairs a stream's states. Their outputs stay on the device, and their inputs, which
        come from the host or from this runner, have no say in where the other outputs go.
        """


def plan_stream(runner: Runner, states: Mapping[str, str] | None, option: str) -> StreamPlan:
    """Plan a stream, and warn of states that are left out. Refuse a model in which none is found.

    `option` is how the user names a pair, with a {} for the input and one for the output.
    """
    way_out = f"Give {option.format('INPUT', 'OUTPUT')}"
    try:
        plan = StreamPlan(runner.inputs, runner.outputs, runner._clues, states)
    except AmbiguousStates as error:
        raise ValueError(f"{error} {way_out}.") from None
    doubts = list(plan.warnings(option))
    if states is None and not plan.states and not plan.clues.record:
        advice = f"a model needs streaming=True at export. {way_out} if this one has a state."
        raise ValueError(f"no states are recorded or were found: {' '.join(doubts) or advice}")
    for doubt in doubts if states != {} else ():
        warnings.warn(doubt, stacklevel=3)
    return plan


def recorded_plan(runner: Runner) -> StreamPlan | None:
    """Return the plan that a streaming file records, or None if it has no usable record."""
    try:
        if record := runner._read_stream_record():
            return StreamPlan(runner.inputs, runner.outputs, StreamClues(record))
    except (ValueError, FileNotFoundError) as error:
        warnings.warn(str(error), stacklevel=2)
    return None


def open_stream(runner: Runner, plan: StreamPlan) -> Stream:
    return Stream(Host(runner._accept, runner._run_on, runner._run_bare, runner._copying), plan)
