"""trtrnn triton. With no server, each config is parsed by tritonclient's schema, and obeyed."""

import importlib.metadata
import runpy
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from google.protobuf import json_format, text_format

import trtrnn as package
from tests.support.commands import refusal, report, trtrnn
from tests.support.compare import assert_close
from tests.support.engine import install_engine, write_model
from tests.support.gpu import Gpu
from trtrnn.export.tensorrt import _description
from trtrnn.export.triton import _backends

# By path, since its package imports gRPC.
SCHEMA = runpy.run_path(
    str(
        importlib.metadata.distribution("tritonclient").locate_file(
            "tritonclient/grpc/model_config_pb2.py"
        )
    )
)
RANGES = {"time": (1, 8, 64), "batch": (1, 2, 4)}


def config_of(folder):
    config = text_format.Parse((folder / "config.pbtxt").read_text(), SCHEMA["ModelConfig"]())
    assert config.name == folder.name
    return config


def tensors(entries):
    return {e.name: (SCHEMA["DataType"].Name(e.data_type), list(e.dims)) for e in entries}


def session_of(folder):
    """As Triton's backend makes one."""
    options = onnxruntime.SessionOptions()
    for library in config_of(folder).model_operations.op_library_filename:
        options.register_custom_ops_library(library)
    return onnxruntime.InferenceSession(folder / "1" / "model.onnx", options)


@pytest.fixture(scope="module")
def lstm(tmp_path_factory):
    """Exported with the default names, which do not say which output is which state."""
    torch.manual_seed(0)
    model, path = package.nn.LSTM(3, 4, 2).eval(), tmp_path_factory.mktemp("lstm") / "lstm.onnx"
    example = torch.randn(5, 3, 3), (torch.randn(2, 3, 4), torch.randn(2, 3, 4))
    package.export.to_onnx(model, example, path, input_names=["x"], output_names=["y"])
    engine = package.export.build_engine(path, path.with_suffix(".engine"), shapes=RANGES).path
    return SimpleNamespace(model=model, path=path, engine=engine)


@pytest.mark.parametrize("batching", [False, True])
def test_a_stream_served_as_the_config_says_matches_pytorch(lstm, tmp_path, batching):
    trtrnn("triton", lstm.path, "-o", tmp_path, *["--max-batch-size", 8] * batching)
    config, session = config_of(tmp_path / "lstm"), session_of(tmp_path / "lstm")
    assert (config.backend, config.max_batch_size) == ("onnxruntime", 8 * batching)
    assert tensors(config.input) == {"x": ("TYPE_FP32", [-1, 3] if batching else [-1, -1, 3])}
    assert list(tensors(config.output)) == ["y"]
    assert config.sequence_batching.oldest.max_candidate_sequences > 8

    x, pieces, carried = (
        torch.randn(12, 3 if batching else 1, 3),
        [],
        config.sequence_batching.state,
    )
    state = {
        s.input_name: np.zeros([3] * batching + list(s.initial_state[0].dims), "f") for s in carried
    }
    assert [s.initial_state[0].zero_data for s in carried] == [True, True]
    order = (1, 0, 2) if batching else (0, 1, 2)
    for piece in x.split(5):
        inputs = {"x": piece.numpy().transpose(order), **state}
        y, *values = session.run(["y", *(s.output_name for s in carried)], inputs)
        state = dict(zip(state, values, strict=True))
        pieces.append(y.transpose(order))
    assert_close(np.concatenate(pieces), lstm.model(x)[0])


def test_the_libraries_lie_beside_the_model_under_the_servers_path(lstm, tmp_path):
    summary = report("triton", lstm.path, "-o", tmp_path, "--name", "speech", "--mount", "/models")
    [library] = config_of(tmp_path / "speech").model_operations.op_library_filename
    assert library == "/models/speech/libtrtrnn_onnxruntime.so"
    assert summary["command"] == "tritonserver --model-repository=/models"
    trtrnn("triton", lstm.path, "-o", tmp_path, "--name", "speech", "--model-version", 2)
    assert sorted(str(f.relative_to(tmp_path / "speech")) for f in tmp_path.rglob("*.*")) == [
        "1/model.onnx",
        "2/model.onnx",
        "config.pbtxt",
        "libtrtrnn.so",
        "libtrtrnn_onnxruntime.so",
    ]


