"""The interface that the ONNX Runtime and TensorRT runners share, and its checks of the inputs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtrnn.export.base.specs import Profile, TensorSpec
from trtrnn.export.graph.stream_record import read_stream_record
from trtrnn.export.runtime.gpu.arrays import GpuArray, as_gpu_array, stream_handle
from trtrnn.export.runtime.stream import Stream

AnyArrays = Mapping[str, NDArray[Any] | GpuArray]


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
        self._metadata: dict[str, str] = {}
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
        if stream is not None and self.device == "cpu":
            raise ValueError("stream applies to a model on a GPU. Load it with device='cuda'.")
        sizes: dict[str, int] = {}
        arrays = {spec.name: self._accept(spec, inputs[spec.name], sizes) for spec in self.inputs}
        return self._run(arrays, None if stream is None else stream_handle(stream))

    def stateful(self) -> Stream:
        """Return a stream, which carries the model's state from one run to the next."""
        if (record := read_stream_record(self._metadata)) is None:
            raise ValueError("the file records no states")
        return Stream(self, record)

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
    def _run(self, inputs: AnyArrays, stream: int | None) -> dict[str, Any]:
        """Run the model on inputs that have been checked. `stream` is a raw CUDA handle."""
