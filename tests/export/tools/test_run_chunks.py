"""`trtrnn run --chunk`."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

from tests.support.commands import refusal, trtrnn
from tests.support.compare import assert_close
from tests.support.engine import install_engine
from tests.support.gpu import Gpu
from tests.support.stream_files import StreamFile
from tests.support.text_models import GRU, write
from trtrnn.export import build_engine, rewrite

CACHED = """g (float[{0}, 1, 4] x, float[1, 1, 4] past) => (float[{0}, 1, 1, 4] y,
    float[1, 1, 4] present) {{ y, present = GRU <hidden_size = 4> (x, W, R, "", "", past) }}"""


def arguments(path, inputs):
    np.savez(path.with_name("in.npz"), **inputs)
    return "run", path, "-i", path.with_name("in.npz"), "-o", path.with_name("out.npz")


def run(path, inputs, *options):
    """Return the saved outputs, and the warnings."""
    warnings = trtrnn(*arguments(path, inputs), *options).stderr
    with np.load(path.with_name("out.npz")) as saved:
        return dict(saved), warnings


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f")


@pytest.mark.parametrize(
    ("stride", "steps", "chunk"),
    [(1, 7, 1), (1, 7, 3), (1, 2, 9), (2, 11, 4), (3, 7, 3), (3, 8, 6), (2, 5, None)],
)
def test_chunks_give_the_outputs_of_the_whole(tmp_path, stride, steps, chunk):
    file = StreamFile(tmp_path / "m.onnx", stride=stride)
    inputs = file.inputs(steps, 2)
    found, warnings = run(file.path, inputs, *["--chunk", chunk] * bool(chunk))
    for name, expected in file.expected(inputs).items():
        assert_close(found[name], expected, 1e-5)
    assert (warnings, len(found)) == ("", 3 if chunk else 7)


def test_an_engine_streams(tmp_path, monkeypatch):
    file, ranges = StreamFile(tmp_path / "m.onnx"), {"time": (1, 2, 4), "batch": (1, 2, 2)}
    engine = build_engine(file.path, tmp_path / "m.plan", shapes=ranges, rewrite=True).path
    install_engine(monkeypatch, Gpu(monkeypatch), file.path, [ranges])
    inputs = file.inputs(9, 2)
    assert_close(run(engine, inputs, "--chunk", 4)[0]["y"], file.expected(inputs)["y"])


@pytest.mark.parametrize("rewritten", [False, True])
@pytest.mark.parametrize(("length", "chunk"), [(1, 1), (4, 4), ("?", 3), ("?", 1), ("time", 99)])
def test_a_file_from_elsewhere_streams_from_a_given_state(tmp_path, length, chunk, rewritten):
    whole = onnxruntime.InferenceSession(write(tmp_path / "a.onnx", CACHED.format("t"), **GRU))
    path = write(tmp_path / "m.onnx", CACHED.format(length), **GRU)
    if rewritten:
        rewrite(path, path)
    inputs = {"x": noise(10, 1, 4), "past": noise(1, 1, 4)}
    found, warnings = run(path, inputs, "--chunk", chunk)
    assert_close(found["y"], whole.run(["y"], inputs)[0])
    assert ("last 2 steps of 'x', so they were padded with zeros to 4" in warnings) == (length == 4)


def test_outputs_at_another_rate_are_joined_and_those_without_time_are_stacked(tmp_path):
    text = """g (float[1, 1, 4] x, float[1, 1, 1] a) => (float[1, 1, 2] y, float[1, 1] most,
        float[1, 1, 1] b) { y = AveragePool <kernel_shape = [2], strides = [2]> (x)
        top = ReduceMax(x)  b = Max(a, top)  most = Squeeze(b, first) }"""
    x = np.arange(12, dtype="f").reshape(1, 1, 12)
    path = write(tmp_path / "m.onnx", text, first=[0])
    found, _ = run(path, {"x": x}, "--chunk", 4, "--state", "a=b")
    assert_array_equal(found["y"], x[..., ::2] + 0.5)
    assert found["most"].tolist() == [[[3]], [[7]], [[11]]]


def test_lengths_are_counted_down(tmp_path):
    text = """g (float[t, n, 4] x, int32[n] counts, float[1, n, 4] h) => (float[t, 1, n, 4] y,
        float[1, n, 4] g) { y, g = GRU <hidden_size = 4> (x, W, R, "", counts, h) }"""
    path = write(tmp_path / "m.onnx", text, **GRU)
    inputs = {"x": noise(7, 2, 4), "counts": np.int32([7, 4]), "h": noise(1, 2, 4)}
    expected = onnxruntime.InferenceSession(path).run(["y"], inputs)[0]
    assert_close(run(path, inputs, "--chunk", 3)[0]["y"], expected)


def test_sequences_at_two_rates_are_cut_at_the_same_times(tmp_path):
    text = """g (float[1, 1, samples] x, float[1, 1, frames] gain, float[1] n) => (
        float[1, 1, frames] y, float[1] next_n) { next_n = Identity(n)
        p = MaxPool <kernel_shape = [2], strides = [2]> (x)  y = Mul(p, gain) }"""
    path, inputs = write(tmp_path / "m.onnx", text), {"x": noise(1, 1, 10), "gain": noise(1, 1, 5)}
    expected = inputs["x"].reshape(1, 1, 5, 2).max(-1) * inputs["gain"]
    assert_close(run(path, inputs, "--chunk", 4)[0]["y"], expected)
    assert "--chunk must be a multiple of 2" in refusal(*arguments(path, inputs), "--chunk", 3)


def test_bad_input_gets_one_line_and_nothing_is_written(tmp_path):
    strided = StreamFile(tmp_path / "a.onnx", stride=2)
    fixed = write(tmp_path / "b.onnx", CACHED.format(4), **GRU)
    good = strided.inputs(8, 1)
    for path, inputs, options, message in [
        (strided.path, good, ["--chunk", 3], "a multiple of 2, the model's stride, got 3"),
        (strided.path, good, ["--state", "h=next_h"], "Give --chunk N too"),
        (strided.path, good, ["--chunk", 2, "--state", "h=y"], "must have one type and shape"),
        (strided.path, {"x": good["x"]}, ["--chunk", 2], "must be ['x', 'speaker'], got ['x']"),
        (strided.path, strided.inputs(0, 1), ["--chunk", 2], "'x' has no steps to stream"),
        (strided.path, good | {"x": noise(8)}, ["--chunk", 2], "'x' must be (batch, 4, time)"),
        (fixed, {"x": noise(8, 1, 4)}, ["--chunk", 2], "exactly 4 steps, so --chunk must be 4"),
        (fixed, {"x": noise(8, 1, 5)}, ["--chunk", 4], "'x' must be (4, 1, 4), with any length"),
    ]:
        assert message in refusal(*arguments(path, inputs), *options)
    assert not (tmp_path / "out.npz").exists()