def test_weights_in_a_second_file_come_along(lstm, tmp_path):
    (tmp_path / "source").mkdir()
    path = tmp_path / "source" / "big.onnx"
    onnx.save(onnx.load(lstm.path), path, save_as_external_data=True, size_threshold=200)
    trtrnn("triton", path, "-o", tmp_path)
    shutil.rmtree(path.parent)
    x, zeros = torch.randn(4, 1, 3), np.zeros((2, 1, 4), "f")
    y = session_of(tmp_path / "big").run(["y"], {"x": x.numpy(), "hx_0": zeros, "hx_1": zeros})[0]
    assert_close(y, lstm.model(x)[0])


def test_states_are_not_carried_if_told_not_to_or_if_a_layer_runs_backwards(
    lstm, exported, tmp_path
):
    for name, options in (("lstm", [lstm.path, "--stateless"]), ("sru", [exported.path])):
        trtrnn("triton", *options, "-o", tmp_path)
        config = config_of(tmp_path / name)
        assert (len(config.input), config.HasField("sequence_batching")) == (3, False)
    assert report("triton", exported.path, "-o", tmp_path, "--state", "c0=c")["states"] == {
        "c0": "c"
    }


def test_names_pair_the_states_of_a_single_step(tmp_path):
    text = """g (float[batch, 2] x, float[batch, 2] h0, float[batch, 2] c_in)
        => (float[batch, 2] c_out, float[batch, 2] y, float[batch, 2] hn)
        { c_out = Add(x, c_in)  y = Add(x, h0)  hn = Neg(h0) }"""
    summary = report("triton", write_model(tmp_path / "cell.onnx", text), "-o", tmp_path)
    assert summary["states"] == {"h0": "hn", "c_in": "c_out"}


def test_a_state_is_not_guessed_from_its_shape_alone(tmp_path):
    text = """g (float[time, batch, 2] x, float[batch, 2] NAME)
        => (float[batch, 2] logits, float[batch, 2] h) { logits = Neg(NAME)  h = Abs(NAME) }"""
    conditioned = write_model(tmp_path / "a.onnx", text.replace("NAME", "speaker"))
    assert report("triton", conditioned, "-o", tmp_path)["states"] == {}
    ambiguous = write_model(tmp_path / "b.onnx", text.replace("NAME", "state"))
    assert "['logits', 'h']. Give --state" in refusal("triton", ambiguous, "-o", tmp_path)


def test_a_model_with_the_batch_first_is_batched(tmp_path):
    text = """g (int64[batch] ids, bool[batch, time] on) => (float16[batch] y, bool[batch, time] no)
        { y = Cast <to = 10> (ids)  no = Not(on) }"""
    trtrnn("triton", write_model(tmp_path / "my model.onnx", text), "-o", tmp_path)
    config = config_of(tmp_path / "my_model")
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (32, True)
    assert tensors(config.input) == {"ids": ("TYPE_INT64", [1]), "on": ("TYPE_BOOL", [-1])}
    assert [tensor.HasField("reshape") for tensor in config.output] == [True, False]
    assert not config.HasField("model_operations")


@pytest.fixture
def built_by_tensorrt(monkeypatch, tmp_path):
    """Engines say that the full TensorRT built them, and its C++ libraries are installed."""
    read = _description.read_record
    changes = {"backend": "tensorrt", "version": "10.16"}
    monkeypatch.setattr(_description, "read_record", lambda path: read(path) | changes)

    def library(name):
        (path := tmp_path / f"lib{name}.so").touch()
        return path

    monkeypatch.setattr(_backends, "library_path", library)
    monkeypatch.setattr(_backends, "cpp_library_for", lambda *_: library("trtrnn_tensorrt"))
    return changes


def test_an_engine_gets_its_library_profiles_and_batches(lstm, tmp_path, built_by_tensorrt):
    assert "at most 0" in refusal("triton", lstm.engine, "-o", tmp_path, "--max-batch-size", 2)
    trtrnn("triton", lstm.path, "-o", tmp_path, "--name", "first", "--max-batch-size", 4)
    shapes = [RANGES, {"time": (65, 99, 200), "batch": (1, 2, 6)}]
    engine = tmp_path / "fast.plan"
    package.export.build_engine(tmp_path / "first" / "1" / "model.onnx", engine, shapes=shapes)

    command = report("triton", engine, "-o", tmp_path)["command"]
    config = config_of(folder := tmp_path / "fast")
    assert (config.backend, config.max_batch_size) == ("tensorrt", 4)
    assert config.instance_group[0].profile == ["0", "1"]
    assert [list(state.dims) for state in config.sequence_batching.state] == [[2, 4], [2, 4]]
    assert command.endswith(f"=tensorrt,plugins={folder}/libtrtrnn_tensorrt_register.so")
    assert (folder / "libtrtrnn_tensorrt.so").is_file()
    assert (folder / "1" / "model.plan").read_bytes() == engine.read_bytes()


