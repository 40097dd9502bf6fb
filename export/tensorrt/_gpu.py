"""The CUDA runtime, through cuda-bindings: whether there is a GPU, its memory and a stream."""

import contextlib
from collections.abc import Iterator
from typing import Any

from trtrnn._extras import require
from trtrnn.export.tensorrt._backend import is_rtx

_RTX_CAPABILITIES = {(7, 5), (8, 0), (8, 6), (8, 9), (12, 0), (12, 1)}


class NoGpuError(RuntimeError):
    """There is no driver, no GPU, or none that the installed TensorRT supports."""


def runtime() -> Any:
    return require("cuda.bindings.runtime", extra="tensorrt", purpose="Using a GPU")


def call(function: str, *arguments: Any) -> Any:
    status, *results = getattr(runtime(), function)(*arguments)
    if status != 0:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results[0] if results else None


def require_gpu(trt: Any, purpose: str) -> None:
    """TensorRT crashes the process if there is no driver, so this comes first."""
    attributes = runtime().cudaDeviceAttr
    try:
        device = call("cudaGetDevice")
        major = call("cudaDeviceGetAttribute", attributes.cudaDevAttrComputeCapabilityMajor, device)
        minor = call("cudaDeviceGetAttribute", attributes.cudaDevAttrComputeCapabilityMinor, device)
    except RuntimeError as error:
        raise NoGpuError(f"{purpose} needs an NVIDIA GPU and driver, and none was found") from error
    if is_rtx(trt) and (major, minor) not in _RTX_CAPABILITIES:
        raise NoGpuError(
            f"{purpose} needs a GPU that tensorrt-rtx supports, and this one has compute "
            f"capability {major}.{minor}. Install the tensorrt extra and build the engine again."
        )


class Transfer:
    """Device memory and a stream for one run."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._cleanup = cleanup
        self.stream = call("cudaStreamCreate")
        cleanup.callback(call, "cudaStreamDestroy", self.stream)

    def allocate(self, size: int) -> int:
        # TensorRT refuses a null address even for an empty tensor.
        address = call("cudaMalloc", max(size, 1))
        self._cleanup.callback(call, "cudaFree", address)
        return int(address)

    def copy(self, target: int, source: int, size: int) -> None:
        kind = runtime().cudaMemcpyKind.cudaMemcpyDefault
        call("cudaMemcpyAsync", target, source, size, kind, self.stream)

    def wait(self) -> None:
        call("cudaStreamSynchronize", self.stream)


@contextlib.contextmanager
def transfer() -> Iterator[Transfer]:
    with contextlib.ExitStack() as cleanup:
        yield Transfer(cleanup)
