"""The options, skips and fixtures that all tests share."""

import contextlib
import copy
import functools
import gc
import importlib
import os
import zlib

import pytest
import torch

from tests.simt.emulator import Emulator
from tests.support.backends import (
    KERNEL_BUILDS,
    poison_memory,
    pretending_a_gpu,
    running_on,
    runs_here,
)
from trtrnn.nn import dense_forward

# ONNX Runtime queues a telemetry report for each session, which the tests would see as a leak.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Tracing makes many small objects, and by default spends a tenth of its time collecting them.
gc.set_threshold(50_000)

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption("--emulate-gpu", action="store_true", help="run the gpu tests on the emulator")


def pytest_runtest_setup(item):
    has_gpu = torch.cuda.is_available() or item.config.option.emulate_gpu
    if item.get_closest_marker("gpu") and not has_gpu:
        pytest.skip("no CUDA device: make gpu-check runs it on the emulator")
    if (
        item.get_closest_marker("gpu")
        and item.nodeid.startswith("tests/gpu/")
        and item.config.option.markexpr != "gpu"
    ):
        pytest.skip("takes minutes on a GPU: make gpu-check")
    if item.get_closest_marker("slow") and item.config.option.markexpr != "slow":
        pytest.skip("needs 14 GB of memory: make test-slow")
    if item.get_closest_marker("install") and item.config.option.markexpr != "install":
        pytest.skip("makes fresh environments: make check-install")
    if item.get_closest_marker("c_sample") and item.config.option.markexpr != "c_sample":
        pytest.skip("needs ONNX Runtime's C header: make check-c")


@pytest.fixture(autouse=True, scope="session")
def _one_translation_table():
    """torch.onnx.export builds this anew each time, which is a third of a small export."""
    registry = importlib.import_module("torch.onnx._internal.exporter._registration").ONNXRegistry
    build = functools.cache(registry.from_torchlib)

    def from_torchlib(*args, **kwargs):
        fresh = copy.copy(built := build(*args, **kwargs))
        fresh.functions = {op: list(forms) for op, forms in built.functions.items()}
        return fresh

    registry.from_torchlib = staticmethod(from_torchlib)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def poisoned_memory(monkeypatch):
    poison_memory(monkeypatch)


@pytest.fixture
def emulated(request):
    """Return whether the emulator stands in for the GPU. It is too slow for large sizes."""
    return request.config.option.emulate_gpu


@pytest.fixture
def gpu(emulated):
    """Yield the device for the tensors of a gpu test, which is "cpu" on the emulator."""
    with pretending_a_gpu() if emulated else contextlib.nullcontext("cuda") as device:
        yield device


@pytest.fixture(params=[*KERNEL_BUILDS, CUDA])
def backend(request, emulated):
    """Run the test on each build of the kernels, and yield the device for its tensors."""
    name = "emulated" if emulated and request.param == "cuda" else request.param
    if not runs_here(name):
        pytest.skip(f"this CPU has no {name}")
    with running_on(name, seed=zlib.crc32(request.node.name.encode()) >> 1):
        yield "cuda" if name == "cuda" else "cpu"


@pytest.fixture(params=["cpu", CUDA])
def device(request, emulated, monkeypatch):
    """Run the test on the CPU and on a GPU, without TF32 and with no call handed to PyTorch."""
    monkeypatch.setattr(dense_forward, "hands_over", lambda *arguments: False)
    if emulated and request.param == "cuda":
        Emulator().install(monkeypatch)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield "cpu" if emulated else request.param


@pytest.fixture(params=[1, 3, 8], ids="{} threads".format)
def any_thread_count(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)
