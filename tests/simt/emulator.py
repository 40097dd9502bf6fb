"""Building the emulated libraries, and pointing the PyTorch binding at one."""

import contextlib
import ctypes
import fcntl
import functools
import os
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch

from trtrnn.native import Core
from trtrnn.ops import _launch

SOURCE = Path(__file__).parent
BUILD = SOURCE.parents[1] / "build" / "simt"


@functools.cache
def library(name):
    """Bring a target of CMakeLists.txt up to date, and return its path."""
    BUILD.mkdir(parents=True, exist_ok=True)
    plain_environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for arguments in (
            ["-G", "Ninja", "-S", SOURCE, "-B", BUILD],
            ["--build", BUILD, "--target", name],
        ):
            subprocess.run(["cmake", *arguments], check=True, env=plain_environment)
    return BUILD / f"lib{name}.so"


@functools.cache
def emulated_core(name):
    return Core(library(name))


def sanitizer_environment(name):
    """For a Python process whose emulated tests are to run on this AddressSanitizer build."""
    library(name)
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={file}"], text=True).strip()
        for file in ("libasan.so", "libstdc++.so")
    ]
    preload = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    return os.environ | preload | {"SIMT_LIBRARY": name}


class Launch(NamedTuple):
    device: int
    stream: int
    kernel: str


class Emulator:
    def __init__(self, name=None, *, multiprocessors=132, granted=None, major=9, seed=0):
        """A cooperative launch gets only the `granted` multiprocessors, if that is given."""
        self.core = emulated_core(name or os.environ.get("SIMT_LIBRARY", "plain"))
        self.core.library.simt_launches.restype = ctypes.c_char_p
        self.core.library.simt_reset(
            multiprocessors, multiprocessors if granted is None else granted, major, seed
        )
        self.streams = {}  # the current stream of each pretended device

    def launches(self):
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
            cuda = SimpleNamespace(device=select, current_stream=current_stream)

            def __getattr__(self, name):
                return getattr(torch, name)

        monkeypatch.setattr(_launch, "torch", TorchWithCuda())
        monkeypatch.setattr(_launch, "core", lambda: self.core)
        monkeypatch.setitem(_launch.LAUNCHERS, "cpu", _launch.LAUNCHERS["cuda"])
        return self
