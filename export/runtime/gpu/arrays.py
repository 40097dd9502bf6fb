"""Reading the GPU arrays and streams of PyTorch, CuPy and PyCUDA, without importing any of them."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

# This is cudaStreamLegacy. The CUDA array interface forbids 0, the default stream's usual handle.
DEFAULT_STREAM = 1


@dataclass(frozen=True, eq=False)
class GpuArray:
    """A contiguous, row-major array in device memory, which `owner` keeps alive."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    stream: int | None
    """The stream that writes the array, or None if the data is ready or the stream is unknown."""
    owner: object = field(repr=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.address if self.nbytes else 0, False),
            "strides": None,
            "stream": self.stream,
        }


AnyArray = NDArray[Any] | GpuArray
AnyArrays = Mapping[str, AnyArray]


def as_gpu_array(name: str, value: Any, expected: np.dtype[Any]) -> GpuArray | None:
    """Return a view of the input `name`, or None if `value` lacks the CUDA array interface."""
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(value, torch.Tensor)
    interface = getattr(value.detach() if is_tensor else value, "__cuda_array_interface__", None)
    if interface is None:
        return None
    # The interface describes bfloat16 only as two raw bytes, so the expected type decides.
    dtype = expected if interface["typestr"] == expected.str else np.dtype(interface["typestr"])
    shape, strides = tuple(map(int, interface["shape"])), interface.get("strides")
    if strides is not None and not _is_contiguous(shape, strides, dtype.itemsize):
        raise ValueError(
            f"input {name!r} must be contiguous, got the strides {tuple(strides)} for the shape "
            f"{shape}. Make a contiguous copy."
        )
    stream = interface.get("stream")
    # A torch tensor's interface does not name its stream.
    if torch is not None and is_tensor:
        stream = torch.cuda.current_stream(value.device)
    handle = None if stream is None else stream_handle(stream)
    return GpuArray(int(interface["data"][0] or 0), shape, dtype, handle, value)


def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    return 0 in shape or all(
        size == 1 or stride == itemsize * math.prod(shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
    )


def stream_handle(stream: Any) -> int:
    """Return the raw handle of a library's stream object, or of a stream given as an integer."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1]) or DEFAULT_STREAM
    for attribute in ("cuda_stream", "ptr", "handle"):  # PyTorch, CuPy, PyCUDA
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute)) or DEFAULT_STREAM
    if not isinstance(stream, int) or isinstance(stream, bool) or stream < 0:
        raise TypeError(
            f"stream must be a stream of PyTorch, CuPy or PyCUDA, or its handle, got {stream!r}"
        )
    return stream or DEFAULT_STREAM