def test_an_embedded_library_needs_leave_to_run(lstm, tmp_path, built_by_tensorrt):
    [plugin] = report("inspect", lstm.engine)["plugins"]
    built_by_tensorrt["plugins"] = [plugin | {"embedded": True}]
    command = report("triton", lstm.engine, "-o", tmp_path)["command"]
    assert command.split()[2:] == ["--backend-config=tensorrt,version-compatible=true"]


def test_an_engine_with_python_plugins_alone_goes_to_the_python_backend(
    lstm, tmp_path, built_by_tensorrt, monkeypatch
):
    monkeypatch.setattr(_backends, "cpp_library_for", lambda *_: None)
    assert report("triton", lstm.engine, "-o", tmp_path)["backend"] == "python"


def test_the_python_backend_keeps_each_streams_state(lstm, tmp_path, monkeypatch):
    trtrnn("triton", lstm.engine, "-o", tmp_path)
    config = config_of(tmp_path / "lstm")
    assert (config.backend, len(config.sequence_batching.state)) == ("python", 0)
    config.sequence_batching.oldest.max_candidate_sequences = 2
    start, end = 1, 2
    utilities = SimpleNamespace(
        InferenceResponse=lambda output_tensors=(), error=None: error or dict(output_tensors),
        Tensor=lambda name, array: (name, array),
        TritonError=str,
        TRITONSERVER_REQUEST_FLAG_SEQUENCE_START=start,
        TRITONSERVER_REQUEST_FLAG_SEQUENCE_END=end,
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", utilities)
    install_engine(monkeypatch, Gpu(monkeypatch), lstm.path, [RANGES])
    model = runpy.run_path(str(tmp_path / "lstm" / "1" / "model.py"))["TritonPythonModel"]()
    model.initialize(
        {
            "model_config": json_format.MessageToJson(config, preserving_proto_field_name=True),
            "model_repository": str(tmp_path / "lstm"),
            "model_version": "1",
            "model_instance_device_id": "0",
        }
    )

    def send(stream, x, flags=0):
        inputs = [SimpleNamespace(name=lambda: "x", as_numpy=x.numpy)]
        request = {"inputs": inputs, "correlation_id": stream, "flags": flags}
        return model.execute([SimpleNamespace(**{k: lambda v=v: v for k, v in request.items()})])[0]

    a, b = torch.randn(2, 9, 1, 3)
    send("abandoned", a, start)
    heads = [send("a", a[:4], start)["y"], send("b", b[:4], start)["y"]]
    assert "input 'x' must be from" in send("a", torch.zeros(65, 1, 3))
    tails = [send("a", a[4:], end)["y"], send("b", b[4:], end)["y"]]
    for x, *pieces in zip((a, b), heads, tails, strict=True):
        assert_close(np.concatenate(pieces), lstm.model(x)[0])
    assert all("is not open" in send(stream, a) for stream in ("a", "abandoned"))


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("path", ["--state", "h"], "--state must be as in h=next_h"),
        ("path", ["--state", "h=y"], "one of the inputs ['x', 'hx_0', 'hx_1'] with"),
        ("path", ["--state", "x=y"], "got float32 (time, batch, 3) and float32 (time, batch, 4)"),
        ("path", ["--state", "hx_0=output_1_0", "--state", "hx_1=output_1_0"], "of its own"),
        ("path", ["--state", "x=y", "--stateless"], "contradict"),
        ("path", ["--name", "../up"], "the name must have only"),
        ("path", ["--mount", "models"], "must be an absolute path"),
        ("path", ["--plugin", __file__], "must be a custom-op library"),
        ("engine", ["--max-batch-size", "4"], "Python backend, since tensorrt-rtx built it"),
    ],
)
def test_bad_input_gets_one_line_and_nothing_is_written(lstm, tmp_path, file, options, message):
    assert message in refusal("triton", getattr(lstm, file), "-o", tmp_path / "models", *options)
    assert not list(tmp_path.iterdir())


def test_a_tensor_with_no_batch_cannot_be_batched(tmp_path):
    path = write_model(tmp_path / "m.onnx", "g (float[time] x) => (float[time] y) { y = Neg(x) }")
    line = refusal("triton", path, "-o", tmp_path, "--max-batch-size", 4)
    assert "'x' must have one dynamic axis named batch, got (time)" in line
