"""Thin wrappers over cuda-bindings for devices, contexts, copies, streams, events and graphs."""

import atexit
import functools
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trtrnn.export.base.errors import NoGpuError
from trtrnn.export.runtime.gpu.driver import Part, bindings_part, driver_cuda, gpu_extra
from trtrnn.extras import require


def runtime() -> Any:
    return require("cuda.bindings.runtime", extra=gpu_extra("tensorrt"), purpose="Using a GPU")


def _driver() -> Any:
    return require("cuda.bindings.driver", extra=gpu_extra("tensorrt"), purpose="Using a GPU")


def call(function: str, *arguments: Any) -> Any:
    """Call a function of CUDA's runtime or driver API by name, and return its result or raise."""
    module = runtime() if function.startswith("cuda") else _driver()
    status, *results = getattr(module, function)(*arguments)
    if status != 0:
        kind = MemoryError if status.name == "cudaErrorMemoryAllocation" else RuntimeError
        raise kind(f"{function} failed with {status.name}")
    return results[0] if results else None


def release_with(owner: object, function: str, handle: Any) -> None:
    """Call the named CUDA function on `handle` when `owner` is garbage collected.

    Nothing is released at exit, when CUDA may have shut down already.
    """
    _finalizer(owner, functools.partial(getattr(runtime(), function), handle)).atexit = False


def clear_in_context(owner: object) -> None:
    """Drop the attributes of `owner` in the current context, when it is collected or at exit.

    The objects of TensorRT and ONNX Runtime call CUDA as they are destroyed, so their context must
    still exist. PyCUDA destroys its context in an exit handler. Ours is registered later, and so
    runs earlier.
    """
    atexit.register(_finalizer(owner, vars(owner).clear))


def _finalizer(owner: object, release: Callable[[], object]) -> "weakref.finalize[[], object]":
    """Arrange to run `release` in the current context, whichever thread collects `owner`."""
    context, push, pop = (
        call("cuCtxGetCurrent"),
        _driver().cuCtxPushCurrent,
        _driver().cuCtxPopCurrent,
    )

    def run() -> None:
        # The push fails if the context was destroyed, which released all its resources anyway.
        if push(context)[0] == 0:
            release()
            pop()

    return weakref.finalize(owner, run)


def gpu_index(device: str) -> int | None:
    """Return 1 for "cuda:1", and None for "cuda"."""
    found = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device) if isinstance(device, str) else None
    if not found:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    return int(found[1]) if found[1] else None


def require_driver_for(part: Part) -> None:
    if obstacle := part.obstacle():
        raise NoGpuError(obstacle)


def find_gpu(purpose: str, index: int | None = None) -> int:
    """Check that a GPU exists, by default the current one, and return its index.

    `purpose` starts the error message, as in "Running an engine".
    """
    require_driver_for(bindings_part())
    try:
        count, current = call("cudaGetDeviceCount"), call("cudaGetDevice")
    except RuntimeError as error:
        if (driver := driver_cuda()) and "InsufficientDriver" in str(error):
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


@dataclass(frozen=True)
class Context:
    """A CUDA context. It is current inside `with`, and the caller's is current again afterwards."""

    handle: Any
    device: int

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self.handle)

    def __exit__(self, *error: object) -> None:
        call("cuCtxPopCurrent")

    def check_input(self, name: str, address: int) -> None:
        """Refuse memory of another device or context, since reading it would break this one."""
        found = call("cudaPointerGetAttributes", address)
        if found.type != runtime().cudaMemoryType.cudaMemoryTypeDevice:
            return
        if found.device != self.device:
            raise ValueError(
                f"input {name!r} must be on cuda:{self.device}, got cuda:{found.device}"
            )
        attribute = _driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
        status, owner = _driver().cuPointerGetAttribute(attribute, address)
        # Memory from a stream-ordered pool belongs to no context, and any context can read it.
        if status == 0 and int(owner) not in (0, int(self.handle)):
            raise ValueError(
                f"input {name!r} must be in the model's CUDA context, and is in another. "
                "With PyCUDA, import pycuda.autoprimaryctx in the place of pycuda.autoinit."
            )


def primary_context(device: int) -> Context:
    """Return the context that CUDA's runtime, and so most libraries, use. It is never released."""
    return Context(call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device)), device)


def on_device(device: int) -> Context:
    """Return the caller's context if it is on this device, and otherwise the primary one.

    `cudaSetDevice` would replace a context that the caller made, as `pycuda.autoinit` does.
    """
    current = call("cuCtxGetCurrent")
    if int(current) and call("cudaGetDevice") == device:
        return Context(current, device)
    return primary_context(device)


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Enqueue a copy of `size` bytes between any two addresses, on the host or on a device."""
    if size:
        kind = runtime().cudaMemcpyKind.cudaMemcpyDefault
        call("cudaMemcpyAsync", target, source, size, kind, stream)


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

    def wait(self, stream: int) -> None:
        """Make `stream` wait for the work that preceded the last `record`, if there was one."""
        call("cudaStreamWaitEvent", stream, self._handle, 0)


class Graph:
    """A CUDA graph, which replays captured work with a single launch."""

    def __init__(self, enqueue: Callable[[int], None], stream: int) -> None:
        """Capture the work that `enqueue` puts on `stream`, without running it.

        `stream` must not be the default stream, which CUDA cannot capture.
        """
        mode = runtime().cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        call("cudaStreamBeginCapture", stream, mode)
        try:
            enqueue(stream)
        finally:
            status, graph = runtime().cudaStreamEndCapture(stream)
            if status == 0:
                release_with(self, "cudaGraphDestroy", graph)
        if status != 0:
            raise RuntimeError(
                f"the engine cannot be captured as a CUDA graph ({status.name}). "
                "Load it without cuda_graph."
            )
        self._executable = call("cudaGraphInstantiate", graph, 0)
        release_with(self, "cudaGraphExecDestroy", self._executable)

    def launch(self, stream: int) -> None:
        call("cudaGraphLaunch", self._executable, stream)
