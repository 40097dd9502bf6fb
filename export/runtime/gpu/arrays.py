"""Arrays and streams of PyTorch, CuPy and PyCUDA, met through the CUDA array interface."""

import math
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# The interface forbids 0 for the default stream. This is CUDA's other handle for it.
DEFAULT_STREAM = 1


@dataclass(frozen=True, eq=False)
class GpuArray:
    """Dense, row-major device memory."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    stream: int | None
    """Where the work that writes it is queued. None if that is done, or unknown."""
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


def as_gpu_array(name: str, value: Any, expected: np.dtype[Any]) -> GpuArray | None:
    """A view of `value`, or None if that is not on a GPU."""
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(value, torch.Tensor)
    interface = getattr(value.detach() if is_tensor else value, "__cuda_array_interface__", None)
    if interface is None:
        return None
    # The interface calls bfloat16 two raw bytes, as NumPy does.
    dtype = expected if interface["typestr"] == expected.str else np.dtype(interface["typestr"])
    shape, strides = tuple(map(int, interface["shape"])), interface.get("strides")
    if strides is not None and not _is_dense(shape, strides, dtype.itemsize):
        raise ValueError(
            f"input {name!r} must be contiguous, got the strides {tuple(strides)} for the shape "
            f"{shape}. Make a contiguous copy."
        )
    stream = interface.get("stream")
    if torch is not None and is_tensor:  # whose interface names no stream
        stream = torch.cuda.current_stream(value.device)
    handle = None if stream is None else stream_handle(stream)
    return GpuArray(int(interface["data"][0] or 0), shape, dtype, handle, value)


def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    return 0 in shape or all(
        size == 1 or stride == itemsize * math.prod(shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
    )


def stream_handle(stream: Any) -> int:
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
