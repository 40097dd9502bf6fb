"""The two TensorRT samples, run as a user with no GPU would, and then in full on a fake GPU."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import trtrnn
from tests.support.compare import assert_close
from tests.support.engine import install_engine, trt
from tests.support.gpu import Gpu

SAMPLES = Path(__file__).parents[4] / "samples"
PROFILES = [{"time": t, "batch": (1, 4, 32)} for t in [(1, 16, 64), (65, 512, 2048)]]


def without_a_gpu(name, *arguments):
    command = [sys.executable, SAMPLES / name, *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    result = without_a_gpu("tensorrt_runner.py", "--output", folder)
    assert re.search("2 plugin layers\nThe engine was built and not run", result.stdout), result
    return folder


def test_the_runner_sample_uses_both_profiles_and_matches(folder, monkeypatch, capsys):
    state = install_engine(monkeypatch, Gpu(monkeypatch), folder / "gru.onnx", PROFILES)
    monkeypatch.setattr(sys, "argv", ["sample", "--output", str(folder)])
    runpy.run_path(str(SAMPLES / "tensorrt_runner.py"), run_name="__main__")
    assert float(re.search(r"PyTorch by (\S+)", capsys.readouterr().out)[1]) < 1e-5
    assert [run.profile for run in state.runs] == [1] + [0] * 10


def test_the_pycuda_sample_says_what_it_lacks(folder):
    result = without_a_gpu("tensorrt_pycuda.py", folder / "gru.engine")
    assert (result.returncode, result.stderr.startswith("This needs PyCUDA")) == (1, True)


def test_the_pycuda_sample_carries_the_state(folder, monkeypatch):
    gpu = Gpu(monkeypatch)
    install_engine(monkeypatch, gpu, folder / "gru.onnx", PROFILES)

    def copy(target, source, size, stream):
        gpu.cudaMemcpyAsync(target, source, size, None, stream.handle)

    driver = SimpleNamespace(
        Stream=lambda: SimpleNamespace(handle=7, synchronize=lambda: gpu.finish(7)),
        mem_alloc=gpu.cudaMalloc,
        memcpy_htod_async=lambda dest, src, stream: copy(dest, src.ctypes.data, src.nbytes, stream),
        memcpy_dtoh_async=lambda dest, src, stream: copy(
            dest.ctypes.data, src, dest.nbytes, stream
        ),
    )
    sample = runpy.run_path(str(SAMPLES / "tensorrt_pycuda.py"))
    y = sample["stream_through"](trt, driver, (folder / "gru.engine").read_bytes())
    torch.manual_seed(0)
    x = torch.from_numpy(np.random.default_rng(0).standard_normal((160, 4, 40), np.float32))
    assert_close(y, trtrnn.nn.GRU(40, 128, 2)(x)[0])
