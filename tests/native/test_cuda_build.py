"""Check what nvcc made of the kernels, using the reports that `make install` keeps."""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.native.machine_code import readable

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "native"
# The build generates one CUDA source for each header that declares kernels.
CELLS = sorted(
    header.stem
    for header in (ROOT / "plugins" / "cells").glob("*.h")
    if re.search(r"^struct \w+(Forward|Backward)Kernel ", header.read_text(), re.M)
)

pytestmark = pytest.mark.skipif(
    os.environ.get("TRTRNN_NO_CUDA", "0") not in ("", "0"), reason="built without CUDA"
)


class Usage(NamedTuple):
    kernel: str
    architecture: str
    stack_bytes: int  # Spilled registers and local arrays both count here.


def usages(report):
    text = (report / "resources.txt").read_text()
    found = re.findall(r"entry function '(\w+)' for '(\w+)'.*?(\d+) bytes stack frame", text, re.S)
    assert len(found) == text.count("entry function") > 0
    symbols, architectures, stacks = zip(*found, strict=True)
    return list(map(Usage, readable(symbols), architectures, map(int, stacks)))


def report_of(cell):
    report = BUILD / "CMakeFiles" / "trtrnn.dir" / "kernels" / f"{cell}.cu.o.report"
    assert report.is_dir(), f"{BUILD} has no report on {cell}.cu. Run: make install"
    return report


@pytest.fixture(scope="module")
def ptx():
    """Return each kernel's PTX by name, skipping that for 7.5, which lacks most tensor cores."""
    bodies = {}
    for cell in CELLS:
        texts = [file.read_text() for file in report_of(cell).glob("*.ptx")]
        assert texts, f"the report on {cell} has no PTX"
        if not (later := [text for text in texts if ".target sm_75" not in text]):
            pytest.skip("built for compute capability 7.5 alone: make test TRTRNN_CUDA_ARCH=all")
        _, *parts = re.split(r"\.entry (\w+)", later[0])
        bodies |= zip(readable(parts[::2]), parts[1::2], strict=True)
    return bodies


def kernels(ptx, pattern):
    found = {name: body for name, body in ptx.items() if re.match(pattern, name)}
    assert found, f"no kernel matches {pattern}"
    return found.items()


def access_bits(body, instruction):
    """Return the width in bits of each load or store that uses this instruction."""
    found = re.findall(rf"\b{instruction}(?:\.nc)?(?:\.v(\d))?\.[bfsu](\d+)\s", body)
    return [int(count or 1) * int(bits) for count, bits in found]


@pytest.mark.parametrize("cell", CELLS)
def test_no_kernel_spills_or_has_a_local_array(cell):
    assert [usage for usage in usages(report_of(cell)) if usage.stack_bytes] == []


def test_a_programs_kernels_do_not_spill():
    report = BUILD / "CMakeFiles" / "trtrnn.dir" / "cuda" / "program.cu.o.report"
    assert set(re.findall(r"(\d+) bytes spill", (report / "resources.txt").read_text())) == {"0"}
    # The library's sine and cosine keep a local array of this size for very large arguments.
    assert max(usage.stack_bytes for usage in usages(report)) <= 40


FAULTY = """
extern "C" __global__ void local_array(float* x, int i) {
    float values[64];
    for (int k = 0; k < i; ++k) values[k] = x[k];
    *x = values[int(*x)];
}
extern "C" __global__ void __launch_bounds__(1024, 1) spill(volatile float* x) {
    float values[100];
#pragma unroll
    for (int k = 0; k < 200; ++k) k < 100 ? void(values[k] = x[k]) : void(x[k] = values[199 - k]);
}
extern "C" __global__ void sound(float* x) { *x = 1; }
"""


