"""The installed libraries export and depend on only what they should, and are small enough."""

import re
import subprocess

import pytest

from trtrnn.native import library_path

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


@pytest.mark.parametrize("library", sorted(FOLDER.glob("*.so")), ids=lambda path: path.name)
def test_a_library_exports_only_its_public_symbols(library):
    table = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True)
    assert {line.split()[-1] for line in table.splitlines()} == PUBLIC[library.name]


def test_the_core_needs_only_the_c_and_cpp_runtimes():
    section = subprocess.check_output(["readelf", "--dynamic", library_path("trtrnn")], text=True)
    needed = set(re.findall(r"\(NEEDED\).*\[lib(.*?)\.so", section))
    assert "c" in needed
    assert needed <= {"c", "m", "dl", "rt", "pthread", "stdc++", "gcc_s"}


def test_the_libraries_would_fit_a_wheel_of_30_mb_uncompressed():
    assert sum(library.stat().st_size for library in FOLDER.glob("*.so")) < 29e6
