"""Running the ops on each build of the kernels: the CPU levels and the GPU emulator."""

import contextlib
import functools
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from tests.simt import torch_cuda
from tests.simt.emulator import Emulator, emulated_core
from trtrnn.native import Core, library_path
from trtrnn.ops import launcher

CPU_LEVELS = ["avx512", "avx2", "baseline"]
KERNEL_BUILDS = [*CPU_LEVELS, "sixteen-lanes", "emulated"]


@functools.cache
def core_capped_at(level, *, vnni=True, path=None):
    """Return the core, or the one at `path`, with no instruction set above `level`.

    A library reads that limit only once, so each level loads a copy of its own.
    """
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRTRNN_CPU_LEVEL", level)
        patch.setenv("TRTRNN_NO_VNNI", str(int(not vnni)))
        copy = shutil.copy(path or library_path("trtrnn"), Path(folder) / f"{level}.so")
        core = Core(Path(copy))
        core.cpu_level()
    return core


def runs_here(name):
    return name not in CPU_LEVELS or core_capped_at(name).cpu_level() == name


def poison_memory(patch):
    """Fill new outputs and workspaces with NaN, so that a test sees what goes unwritten."""
    empty = torch.empty

    def poisoned(*shape, **options):
        tensor = empty(*shape, **options)
        return tensor.fill_(
            torch.nan if tensor.is_floating_point() else 1 if tensor.dtype == torch.bool else -1
        )

    patch.setattr(torch, "empty", poisoned)


@contextlib.contextmanager
def running_on(name, seed=0):
    """Run the ops on the named build in this block. `seed` sets the order of emulated threads."""
    with pytest.MonkeyPatch.context() as patch:
        poison_memory(patch)
        if name == "emulated":
            Emulator(seed=seed).install(patch)
        elif name == "sixteen-lanes":
            patch.setattr(launcher, "core", lambda: emulated_core("plain"))
        elif name in CPU_LEVELS:
            patch.setattr(launcher, "core", lambda: core_capped_at(name))
        yield


@contextlib.contextmanager
def pretending_a_gpu():
    """Emulate a GPU, with PyTorch's graphs and events, and yield the device for the tensors."""
    with pytest.MonkeyPatch.context() as patch:
        Emulator().install(patch)
        torch_cuda.install(patch)
        yield "cpu"
