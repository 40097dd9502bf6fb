"""Running an engine on NumPy arrays or on GPU arrays."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtrnn.export.base.files import PathLike
from trtrnn.export.base.specs import Profile
from trtrnn.export.graph.stream_clues import StreamClues
from trtrnn.export.graph.stream_record import StreamRecord
from trtrnn.export.runtime.gpu.arrays import DEFAULT_STREAM, AnyArrays, GpuArray
from trtrnn.export.runtime.gpu.cuda import (
    Event,
    Graph,
    Stream,
    call,
    clear_in_context,
    copy,
    on_device,
)
from trtrnn.export.runtime.runner import Runner
from trtrnn.export.runtime.tensorrt.backend import errors, is_rtx
from trtrnn.export.runtime.tensorrt.engine import Engine
from trtrnn.export.runtime.tensorrt.memory import OutputAllocator, Pool, make_allocator
from trtrnn.export.runtime.tensorrt.stream_file import engine_clues, stream_record_of

_Shapes = Mapping[str, tuple[int, ...]]

# TensorRT requires a tensor's address to be a multiple of this many bytes.
_ALIGNMENT = 256


def choose_profile(profiles: Sequence[Profile], shapes: _Shapes) -> int:
    """Return the index of the profile that allows these shapes and has the nearest opt shapes."""
    distances, misses = {}, []
    for index, profile in enumerate(profiles):
        distance = 0
        for name, (low, opt, high) in profile.items():
            shape = shapes[name]
            if not all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True)):
                misses.append(f"input {name!r} must be from {low} to {high}, got {shape}")
                break
            distance += sum(abs(size - tuned) for size, tuned in zip(shape, opt, strict=True))
        else:
            distances[index] = distance
    if not distances:
        if len(misses) > 1:
            misses = [f"in profile {index}, {miss}" for index, miss in enumerate(misses)]
        raise ValueError(f"{'; '.join(misses)}. Build the engine with a range that holds it.")
    return min(distances, key=distances.__getitem__)


class EngineRunner(Runner):
    """Runs an engine. Threads may share one, and their runs are then executed in order."""

    def __init__(
        self, path: Path, *, device: int | None, plugins: Sequence[PathLike], cuda_graph: bool
    ) -> None:
        self._engine = engine = Engine(path, plugins, device, purpose="Running an engine")
        super().__init__(engine.inputs, engine.outputs, engine.profiles)
        self._path = path.absolute()
        self.device, self._log = f"cuda:{engine.device}", errors(engine.trt)
        # TensorRT-RTX keeps compiling kernels after the first run, so it must capture its own
        # graphs.
        self._cuda_graph, self._captures_graph = cuda_graph, cuda_graph and not is_rtx(engine.trt)
        # The engine was loaded in this CUDA context, so every run must use it, on any thread.
        self._cuda = on_device(engine.device)
        with self._cuda:
            clear_in_context(self)
            self._context = engine.create_context(
                cuda_graph=cuda_graph and not self._captures_graph
            )
            self._stream, self._finished, self._ordering_event = Stream(), Event(), Event()
        # An execution context can serve only one call at a time.
        self._lock = threading.Lock()
        self._pools = {spec.name: Pool(self._cuda) for spec in (*self.inputs, *self.outputs)}
        # Only an output whose shape depends on data has an allocator.
        self._allocators: dict[str, OutputAllocator] = {}
        self._profile = 0

        # The fields below are reset whenever the inputs' shapes change.
        self._shapes: _Shapes | None = None
        self._output_shapes: _Shapes = {}
        self._graph_arrays: dict[str, GpuArray] = {}
        self._graph: Graph | None = None
        self._has_run = False

    def _read_stream_record(self) -> StreamRecord | None:
        return stream_record_of(self._path, self._engine.record)

    def _read_clues(self) -> StreamClues:
        return engine_clues(self._engine.record, self.inputs)

    @contextlib.contextmanager
    def _copying(self) -> Iterator[int]:
        with self._lock, self._cuda:
            self._finished.wait(stream := self._stream.handle)
            try:
                yield stream
            finally:
                call("cudaStreamSynchronize", stream)

    def _run(
        self, inputs: AnyArrays, stream: int | None, carried: Mapping[str, str]
    ) -> dict[str, Any]:
        # A state comes from an earlier run, for which every run waits anyway.
        on_gpu = {n: a for n, a in inputs.items() if isinstance(a, GpuArray) and n not in carried}
        producers = list(dict.fromkeys(a.stream for a in on_gpu.values() if a.stream))
        if stream is None:
            stream = next(iter(producers), DEFAULT_STREAM) if on_gpu else self._stream.handle
        with self._lock, self._cuda:
            for name, array in on_gpu.items():
                if array.nbytes:
                    self._cuda.check_input(name, array.address)
            for producer in producers:
                self._order(producer, stream)
            # All runs share the execution context's scratch memory, even those on different
            # streams.
            self._finished.wait(stream)
            try:
                outputs = self._enqueue(inputs, stream)
                kept = outputs if on_gpu else {name: outputs[name] for name in carried.values()}
                if self._cuda_graph:
                    kept = {name: self._copied(name, a, stream) for name, a in kept.items()}
                if on_gpu:
                    return kept
                results = {name: array for name, array in outputs.items() if name not in kept}
                return {**self._to_host(results, stream), **kept}
            finally:
                self._finished.record(stream)

    def _enqueue(self, inputs: AnyArrays, stream: int) -> dict[str, GpuArray]:
        self._set_shapes({name: array.shape for name, array in inputs.items()}, stream)
        arrays = {name: self._on_device(name, array, stream) for name, array in inputs.items()}
        for name, dtype, _ in self.outputs:
            if name in self._allocators:
                self._allocators[name].begin(stream)
            else:
                arrays[name] = self._array(name, self._output_shapes[name], dtype, stream)

        # The first run at new shapes updates TensorRT's state, and so cannot be captured.
        if self._captures_graph and self._has_run:
            self._graph = self._graph or Graph(self._execute, self._stream.handle)
            self._graph.launch(stream)
        else:
            addresses = dict.fromkeys(self._allocators, 0) | {
                n: a.address for n, a in arrays.items()
            }
            for name, address in addresses.items():
                if not self._context.set_tensor_address(name, address):
                    raise RuntimeError(
                        f"TensorRT refuses the address of {name!r}: {self._failure_reason()}"
                    )
            self._execute(stream)
            self._has_run = True
        arrays |= {name: allocator.take(name) for name, allocator in self._allocators.items()}
        return {name: arrays[name] for name in self.output_names}

    def _execute(self, stream: int) -> None:
        # On the default stream, TensorRT would wait for the whole device and capture no graph.
        used = self._stream.handle if stream == DEFAULT_STREAM else stream
        self._order(stream, used)
        enqueued = self._context.execute_async_v3(used)
        self._order(used, stream)
        if not enqueued:
            raise RuntimeError(f"the engine failed: {self._failure_reason()}")

    def _order(self, first: int, second: int) -> None:
        """Make the stream `second` wait for all that has been enqueued on `first` so far."""
        if first != second:
            self._ordering_event.record(first)
            self._ordering_event.wait(second)

    def _failure_reason(self) -> str:
        failures = [
            str(allocator.failure) for allocator in self._allocators.values() if allocator.failure
        ]
        return "; ".join([*failures, self._log.take()])

    def _set_shapes(self, shapes: _Shapes, stream: int) -> None:
        if shapes == self._shapes:
            return
        profile = choose_profile(self.profiles, shapes) if self.profiles else 0
        self._shapes, self._graph, self._has_run, self._graph_arrays = None, None, False, {}
        if profile != self._profile:
            if not self._context.set_optimization_profile_async(profile, stream):
                raise RuntimeError(
                    f"TensorRT cannot change to profile {profile}: {self._failure_reason()}"
                )
            self._profile = profile
        for name in self.profiles[profile] if self.profiles else ():
            if not self._context.set_input_shape(name, shapes[name]):
                raise ValueError(
                    f"input {name!r} cannot be {shapes[name]}: {self._failure_reason()}"
                )
        self._output_shapes = {s.name: self._output_shape(s.name, s.dtype) for s in self.outputs}
        self._shapes = shapes

    def _output_shape(self, name: str, dtype: np.dtype[Any]) -> tuple[int, ...]:
        dims = self._context.get_tensor_shape(name)
        # The bindings mark an unknown rank with a negative length, which len() refuses.
        if dims.__len__() < 0:
            raise ValueError(f"the inputs' shapes do not fit together: {self._failure_reason()}")
        shape = tuple(dims)
        if -1 in shape and name not in self._allocators:
            if self._cuda_graph:
                raise ValueError(
                    f"the shape of output {name!r} depends on data, which a CUDA graph cannot "
                    "hold. Load the engine without cuda_graph."
                )
            allocator = make_allocator(self._engine.trt, self._pools[name], dtype)
            if not self._context.set_output_allocator(name, allocator):
                raise RuntimeError(
                    f"TensorRT refuses an allocator for {name!r}: {self._failure_reason()}"
                )
            self._allocators[name] = allocator
        return shape

    def _array(
        self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], stream: int
    ) -> GpuArray:
        """Return device memory for a tensor: the same for each run if a CUDA graph refers to it."""
        if not self._cuda_graph:
            return self._pools[name].array(shape, dtype, stream)
        if name not in self._graph_arrays:
            self._graph_arrays[name] = self._pools[name].array(shape, dtype, stream)
        return self._graph_arrays[name]

    def _on_device(self, name: str, array: NDArray[Any] | GpuArray, stream: int) -> GpuArray:
        """Return the input itself if TensorRT can read it in place, and otherwise a copy."""
        if isinstance(array, GpuArray):
            if array.nbytes and array.address % _ALIGNMENT == 0 and not self._cuda_graph:
                return array
            source = array.address
        else:
            source = array.ctypes.data
        staged = self._array(name, array.shape, array.dtype, stream)
        copy(staged.address, source, array.nbytes, stream)
        return staged

    def _copied(self, name: str, array: GpuArray, stream: int) -> GpuArray:
        """Copy an output out of the CUDA graph's memory, which the next run will overwrite."""
        fresh = self._pools[name].array(array.shape, array.dtype, stream)
        copy(fresh.address, array.address, array.nbytes, stream)
        return fresh

    @staticmethod
    def _to_host(arrays: Mapping[str, GpuArray], stream: int) -> dict[str, NDArray[Any]]:
        outputs = {name: np.empty(array.shape, array.dtype) for name, array in arrays.items()}
        for name, output in outputs.items():
            copy(output.ctypes.data, arrays[name].address, output.nbytes, stream)
        call("cudaStreamSynchronize", stream)
        return outputs
