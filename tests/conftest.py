import functools
import shutil
import tempfile
import zlib
from pathlib import Path

import pytest
import torch

from tests.simt.emulator import Emulator, emulated_core
from trtrnn.native import Core, library_path
from trtrnn.ops import _launch

CPU_LEVELS = ["avx512", "avx2", "baseline"]
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@functools.cache
def core_capped_at(level):
    """A library reads its cap once, so each level gets a copy of its own."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRTRNN_CPU_LEVEL", level)
        core = Core(Path(shutil.copy(library_path("trtrnn"), Path(folder) / f"{level}.so")))
        core.cpu_level()
    return core


@pytest.fixture
def poisoned_memory(monkeypatch):
    """The binding's outputs and workspaces start as NaN, so whatever goes unwritten shows."""
    empty = torch.empty

    def poisoned(*shape, **options):
        tensor = empty(*shape, **options)
        return tensor.fill_(
            torch.nan if tensor.is_floating_point() else 1 if tensor.dtype == torch.bool else -1
        )

    monkeypatch.setattr(torch, "empty", poisoned)


@pytest.fixture(params=[*CPU_LEVELS, "sixteen-lanes", "emulated", CUDA])
def backend(request, monkeypatch, poisoned_memory):
    """Each build of the kernels in turn. Its value is the device for the tensors."""
    name = request.param
    if name == "emulated":
        Emulator(seed=zlib.crc32(request.node.name.encode()) >> 1).install(monkeypatch)
    elif name == "sixteen-lanes":
        monkeypatch.setattr(_launch, "core", lambda: emulated_core("plain"))
    elif name in CPU_LEVELS:
        if core_capped_at(name).cpu_level() != name:
            pytest.skip(f"this CPU has no {name}")
        monkeypatch.setattr(_launch, "core", lambda: core_capped_at(name))
    return "cuda" if name == "cuda" else "cpu"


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
