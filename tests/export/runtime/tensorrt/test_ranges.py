"""Where the sizes of an engine's axes come from, and what TensorRT's parser is told of them."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.support.branching import SHAPES, gru, write
from tests.support.commands import report
from tests.support.engine import write_model
from trtrnn.export import build_engine, finalize, rewrite
from trtrnn.export.graph.example_sizes import example_sizes, record_example_sizes

LAST_LAYER = "h = Gather(states, one)\n sum = Add(x, h)\n" + gru("y", "A", "sum")


@pytest.fixture
def layered(tmp_path):
    """Write a file whose states have a free axis of layers, and which records 3 for it."""
    path = write(tmp_path / "m.onnx", LAST_LAYER, "float[layers, batch, 4] states")
    record_example_sizes(model := ir.load(path), {"layers": 3})
    ir.save(model, path)
    return path


@pytest.mark.parametrize(
    ("given", "layers"),
    [
        ({}, [3, 3, 3]),
        ({"layers": (2, 4, 5)}, [2, 4, 5]),
        ({"states": [(2, 1, 4), (2, 2, 4), (6, 4, 4)]}, [2, 2, 6]),
    ],
)
def test_an_axis_has_its_recorded_size_unless_another_is_given(layered, tmp_path, given, layers):
    [profile] = build_engine(layered, tmp_path / "e", shapes=SHAPES | given).report["profiles"]
    assert [shape[0] for shape in profile["states"].values()] == layers


@pytest.mark.parametrize(("options", "layers"), [([], 3), (["--shape", "layers=2"], 2)])
def test_bench_takes_the_recorded_size_unless_another_is_given(layered, options, layers):
    found = report("bench", layered, "--seconds", "0", *options)
    assert found["inputs"] == {"x": [128, 1, 4], "states": [layers, 1, 4]}


@pytest.mark.parametrize("opset", [14, 18])
def test_the_record_survives_rewrite_and_finalize(layered, opset):
    model = ir.load(layered)
    model.opset_imports[""] = opset
    ir.save(model, layered)
    assert rewrite(layered, layered).replaced
    (model := ir.load(layered)).functions.clear()
    ir.save(model, layered)
    finalize(layered)
    model = ir.load(layered)
    assert model.functions
    assert example_sizes(model) == {"layers": 3}


def test_triton_starts_a_state_at_its_recorded_size(tmp_path):
    text = """g (float[time, 4] x, float[layers, 4] h) => (float[time, 4] y, float[layers, 4] h_out)
        { y = Neg(x)\n h_out = Neg(h) }"""
    record_example_sizes(model := ir.load(path := write_model(tmp_path / "m", text)), {"layers": 3})
    ir.save(model, path)
    assert report("triton", path, "-o", tmp_path / "models")["states"] == {"h": "h_out"}
    assert (tmp_path / "models/m/config.pbtxt").read_text().count("dims: [3, 4]") == 2


@pytest.mark.parametrize("time", ["5", "2:5:9"])
def test_an_axis_with_one_size_is_static_for_the_parser(tmp_path, time):
    path = write(tmp_path / "m.onnx", "y = Squeeze(x)", "")
    found = report("build", path, "--shape", f"time={time}", "--shape", "batch=1")
    assert found["inputs"][0]["shape"] == [5 if time == "5" else "time", 1, 4]
    assert found["outputs"][0]["shape"][1:] == [4]
    assert found["fixed_axes"]["batch"] == 1


def test_a_file_that_cannot_be_edited_keeps_its_axes_dynamic(tmp_path):
    model = onnx.load(path := write(tmp_path / "m.onnx", "y = Unsqueeze(x, second)", ""))
    parts = map(onnx.numpy_helper.from_array, [np.ones(1, "f"), np.zeros(1, np.int64)], "si")
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [3]))
    onnx.save(model, path)
    found = report("build", path, "--shape", "time=5", "--shape", "batch=1")
    assert found["inputs"][0]["shape"] == ["time", "batch", 4]
