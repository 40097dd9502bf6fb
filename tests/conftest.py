import os
import zlib

import pytest
import torch

from tests.support.backends import KERNEL_BUILDS, poison_memory, running_on, runs_here

# ONNX Runtime would queue a report on each session, which the tests of leaks would see.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if item.get_closest_marker("slow") and item.config.option.markexpr != "slow":
        pytest.skip("needs 14 GB of memory: make test-slow")
    if item.get_closest_marker("install") and item.config.option.markexpr != "install":
        pytest.skip("makes fresh environments: make check-install")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def poisoned_memory(monkeypatch):
    poison_memory(monkeypatch)


@pytest.fixture(params=[*KERNEL_BUILDS, CUDA])
def backend(request):
    """Each build of the kernels in turn. Its value is the device for the tensors."""
    name = request.param
    if not runs_here(name):
        pytest.skip(f"this CPU has no {name}")
    with running_on(name, seed=zlib.crc32(request.node.name.encode()) >> 1):
        yield "cuda" if name == "cuda" else "cpu"


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    """The real devices, with the library as it is installed."""
    return request.param


@pytest.fixture(params=[1, 3, 8], ids="{} threads".format)
def any_thread_count(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)
