"""The CUDA runtime, through cuda-bindings: devices, streams and copies."""

import contextlib
import re
import weakref
from collections.abc import Iterator
from typing import Any

from trtrnn._extras import require


class NoGpuError(RuntimeError):
    """There is no driver, no GPU, or none that the installed runtime can use."""


def runtime() -> Any:
    return require("cuda.bindings.runtime", extra="tensorrt", purpose="Using a GPU")


def call(function: str, *arguments: Any) -> Any:
    status, *results = getattr(runtime(), function)(*arguments)
    if status != 0:
        kind = MemoryError if status.name == "cudaErrorMemoryAllocation" else RuntimeError
        raise kind(f"{function} failed with {status.name}")
    return results[0] if results else None


def release_with(owner: object, function: str, handle: Any) -> None:
    """Unchecked, since nobody is there to hear of a failure, and not at exit, when CUDA is gone."""
    weakref.finalize(owner, getattr(runtime(), function), handle).atexit = False


def gpu_index(device: str) -> int | None:
    """Of "cuda:1". None for plain "cuda"."""
    found = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device) if isinstance(device, str) else None
    if not found:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    return int(found[1]) if found[1] else None


def driver_version() -> str | None:
    """The newest CUDA that the driver runs, or None if there is no driver."""
    number = call("cudaDriverGetVersion")
    return f"{number // 1000}.{number % 1000 // 10}" if number else None


def find_gpu(purpose: str, index: int | None = None) -> int:
    """Check that a device exists, and return its index. By default it is the current one."""
    try:
        count, current = call("cudaGetDeviceCount"), call("cudaGetDevice")
    except RuntimeError as error:
        if (driver := driver_version()) and "InsufficientDriver" in str(error):
            raise NoGpuError(
                f"{purpose} needs a newer NVIDIA driver than this one, which runs CUDA {driver}"
            ) from error
        raise NoGpuError(f"{purpose} needs an NVIDIA GPU and driver, and none was found") from error
    if index is not None and index >= count:
        raise NoGpuError(f"{purpose} on cuda:{index} needs that GPU, and there are only {count}")
    return int(current if index is None else index)


def compute_capability(device: int) -> tuple[int, int]:
    attributes = runtime().cudaDeviceAttr
    return (
        call("cudaDeviceGetAttribute", attributes.cudaDevAttrComputeCapabilityMajor, device),
        call("cudaDeviceGetAttribute", attributes.cudaDevAttrComputeCapabilityMinor, device),
    )


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    previous = call("cudaGetDevice")
    call("cudaSetDevice", device)
    try:
        yield
    finally:
        if previous != device:
            call("cudaSetDevice", previous)


def copy(target: int, source: int, size: int, stream: int) -> None:
    if size:
        kind = runtime().cudaMemcpyKind.cudaMemcpyDefault
        call("cudaMemcpyAsync", target, source, size, kind, stream)


def check_device(name: str, address: int, device: int) -> None:
    """A kernel that read another GPU's memory would spoil the whole process's CUDA context."""
    found = call("cudaPointerGetAttributes", address)
    if found.type == runtime().cudaMemoryType.cudaMemoryTypeDevice and found.device != device:
        raise ValueError(f"input {name!r} must be on cuda:{device}, got cuda:{found.device}")


class Stream:
    def __init__(self) -> None:
        self.handle = int(call("cudaStreamCreateWithFlags", runtime().cudaStreamNonBlocking))
        release_with(self, "cudaStreamDestroy", self.handle)


class Event:
    def __init__(self) -> None:
        self._handle = call("cudaEventCreateWithFlags", runtime().cudaEventDisableTiming)
        release_with(self, "cudaEventDestroy", self._handle)

    def record(self, stream: int) -> None:
        call("cudaEventRecord", self._handle, stream)

    def hold(self, stream: int) -> None:
        """Make `stream` wait for the work before the last `record`, if there was one."""
        call("cudaStreamWaitEvent", stream, self._handle, 0)
