"""The interface that all runtimes share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trtrnn.export._gpu_array import GpuArray, as_gpu_array, stream_handle

Arrays = dict[str, NDArray[Any]]
AnyArrays = Mapping[str, NDArray[Any] | GpuArray]
_Array = TypeVar("_Array", NDArray[Any], GpuArray)

Shape = Sequence[int | str]  # a string names a dynamic axis
UNNAMED = "?"

Bounds = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]  # min, opt and max shapes
Profile = Mapping[str, Bounds]  # of each input that has a dynamic axis


class InputSpec(NamedTuple):
    """An input or an output. The shape is None if even the rank is unknown."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape | None

    def accept(self, value: ArrayLike, sizes: dict[str, int]) -> NDArray[Any]:
        """`sizes` collects the named axes, on which the inputs must agree."""
        return self.check(np.asarray(value, order="C"), sizes)

    def check(self, array: _Array, sizes: dict[str, int]) -> _Array:
        if array.dtype != self.dtype:
            raise TypeError(f"input {self.name!r} must be {self.dtype}, got {array.dtype}")
        if self.shape is None:
            return array
        if not fits(array.shape, self.shape):
            raise ValueError(
                f"input {self.name!r} must be {shape_text(self.shape)}, got {array.shape}"
            )
        expected = tuple(
            sizes.setdefault(axis, size) if is_named(axis) else size
            for axis, size in zip(self.shape, array.shape, strict=True)
        )
        if array.shape != expected:
            raise ValueError(
                f"input {self.name!r} must be {shape_text(self.shape)} = {expected}, "
                f"got {array.shape}"
            )
        return array


def is_named(axis: int | str) -> TypeGuard[str]:
    return isinstance(axis, str) and axis != UNNAMED


def fits(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(
        isinstance(a, str) or isinstance(b, str) or a == b
        for a, b in zip(first, second, strict=True)
    )


def shape_text(shape: Shape) -> str:
    return f"({', '.join(map(str, shape))})"


class Runner(ABC):
    """A loaded model. Get one from `trtrnn.export.load`."""

    device = "cpu"
    """Where the model runs: "cpu", or a GPU such as "cuda:0"."""

    def __init__(
        self,
        inputs: Sequence[InputSpec],
        outputs: Sequence[InputSpec],
        profiles: Sequence[Profile] = (),
    ) -> None:
        self.inputs, self.outputs, self.profiles = tuple(inputs), tuple(outputs), tuple(profiles)
        self._inputs = {spec.name: spec for spec in inputs}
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

    def _accept(
        self, spec: InputSpec, value: Any, sizes: dict[str, int]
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
    def _run(self, inputs: AnyArrays, stream: int | None) -> dict[str, Any]: ...
