"""Tests of `build_engine` on real engines, which TensorRT-RTX builds without a GPU."""

import signal

import pytest
import torch

import trtrnn
from tests.support.engine import write_model
from tests.support.exporting import edited, set_attribute
from trtrnn.export import build_engine
from trtrnn.export.runtime.tensorrt import backend, builder
from trtrnn.export.runtime.tensorrt.plugin import Plugin


def test_each_node_becomes_a_plugin_layer(exported, tmp_path):
    summary = build_engine(exported.path, tmp_path / "sru.engine", shapes=exported.shapes)
    assert len(summary.plugin_layers) == 2
    plan = summary.path.read_bytes()
    assert b"SruRecurrence" in plan
    assert b"hidden_size" in plan


def test_a_node_that_would_become_a_loop_fails_the_build(exported, tmp_path):
    path = edited(exported.split, tmp_path / "loop.onnx", set_attribute("plugin_namespace", None))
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
def test_a_bad_attribute_is_named_and_the_old_engine_kept(exported, tmp_path, capfd, edit, message):
    path, engine = edited(exported.split, tmp_path / "bad.onnx", edit), tmp_path / "old.engine"
    engine.write_bytes(b"old")
    with pytest.raises((ValueError, RuntimeError), match=message):
        build_engine(path, engine, shapes=exported.shapes)
    assert engine.read_bytes() == b"old"
    assert sorted(tmp_path.iterdir()) == [path, engine]
    assert capfd.readouterr().err == ""


def test_a_range_too_large_for_a_kernel_fails_the_build(exported, tmp_path, capfd):
    shapes = {"time": (1, 1, 2 * 10**9), "batch": (1, 1, 2 * 10**6)}
    with pytest.raises((ValueError, RuntimeError), match="u is too large to index"):
        build_engine(exported.path, tmp_path / "sru.engine", shapes=shapes)
    assert (list(tmp_path.iterdir()), capfd.readouterr().err) == ([], "")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None, "pad": None}, "input 'x' has a dynamic axis 'time' with no range"),
        ({"y": (1, 2, 3)}, r"axes \['time', 'batch'\] or the inputs \['x', 'c0', 'pad'\], got 'y'"),
        ({"pad": (8, 2)}, r"input 'pad' must be three shapes \(min, opt, max\), got \(8, 2\)"),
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
    with pytest.raises(ValueError, match="must differ from the model's"):
        build_engine(exported.path, exported.path, shapes=exported.shapes)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("[strange] y = mine.Strange(x)", r"node 'strange' \(Strange\) is no operator.*--plugin"),
        ("[determinant] y = Det(x)", r"node 'determinant' \(Det\)"),
        ("y = Det(x)", "the Det node that computes 'y'"),
    ],
)
def test_an_unsupported_operator_is_named(tmp_path, node, message):
    path = write_model(tmp_path / "m.onnx", f"g (float[2, 3, 3] x) => (float[2] y) {{ {node} }}")
    with pytest.raises(ValueError, match=message):
        build_engine(path, tmp_path / "m.engine")


def test_an_input_whose_values_are_a_shape_is_named(tmp_path):
    text = "g (float[6] x, int64[2] to) => (float[a, b] y) { y = Reshape(x, to) }"
    with pytest.raises(ValueError, match="the values of input 'to' decide a shape"):
        build_engine(write_model(tmp_path / "m.onnx", text), tmp_path / "m.engine")


def test_the_settings_reach_tensorrt(exported, tmp_path, monkeypatch):
    trt, seen = backend.tensorrt(), {}
    build = trt.Builder.build_serialized_network

    def spy(builder, network, config):
        seen["workspace"] = config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE)
        seen["level"] = config.builder_optimization_level
        seen["profiles"] = config.num_optimization_profiles
        count = config.num_compute_capabilities
        seen["targets"] = [config.get_compute_capability(i).name for i in range(count)]
        return build(builder, network, config)

    monkeypatch.setattr(trt.Builder, "build_serialized_network", spy)
    build_engine(
        exported.path,
        tmp_path / "sru.engine",
        shapes=[exported.shapes, {"time": 1, "batch": (1, 1, 9)}],
        workspace=1 << 30,
        optimization_level=1,
        compute_capabilities=["8.6", "12.0"],
    )
    assert seen == {"workspace": 1 << 30, "level": 1, "profiles": 2, "targets": ["SM86", "SM120"]}


@pytest.mark.filterwarnings("ignore:.*Timing cache operations", "ignore:.*times no kernels")
def test_a_timing_cache_is_written_and_read_and_no_other_file_taken_for_one(exported, tmp_path):
    def build():
        build_engine(exported.path, tmp_path / "e", shapes=exported.shapes, timing_cache=cache)

    cache = tmp_path / "cache"
    build()
    assert cache.stat().st_size > 0
    build()
    cache.write_text("my notes")
    with pytest.raises(ValueError, match="cache must be a timing cache"):
        build()
    assert cache.read_text() == "my notes"


def test_ctrl_c_stops_tensorrt_and_keeps_the_old_engine(exported, tmp_path, monkeypatch, capfd):
    trt, engine, plans = backend.tensorrt(), tmp_path / "old.engine", []
    build = trt.Builder.build_serialized_network
    monkeypatch.setattr(trt.Builder, "build_serialized_network", lambda *a: plans.append(build(*a)))
    monkeypatch.setattr(Plugin, "configure_plugin", lambda *_: signal.raise_signal(signal.SIGINT))
    engine.write_bytes(b"old")
    # A job in the background starts with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            build_engine(exported.path, engine, shapes=exported.shapes)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert (plans, capfd.readouterr().err) == ([None], "")
    assert (list(tmp_path.iterdir()), engine.read_bytes()) == ([engine], b"old")


def test_the_tensorrt_backend_needs_a_gpu_before_it_is_touched(exported, tmp_path, monkeypatch):
    def no_gpu(*_):
        raise trtrnn.export.NoGpuError("none")

    monkeypatch.setattr(builder, "is_rtx", lambda trt: False)
    monkeypatch.setattr(backend, "find_gpu", no_gpu)
    monkeypatch.delattr(backend.tensorrt(), "Builder")
    with pytest.raises(trtrnn.export.NoGpuError):
        build_engine(exported.path, tmp_path / "sru.engine", shapes=exported.shapes)
