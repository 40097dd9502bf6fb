"""Importing TensorRT or TensorRT-RTX, checking that the GPU suits it, and collecting its errors."""

import ctypes
import functools
from typing import Any

from trtrnn.export.base.errors import NoGpuError
from trtrnn.export.runtime.gpu.cuda import compute_capability, find_gpu, require_driver_for
from trtrnn.export.runtime.gpu.driver import gpu_extra, tensorrt_part
from trtrnn.extras import install_command, is_installed, require
from trtrnn.native import library_path

# Each backend's module, in order of preference, with the extra that installs it.
BACKENDS = {"tensorrt": "tensorrt", "tensorrt_rtx": "tensorrt-rtx"}

_OLDEST_GPU = (7, 5)
_OLDEST_TENSORRT = (10, 8)

# TensorRT-RTX logs these errors on a machine with no driver or no GPU, but still builds.
_NO_GPU_NOISE = ("(cudaError 35:", "(cudaError 100:")


def tensorrt(backend: str | None = None) -> Any:
    """Import a backend: by default `tensorrt` if it is installed, or else `tensorrt_rtx`."""
    if backend is None:
        backend = next(filter(is_installed, BACKENDS), None)
    if backend is None:
        commands = (install_command(gpu_extra(extra)) for extra in BACKENDS.values())
        raise ModuleNotFoundError(
            "Engines need tensorrt or tensorrt-rtx, and neither is installed. In the trtrnn "
            f"checkout, run: {' or '.join(commands)}",
            name="tensorrt",
        )
    name = "tensorrt_rtx" if backend == "rtx" else backend
    if name not in BACKENDS:
        raise ValueError(f"backend must be 'tensorrt' or 'rtx', got {backend!r}")
    extra = gpu_extra(BACKENDS[name])
    module = require(name, extra=extra, purpose="This backend")
    if not is_rtx(module) and tuple(map(int, module.__version__.split(".")[:2])) < _OLDEST_TENSORRT:
        raise ImportError(
            f"trtrnn needs TensorRT 10.8 or later, got {module.__version__}. In the trtrnn "
            f"checkout, run: {install_command(extra)}",
            name=name,
        )
    if is_rtx(module) and module.__version__.startswith("1."):
        # Its ONNX parser opens a library by a name that the wheel lacks, and would abort the
        # process. plugins/tensorrt/rtx_alias.cpp supplies that name.
        ctypes.CDLL(str(library_path("trtrnn_rtx_alias")))
    return module


def is_rtx(trt: Any) -> bool:
    return bool(trt.__name__ == "tensorrt_rtx")


def rtx_capabilities(trt: Any) -> dict[str, Any]:
    """Return the GPUs that TensorRT-RTX builds for, as in {"8.9": ComputeCapability.SM89}."""
    members = trt.ComputeCapability.__members__.items()
    return {f"{name[2:-1]}.{name[-1]}": value for name, value in members if name.startswith("SM")}


def require_gpu(trt: Any, purpose: str, index: int | None = None) -> int:
    """Check that this backend can use the GPU, and return the GPU's index.

    Call this before creating a `Runtime`, which crashes the process if there is no driver.
    """
    require_driver_for(tensorrt_part(BACKENDS[trt.__name__]))
    device = find_gpu(purpose, index)
    major, minor = compute_capability(device)
    found = f"this one has compute capability {major}.{minor}"
    if (major, minor) < _OLDEST_GPU:
        raise NoGpuError(f"{purpose} needs a GPU of compute capability 7.5 or more, and {found}")
    if is_rtx(trt) and f"{major}.{minor}" not in rtx_capabilities(trt):
        raise NoGpuError(
            f"{purpose} needs a GPU that tensorrt-rtx supports, and {found}. "
            f"Install the {gpu_extra('tensorrt')} extra and build the engine again"
        )
    return device


class Errors:
    """Collects the errors that TensorRT logs, since a failed call only returns None or False."""

    def __init__(self, trt: Any) -> None:
        messages: list[str] = []

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
                    messages.append(message)

        self.messages, self.logger = messages, Logger()

    def take(self) -> str:
        """Return the errors logged since the last call as one line, and forget them."""
        relevant = [m for m in self.messages if not any(noise in m for noise in _NO_GPU_NOISE)]
        text = "; ".join(dict.fromkeys(relevant or self.messages)) or "TensorRT gave no reason"
        self.messages.clear()
        return text


@functools.cache
def errors(trt: Any) -> Errors:
    """Return the process's only collector, since TensorRT keeps the first logger it is given."""
    return Errors(trt)
