"""samples/stream.c, built as docs/c.md says, streams a file as PyTorch runs the whole sequence."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import trtrnn
from trtrnn.export.graph.stream_record import StreamRecord
from trtrnn.native import library_path

ROOT = Path(__file__).parents[1]
SHIPPED = ("trtrnn", "trtrnn_onnxruntime")

pytestmark = pytest.mark.c_sample


class Detector(nn.Module):
    """Its states are a left context, a position and a learned h. Time is its input's last axis."""

    def __init__(self):
        super().__init__()
        self.conv, self.position = nn.Conv1d(3, 8, 4, stride=2), nn.Embedding(2000, 8)
        self.gru, self.h0 = nn.GRU(8, 5, 2, batch_first=True), nn.Parameter(torch.randn(2, 1, 5))

    def forward(self, x):
        x = self.conv(nn.functional.pad(x, (2, 0))).transpose(1, 2)
        x = x + self.position(torch.arange(x.shape[1]))
        return self.gru(x, self.h0.expand(-1, x.shape[0], -1).contiguous())[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Return a folder with the program and copies of the libraries that the page says to ship."""
    folder = tmp_path_factory.mktemp("shipped")
    command = re.search(r"^cc .*?[^\\]$", (ROOT / "docs/c.md").read_text(), re.M | re.S)[0]
    (folder / "samples").symlink_to(ROOT / "samples")
    variables = os.environ | {"ORT": os.environ["ONNXRUNTIME_ROOT"]}
    strict = "-std=c99 -Wall -Wextra -Werror"
    subprocess.run(f"{command} {strict}", shell=True, cwd=folder, env=variables, check=True)
    for name in SHIPPED:
        shutil.copy(library_path(name), folder)
    return folder


@pytest.fixture(scope="module")
def detector(folder):
    torch.manual_seed(0)
    model, path = Detector().eval(), folder / "detector.onnx"
    trtrnn.export.to_onnx(model, torch.randn(2, 3, 12), path, input_names=["x"], streaming=True)
    # Without its fallback functions the file opens only on the native kernels.
    file = onnx.load(path)
    assert file.functions
    del file.functions[:]
    onnx.save(file, folder / "native.onnx")
    return model


def stream(folder, model, steps, frames, library="libtrtrnn_onnxruntime.so"):
    command = [folder / "stream", folder / library, folder / model, str(steps)]
    result = subprocess.run(command, input=np.float32(frames).tobytes(), capture_output=True)
    if result.returncode:
        raise RuntimeError(f"status {result.returncode}: {result.stderr.decode()}")
    return np.frombuffer(result.stdout, np.float32)


@pytest.mark.parametrize("steps", [2, 14, 1000])
def test_chunks_equal_the_whole_sequence_and_pythons_stream(folder, detector, steps):
    x = torch.randn(1, 3, 100)
    found = stream(folder, "native.onnx", steps, x[0].T.numpy())
    np.testing.assert_allclose(found, detector(x).detach().ravel(), atol=1e-5)

    in_python = trtrnn.export.load(folder / "detector.onnx").stateful()
    chunks = [in_python.run({"x": chunk.numpy()}) for chunk in x.split(steps, 2)]
    expected = np.concatenate([chunk[in_python.output_names[0]] for chunk in chunks], 1)
    np.testing.assert_allclose(found, expected.ravel(), atol=1e-6)


def write_running_sum(path, initial, record=True):
    """Write a file of two rows whose state has the batch as its middle axis, and counts chunks."""
    file = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        sums (float[3, 2, 4] sum, float[3, 2, 4, time] x, int64 calls)
            => (float[3, 2, 4, time] y, float[3, 2, 4] next_sum, int64 next_calls)
        <int64 last = {3}, int64[1] axes = {3}, int64 one = {1}> {
            count = Cast<to = 1>(calls)
            start = Add(sum, count)
            before = Unsqueeze(start, axes)
            partial = CumSum(x, last)
            y = Add(before, partial)
            total = ReduceSum<keepdims = 0>(x, axes)
            next_sum = Add(sum, total)
            next_calls = Add(calls, one)
        }""")
    states = {"sum": "next_sum", "calls": "next_calls"}
    first = {"sum": initial, "calls": np.array([7])}
    if record:
        entries = StreamRecord(states, first, {"x": 3, "y": 3}, {"x": 1, "sum": 1}).entries()
        onnx.helper.set_model_props(file, entries)
    onnx.save(file, path)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 1, 4), (3, 2, 4)], ids=["one", "row", "all"])
def test_each_form_of_first_values_fills_a_fixed_batch(folder, shape):
    random = np.random.default_rng(0)
    initial, frames = random.normal(size=shape).astype("f"), random.normal(size=(7, 3, 2, 4))
    write_running_sum(folder / "sum.onnx", initial)
    calls = (7 + np.arange(7) // 3)[:, None, None, None]
    expected = initial + frames.cumsum(0) + calls
    np.testing.assert_allclose(stream(folder, "sum.onnx", 3, frames), expected.ravel(), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("detector.onnx", 0, []), "usage: "),
        (("detector.onnx", 3, []), "a multiple of 2 steps, got 3"),
        (("detector.onnx", 4, np.zeros((5, 3))), "a multiple of 24 bytes"),
        (("missing.onnx", 2, []), "missing.onnx"),
        (("detector.onnx", 2, [], "libmissing.so"), "libmissing.so"),
        (("whole.onnx", 2, []), "with streaming=True"),
        (("damaged.onnx", 2, []), "5 first values do not fill sum"),
    ],
)
def test_bad_input_is_named(folder, detector, arguments, message):
    write_running_sum(folder / "whole.onnx", None, record=False)
    write_running_sum(folder / "damaged.onnx", np.ones(5))
    with pytest.raises(RuntimeError, match=f"(?s)status 1: .*{message}"):
        stream(folder, *arguments)
