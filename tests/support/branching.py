"""Files with recurrences under control flow, and a check of the graph that TensorRT is given."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from trtrnn.export.runtime.tensorrt import builder

X, Y = "float[time, batch, 4]", "float[time, 1, batch, 4]"
SHAPES = {"time": (1, 5, 9), "batch": (1, 2, 4)}
RANGES = ["--shape", "time=1:5:9", "--shape", "batch=1:2:4"]

_RANDOM = np.random.default_rng(0)
_WEIGHTS = {
    **{name: _RANDOM.standard_normal((1, 12, 4), "f") for name in ("A", "B", "C")},
    **{k: np.array(n) for k, n in [("zero", 0), ("one", 1), ("three", 3), ("wide", 16000)]},
    "first": np.array([0]),
    "second": np.array([1]),
    "yes": np.array(True),
}


def gru(output, weight, x="x"):
    """Return the text of a GRU node, which is named after its weight."""
    return f"[gru_{weight}] {output} = GRU <hidden_size = 4> ({x}, {weight}, {weight})\n"


def branch(output, condition, then, otherwise):
    """Return the text of an If node.

    Both branches call their result `output` plus an underscore, since real files share names too.
    """
    return f"""[if_{output}] {output} = If ({condition}) <
        then_branch = then () => ({output}_) {{ {then} }},
        else_branch = otherwise () => ({output}_) {{ {otherwise} }}>\n"""


def loop(body):
    """Return the text of a Loop of three iterations, whose body computes `result` from `state`."""
    return f"""[rounds] last = Loop (three, yes, x) <body = step
        (int64 i, bool go, {X} state) => (bool again, {X} next) {{
            again = Identity(go)\n {body} next = Squeeze(result, second) }}>
        y = Unsqueeze(last, second)\n"""


BY_RATE = "is_wide = Equal(rate, wide)\n"
BRANCHED = BY_RATE + branch("y", "is_wide", gru("y_", "A"), gru("y_", "B"))


def write(path, nodes, inputs="int64 rate", functions=""):
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["" : 18, "mine" : 1]>
        g ({X} x{inputs and ", "}{inputs}) => ({Y} y) {{ {nodes} }} {functions}"""
    )
    for name, array in _WEIGHTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return path


@pytest.fixture
def parsed(monkeypatch, tmp_path):
    """Return a path that gets a copy of each file that TensorRT parses, and of its weights."""
    network, copy = builder.Network, tmp_path / "parsed" / "model.onnx"
    copy.parent.mkdir()

    def spy(trt, builder, path, **options):
        shutil.copy(path, copy)
        for weights in Path(path).parent.glob("*.data"):
            shutil.copy(weights, copy.parent)
        return network(trt, builder, path, **options)

    monkeypatch.setattr(builder, "Network", spy)
    return copy


def assert_same_results(original, changed, *, time=5, **others):
    """Run both files in stock ONNX Runtime, each on the inputs that it has, and compare them."""
    arrays = {"x": np.random.default_rng(1).standard_normal((time, 2, 4), "f"), **others}
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    results = []
    for path in (original, changed):
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        feed = {port.name: np.asarray(arrays[port.name]) for port in session.get_inputs()}
        results.append(session.run(["y"], feed)[0])
    assert (results[0].shape, results[0].dtype) == (results[1].shape, results[1].dtype)
    np.testing.assert_allclose(*results, atol=1e-5)
