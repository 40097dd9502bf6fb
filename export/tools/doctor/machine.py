"""Describing this machine's installed packages, processor and GPUs."""

import ctypes
import importlib
import platform
from collections.abc import Iterator
from typing import Any

from trtrnn.export.runtime.gpu import driver
from trtrnn.export.runtime.tensorrt.backend import BACKENDS
from trtrnn.export.runtime.tensorrt.registry import cpp_library
from trtrnn.native import core

_PACKAGES = (
    "trtrnn",
    "numpy",
    "onnx",
    "torch",
    "onnxscript",
    "onnxruntime",
    "onnxruntime-gpu",
    "tensorrt",
    "tensorrt-rtx",
    "cuda-bindings",
)

# These are CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR in cuda.h.
_MAJOR, _MINOR = 75, 76


def _gpus() -> list[dict[str, Any]]:
    """Ask the driver itself for the GPUs, so that they are listed without cuda-bindings too."""
    cuda, count = driver.driver_library(), ctypes.c_int()
    if cuda is None or cuda.cuInit(0) != 0:
        return []
    cuda.cuDeviceGetCount(ctypes.byref(count))
    return [_gpu(cuda, index) for index in range(count.value)]


def _gpu(cuda: ctypes.CDLL, index: int) -> dict[str, Any]:
    device, major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name = ctypes.create_string_buffer(256)
    cuda.cuDeviceGet(ctypes.byref(device), index)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
    cuda.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    return {
        "name": name.value.decode(errors="replace"),
        "compute_capability": f"{major.value}.{minor.value}",
        "memory": memory.value,
    }


def describe_machine() -> dict[str, Any]:
    library, onnxruntime = cpp_library(), _imported("onnxruntime")
    return {
        "versions": {"python": platform.python_version()} | {p: _version(p) for p in _PACKAGES},
        "architecture": platform.machine(),
        "cpu_level": core().cpu_level(),
        "driver_cuda": driver.driver_cuda(),
        "parts": [
            {"name": part.name, "cuda": part.cuda, "obstacle": part.obstacle()}
            for part in _parts()
            if part.cuda
        ],
        "gpus": _gpus(),
        "providers": list(onnxruntime.get_available_providers()) if onnxruntime else [],
        "cpp_plugins_for": library[1] if library else None,
    }


def _version(package: str) -> str | None:
    """Return a package's version, which may be installed only under a name like tensorrt-cu12."""
    names = (package, f"{package}-cu12", f"{package}-cu13")
    return next(filter(None, map(driver.package_version, names)), None)


def _parts() -> Iterator[driver.Part]:
    yield driver.kernels_part()
    if torch := _imported("torch"):
        yield driver.torch_part(torch)
    if onnxruntime := _imported("onnxruntime"):
        yield driver.onnxruntime_part(onnxruntime)
    yield from map(driver.tensorrt_part, BACKENDS.values())
    yield driver.bindings_part()


def _imported(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError):  # The table of routes reports the reason.
        return None
