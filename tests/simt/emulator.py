"""Running trtrnn's PyTorch ops on the CUDA kernels, as compiled for the CPU emulator."""

import contextlib
import ctypes
import functools
import re
from types import SimpleNamespace
from typing import NamedTuple

import torch

from tests.simt import cublas as emulated_cublas
from tests.simt.build import built
from trtrnn.native import Core
from trtrnn.ops import cublas, launcher


@functools.cache
def emulated_core(name):
    return Core(built(f"lib{name}.so"))


class Launch(NamedTuple):
    device: int
    stream: int
    kernel: str


class Emulator:
    DEFAULT_BUILD = "plain"

    def __init__(
        self,
        name=None,
        *,
        multiprocessors=132,
        occupancy=1,
        granted=None,
        target=80,
        seed=0,
        shared_bytes=None,
    ):
        """Load a build and reset its GPU. controls.h describes the options."""
        self.core = emulated_core(name or self.DEFAULT_BUILD)
        self.core.library.simt_launches.restype = ctypes.c_char_p
        self.core.library.simt_reset(
            multiprocessors, occupancy, granted or multiprocessors, target, seed
        )
        if shared_bytes is not None:
            self.core.library.simt_set_shared_memory(shared_bytes)
        # A test can set the current stream of each emulated device here.
        self.streams = {}

    def launches(self):
        """Return the kernel launches since the reset, in order."""
        log = self.core.library.simt_launches().decode()
        found = re.findall(r"^(\d+) (\d+) .*?cuda::(\w+)", log, re.MULTILINE)
        return [Launch(int(device), int(stream), kernel) for device, stream, kernel in found]

    def install(self, monkeypatch, *, device=0):
        """Send CPU tensors down the binding's CUDA path, as if they were on this device."""

        @contextlib.contextmanager
        def select(_):
            previous = self.core.library.simt_set_device(device)
            yield
            self.core.library.simt_set_device(previous)

        def current_stream(_):
            return SimpleNamespace(cuda_stream=self.streams.get(device, 0))

        class TorchWithCuda:
            cuda = SimpleNamespace(
                device=select,
                current_stream=current_stream,
                current_blas_handle=lambda: emulated_cublas.HANDLE,
            )

            def __getattr__(self, name):
                return getattr(torch, name)

        monkeypatch.setattr(launcher, "torch", TorchWithCuda())
        monkeypatch.setattr(cublas, "torch", TorchWithCuda())
        monkeypatch.setattr(cublas, "_library", emulated_cublas.Library)
        launcher.gpu_schedule.cache_clear()
        monkeypatch.setattr(launcher, "core", lambda: self.core)
        monkeypatch.setitem(launcher.LAUNCHERS, "cpu", launcher.LAUNCHERS["cuda"])
        return self