def test_the_report_shows_a_spill_and_a_local_array(tmp_path):
    nvcc = re.search(r"^CMAKE_CUDA_COMPILER:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.M)
    (tmp_path / "faulty.cu").write_text(FAULTY)
    cmake = ROOT / "plugins" / "cmake"
    command = [nvcc[1], f"-I{cmake / 'glibc'}", "-arch=sm_80", "-cubin", "faulty.cu", "-o", "out"]
    subprocess.run(["sh", cmake / "keep_report.sh", *command], cwd=tmp_path, check=True)
    found = {usage.kernel: usage.stack_bytes > 0 for usage in usages(tmp_path / "out.report")}
    assert found == {"local_array": True, "spill": True, "sound": False}


@pytest.mark.parametrize(
    ("element", "instruction"),
    [
        ("float", "m16n8k8.row.col.f32.tf32.tf32"),
        ("Half", "m16n8k16.row.col.f32.f16.f16"),
        ("BFloat16", "m16n8k16.row.col.f32.bf16.bf16"),
    ],
)
def test_the_dense_schedules_use_tensor_cores(ptx, element, instruction):
    for name, body in kernels(ptx, rf"(polling|one_block|stepwise)<\w+<{element}\b"):
        assert f"mma.sync.aligned.{instruction}" in body, name
        assert 128 in access_bits(body, "ld.global"), f"the weights of {name}"


def test_exchanged_values_are_read_16_bytes_at_a_time(ptx):
    for name, body in kernels(ptx, "polling<"):
        assert set(access_bits(body, "ld.relaxed.gpu.global")) == {128}, name
    for name, body in kernels(ptx, "one_block<"):
        assert set(access_bits(body, "ld.shared")) == {128}, name


def test_the_pipelines_serial_warp_reads_a_step_in_one_instruction(ptx):
    steps_in_a_tile = 32
    for name, body in kernels(ptx, "pipeline<"):
        assert access_bits(body, "ld.shared").count(128) >= steps_in_a_tile, name


@pytest.mark.parametrize(
    ("pattern", "loads", "bits"),
    [
        # A thread loads four steps of at least two inputs.
        (r"scan<\w+<float>, unsigned int, 4,", 8, 128),
        (r"scan<\w+<(Half|BFloat16)>, unsigned int, 4,", 8, 64),
        (r"tile_copy<\w+, [248]>", 1, 128),
        (r"tile_sum<float, float, 4>", 4, 128),
        (r"tile_sum<(Half, Half|BFloat16, BFloat16), 4>", 4, 64),
    ],
)
def test_packs_are_loaded_and_stored_whole(ptx, pattern, loads, bits):
    for name, body in kernels(ptx, pattern):
        assert access_bits(body, "ld.global").count(bits) >= loads, name
        assert bits in access_bits(body, "st.global"), name


@pytest.mark.parametrize(
    ("setting", "gpus", "codes"),
    [
        ("all", "", ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "compute_80"]),
        ("native", "", ["sm_90", "compute_80"]),
        ("native", "NVIDIA-SMI has failed.", ["sm_90", "compute_80"]),
        ("native", "7.5", ["sm_75"]),
        ("native", "8.6\n12.0", ["sm_80", "sm_120", "compute_80"]),
        ("sm_89", "7.5", ["sm_89"]),
    ],
)
def test_a_build_compiles_for_the_gpus_that_it_is_asked_for(tmp_path, setting, gpus, codes):
    (smi := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{gpus}'\n")
    smi.chmod(0o755)
    script = ROOT / "plugins" / "cmake" / "cuda_architectures.cmake"
    (tmp_path / "show.cmake").write_text(
        f'cmake_minimum_required(VERSION 3.26)\ninclude("{script}")\n'
        'message(STATUS "${TRTRNN_CUDA_FLAGS};")'
    )
    settings = [f"-DTRTRNN_CUDA_ARCH={setting}", "-DCMAKE_CUDA_COMPILER_VERSION=13.0"]
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["cmake", *settings, "-P", tmp_path / "show.cmake"]
    flags = subprocess.check_output(command, env=environment, text=True)
    assert re.findall(r"=(\w+);", flags) == codes
