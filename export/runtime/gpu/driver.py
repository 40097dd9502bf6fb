"""Whether the NVIDIA driver runs each installed part, and what to install where it does not."""

import ctypes
import functools
import importlib.metadata
from typing import Any, NamedTuple

from trtrnn.extras import install_command
from trtrnn.native import core

# The first Linux driver for each major version of CUDA. It also runs the later minor versions.
_FIRST_DRIVERS = {12: 525, 13: 580}

# The oldest major version that has extras. Their names end in -cu12.
_OLDER = 12


def driver_library() -> ctypes.CDLL | None:
    """Return the driver's own library, which answers with no extra installed."""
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
    return f"{extra}-cu{_OLDER}" if driver and _major(driver) == _OLDER else extra


def package_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


class Part(NamedTuple):
    """Something installed that is built for one version of CUDA."""

    name: str
    cuda: str | None
    """That version. None if the part is missing, is for the CPU alone, or does not say."""
    way_out: str
    """How to get a build for CUDA 12, as the end of a sentence."""

    def obstacle(self) -> str | None:
        """Say why the driver is too old for this part, if it is."""
        driver = driver_cuda()
        if not self.cuda or not driver or _major(self.cuda) <= _major(driver):
            return None
        first = _FIRST_DRIVERS.get(_major(self.cuda))
        update = f"Update the driver to {first} or later" if first else "Update the driver"
        return (
            f"{self.name} is built for CUDA {self.cuda}, and the NVIDIA driver runs CUDA up to "
            f"{driver}. {update}{f', or {self.way_out}' if _major(driver) >= _OLDER else ''}"
        )


def _kernels_cuda_version() -> int:
    return core().cuda_version()


def kernels_part() -> Part:
    way_out = "reinstall trtrnn with CUDACXX naming a CUDA 12 nvcc"
    return Part("trtrnn", _version_text(_kernels_cuda_version()), way_out)


def torch_part(torch: Any) -> Part:
    return Part("torch", torch.version.cuda, "install a build of torch for CUDA 12")


def onnxruntime_part(onnxruntime: Any) -> Part:
    cuda = getattr(onnxruntime, "cuda_version", None)  # releases before 1.21 lack it
    return Part("onnxruntime-gpu", cuda or None, _run(install_command("onnxruntime-gpu-cu12")))


def tensorrt_part(package: str) -> Part:
    """`package` is "tensorrt" or "tensorrt-rtx". Only its distributions' names tell their CUDA."""
    majors = [major for major in _FIRST_DRIVERS if package_version(f"{package}-cu{major}")]
    # The variants write the same files, so one must go before the other comes.
    newer = " ".join(f"{package}-cu13{suffix}" for suffix in ("", "-bindings", "-libs"))
    way_out = _run(f"pip uninstall {package} {newer} && {install_command(f'{package}-cu12')}")
    return Part(package, str(min(majors)) if majors else None, way_out)


def bindings_part() -> Part:
    version = package_version("cuda-bindings")
    cuda = version and ".".join(version.split(".")[:2])
    return Part("cuda-bindings", cuda, "run: pip install 'cuda-bindings<13'")


def _run(command: str) -> str:
    return f"in the trtrnn checkout, run: {command}"


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _version_text(number: int) -> str | None:
    return f"{number // 1000}.{number % 1000 // 10}" if number else None
