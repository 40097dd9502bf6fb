"""Checking that the NVIDIA driver is new enough for each installed package that uses CUDA."""

import ctypes
import functools
import importlib.metadata
from typing import Any, NamedTuple

from trtrnn.extras import install_command
from trtrnn.native import core

# The oldest Linux driver that runs each major version of CUDA, in all its minor versions.
_FIRST_DRIVERS = {12: 525, 13: 580}

# The oldest major version of CUDA that trtrnn has extras for. Their names end in -cu12.
_OLDEST_CUDA = 12


def driver_library() -> ctypes.CDLL | None:
    """Load the driver's own library, which needs no extra. Return None if there is no driver."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


@functools.cache
def driver_cuda() -> str | None:
    """Return the newest CUDA that the driver runs, as in "12.8", or None if there is no driver."""
    version = ctypes.c_int()
    if library := driver_library():
        library.cuDriverGetVersion(ctypes.byref(version))
    return _version_text(version.value)


def gpu_extra(extra: str) -> str:
    """Return the variant of a GPU extra that suits the driver."""
    driver = driver_cuda()
    return f"{extra}-cu{_OLDEST_CUDA}" if driver and _major(driver) == _OLDEST_CUDA else extra


def package_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


class Part(NamedTuple):
    """An installed package or library that was built for one version of CUDA."""

    name: str
    cuda: str | None
    """Its CUDA version, or None if it is missing, is built for the CPU only, or does not say."""
    remedy: str
    """How to get a build for CUDA 12, worded to follow "Update the driver, or"."""

    def obstacle(self) -> str | None:
        """Return a message if the driver is too old for this part, and otherwise None."""
        driver = driver_cuda()
        if not self.cuda or not driver or _major(self.cuda) <= _major(driver):
            return None
        first = _FIRST_DRIVERS.get(_major(self.cuda))
        update = f"Update the driver to {first} or later" if first else "Update the driver"
        return (
            f"{self.name} is built for CUDA {self.cuda}, and the NVIDIA driver runs CUDA up to "
            f"{driver}. {update}{f', or {self.remedy}' if _major(driver) >= _OLDEST_CUDA else ''}"
        )


def _kernels_cuda_version() -> int:
    return core().cuda_version()


def kernels_part() -> Part:
    remedy = "reinstall trtrnn with CUDACXX naming a CUDA 12 nvcc"
    return Part("trtrnn", _version_text(_kernels_cuda_version()), remedy)


def torch_part(torch: Any) -> Part:
    return Part("torch", torch.version.cuda, "install a build of torch for CUDA 12")


def onnxruntime_part(onnxruntime: Any) -> Part:
    # Releases before 1.21 lack this attribute.
    cuda = getattr(onnxruntime, "cuda_version", None)
    return Part(
        "onnxruntime-gpu", cuda or None, _in_checkout(install_command("onnxruntime-gpu-cu12"))
    )


def tensorrt_part(package: str) -> Part:
    """Describe "tensorrt" or "tensorrt-rtx", whose CUDA shows only in a name like tensorrt-cu12."""
    majors = [major for major in _FIRST_DRIVERS if package_version(f"{package}-cu{major}")]
    # The CUDA 12 and 13 variants install the same files, so one must be removed first.
    newer = " ".join(f"{package}-cu13{suffix}" for suffix in ("", "-bindings", "-libs"))
    remedy = _in_checkout(
        f"pip uninstall {package} {newer} && {install_command(f'{package}-cu12')}"
    )
    return Part(package, str(min(majors)) if majors else None, remedy)


def bindings_part() -> Part:
    version = package_version("cuda-bindings")
    cuda = version and ".".join(version.split(".")[:2])
    return Part("cuda-bindings", cuda, "run: pip install 'cuda-bindings<13'")


def _in_checkout(command: str) -> str:
    return f"in the trtrnn checkout, run: {command}"


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _version_text(number: int) -> str | None:
    """Return "12.8" for CUDA's version number 12080, and None for 0."""
    return f"{number // 1000}.{number % 1000 // 10}" if number else None
