"""Real engines, built by TensorRT-RTX with no GPU."""

import pytest
import torch

import trtrnn
from tests.support.exporting import edited, set_attribute
from trtrnn.export import build_engine


def test_each_node_becomes_a_plugin_layer(exported, tmp_path):
    summary = build_engine(exported.path, tmp_path / "sru.engine", shapes=exported.shapes)
    assert len(summary.plugin_layers) == 2
    plan = summary.path.read_bytes()
    assert b"SruRecurrence" in plan
    assert b"hidden_size" in plan


def test_a_node_that_would_become_a_loop_fails_the_build(exported, tmp_path):
    path = edited(exported.path, tmp_path / "loop.onnx", set_attribute("plugin_namespace", None))
    with pytest.raises(RuntimeError, match="did not all become plugin layers"):
        build_engine(path, tmp_path / "loop.engine", shapes=exported.shapes)
    assert not (tmp_path / "loop.engine").exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (set_attribute("direction", 7), "attribute direction must be from 0 to 2, got 7"),
        (set_attribute("per_step_v", 1), r"v_step must be .* = \(8, 2, 28\), got \(1, 1, 28\)"),
        (set_attribute("hidden_size", 70), r"u must be .*560\), got .*56\)"),
    ],
)
def test_a_bad_attribute_is_named_and_the_old_engine_kept(exported, tmp_path, edit, message):
    path, engine = edited(exported.path, tmp_path / "bad.onnx", edit), tmp_path / "old.engine"
    engine.write_bytes(b"old")
    with pytest.raises((ValueError, RuntimeError), match=message):
        build_engine(path, engine, shapes=exported.shapes)
    assert engine.read_bytes() == b"old"
    assert sorted(tmp_path.iterdir()) == [path, engine]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pad": None}, "input 'pad' has a dynamic axis 'time' with no range"),
        ({"y": [(1,)] * 3}, r"among the inputs \['x', 'c0', 'pad'\], got 'y'"),
        ({"pad": (8, 2)}, r"shapes\['pad'\] must be three shapes \(min, opt, max\), got \(8, 2\)"),
        ({"x": [(8, 2, 6)] * 3}, r"must hold shapes \(time, batch, 5\), got \(8, 2, 6\)"),
        ({"x": [(9, 1, 5), (8, 2, 5), (64, 4, 5)]}, "min <= opt <= max"),
        ({"pad": [(1, 1), (8, 2), (65, 4)]}, r"axis 'time' the range \(1, 8, 64\).*65"),
    ],
)
def test_a_bad_range_is_named(exported, tmp_path, change, message):
    shapes = {name: bounds for name, bounds in (exported.shapes | change).items() if bounds}
    with pytest.raises(ValueError, match=message):
        build_engine(exported.path, tmp_path / "sru.engine", shapes=shapes)


def test_float64_is_refused(tmp_path):
    path = tmp_path / "model.onnx"
    trtrnn.export.to_onnx(trtrnn.nn.SRU(2, 2, 1).double(), torch.zeros(3, 2, 2).double(), path)
    with pytest.raises(TypeError, match="float64, which TensorRT lacks"):
        build_engine(path, tmp_path / "model.engine", shapes={})


def test_the_source_is_never_overwritten(exported):
    with pytest.raises(ValueError, match="must differ from onnx_path"):
        build_engine(exported.path, exported.path, shapes=exported.shapes)
