"""The installed libraries export and depend on only what they should, and are small enough."""

import ctypes
import re
import subprocess

import numpy as np
import pytest

from trtrnn.native import Device, DType, Executor, Plan, TensorType, core, library_path

FOLDER = library_path("trtrnn").parent
HEADER = (FOLDER / "trtrnn.h").read_text()
PUBLIC = {
    "libtrtrnn.so": set(re.findall(r"^TRTRNN_API .*?(\w+)\(", HEADER, re.MULTILINE)),
    "libtrtrnn_onnxruntime.so": {"RegisterCustomOps"},
    "libtrtrnn_openmp.so": {"trtrnn_openmp_for"},
    "libtrtrnn_rtx_alias.so": set(),
    "libtrtrnn_tensorrt.so": {"getCreators", "setLoggerFinder", "trtrnn_tensorrt_headers"},
    "libtrtrnn_tensorrt_register.so": set(),
}
# These are glibc and the unwinder, which plugins/cmake/linking.cmake leaves shared.
SYSTEM = {"libc.so", "libm.so", "libdl.so", "librt.so", "libpthread.so", "libgcc_s.so"}

each_library = pytest.mark.parametrize("library", sorted(FOLDER.glob("*.so")), ids=lambda p: p.name)


def exported_by(library):
    table = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True)
    return {line.split()[-1] for line in table.splitlines()}


def needed_by(library):
    section = subprocess.check_output(["readelf", "--dynamic", library], text=True)
    return set(re.findall(r"\(NEEDED\).*\[(lib.*?\.so)", section))


@each_library
def test_a_library_exports_only_its_public_symbols(library):
    assert exported_by(library) == PUBLIC[library.name]


@each_library
def test_a_library_needs_no_cpp_or_openmp_runtime(library):
    assert "libc.so" in needed_by(library) or library.name == "libtrtrnn_rtx_alias.so"
    assert needed_by(library) <= SYSTEM | PUBLIC.keys()


def test_an_exception_from_the_hosts_cpp_runtime_becomes_a_status(tmp_path):
    source = """#include <stdexcept>
        extern "C" int pool() { throw std::runtime_error("no threads are left"); }"""
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", host := tmp_path / "host.so"]
    subprocess.run(command, input=source, text=True, check=True)
    pool = ctypes.cast(ctypes.CDLL(host).pool, ctypes.c_void_p)
    x = np.zeros((64, 64, 256), np.float32)
    plan = Plan(
        core().ops["TileCopies"], ((2, 1, 1),), [TensorType(DType.FLOAT32, x.shape)], Device.CPU
    )
    y = np.empty(plan.outputs[0].shape, np.float32)
    with pytest.raises(RuntimeError, match="TileCopies: no threads are left"):
        plan.run([x.ctypes.data, y.ctypes.data], 0, Executor(parallel_for=pool, threads=2))


def test_the_libraries_would_fit_a_wheel_of_30_mb_uncompressed():
    assert sum(library.stat().st_size for library in FOLDER.glob("*.so")) < 29e6
