"""The packages, the processor and the GPUs."""

import ctypes
import importlib.metadata
import platform
from typing import Any, NamedTuple

from trtrnn._extras import is_installed, require
from trtrnn.export.tensorrt._registry import cpp_library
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

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


class Driver(NamedTuple):
    cuda: str | None
    """The newest that it runs. None if there is no driver."""
    gpus: list[dict[str, Any]]


def find_driver() -> Driver:
    """Through the driver's own library, so that it answers with no extra installed."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Driver(None, [])
    version, count = ctypes.c_int(), ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    if cuda.cuInit(0) == 0:
        cuda.cuDeviceGetCount(ctypes.byref(count))
    gpus = [_gpu(cuda, index) for index in range(count.value)]
    return Driver(f"{version.value // 1000}.{version.value % 1000 // 10}", gpus)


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
    driver, library = find_driver(), cpp_library()
    return {
        "versions": {"python": platform.python_version()} | {p: _version(p) for p in _PACKAGES},
        "cpu_level": core().cpu_level(),
        "driver_cuda": driver.cuda,
        "gpus": driver.gpus,
        "providers": _providers(),
        "cpp_plugins_for": library[1] if library else None,
    }


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _providers() -> list[str]:
    if not is_installed("onnxruntime"):
        return []
    try:
        onnxruntime = require("onnxruntime", extra="onnxruntime", purpose="Listing providers")
    except (ImportError, OSError):  # its routes say why
        return []
    return list(onnxruntime.get_available_providers())
