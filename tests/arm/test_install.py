"""On Arm, `pip install` uses CUDA only if the machine has a toolkit or the user asks for one."""

import platform
import subprocess
from pathlib import Path

import pytest
from scikit_build_core.build import get_requires_for_build_wheel

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.arm


@pytest.mark.parametrize(
    ("machine", "no_cuda", "fetches"),
    [
        ("aarch64", None, False),
        ("aarch64", "0", True),
        ("aarch64", "1", False),
        ("x86_64", None, True),
        ("x86_64", "0", True),
        ("x86_64", "1", False),
    ],
)
def test_pip_fetches_nvcc_on_arm_only_on_request(monkeypatch, machine, no_cuda, fetches):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.delenv("TRTRNN_NO_CUDA", raising=False)
    if no_cuda:
        monkeypatch.setenv("TRTRNN_NO_CUDA", no_cuda)
    assert any("nvcc" in each for each in get_requires_for_build_wheel()) == fetches


@pytest.mark.parametrize(("release", "is_used"), [(None, False), ("11.4", False), ("12.6", True)])
def test_the_systems_nvcc_is_used_if_it_is_new_enough(tmp_path, monkeypatch, release, is_used):
    for variable in ("TRTRNN_NO_CUDA", "CUDACXX"):
        monkeypatch.delenv(variable, raising=False)
    nvcc = tmp_path / "usr/local/cuda/bin/nvcc"
    if release:
        nvcc.parent.mkdir(parents=True)
        nvcc.write_text(f"#!/bin/sh\necho Cuda compilation tools, release {release}, V{release}.1")
        nvcc.chmod(0o755)
    (script := tmp_path / "script.cmake").write_text(f"""
        cmake_minimum_required(VERSION 3.26)
        set(CMAKE_SYSTEM_PROCESSOR aarch64)
        set(CMAKE_FIND_ROOT_PATH "{tmp_path}")
        set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM ONLY)
        include("{ROOT}/plugins/cmake/nvcc.cmake")
        message(STATUS "${{TRTRNN_WITH_CUDA}}:${{CMAKE_CUDA_COMPILER}}")
    """)
    lines = subprocess.check_output(["cmake", "-P", script], text=True).splitlines()
    assert lines[-1] == (f"-- ON:{nvcc}" if is_used else "-- OFF:")
    assert ("for the CPU alone" in lines[0]) != is_used
