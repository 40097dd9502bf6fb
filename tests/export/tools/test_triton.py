"""The `trtrnn triton` command.

No Triton server is available. So each config is parsed with tritonclient's schema, and the model is
run as Triton would run it with that config.
"""

import importlib.metadata
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from google.protobuf import json_format, text_format

import trtrnn as package
from tests.support import text_models
from tests.support.commands import refusal, report, trtrnn
from tests.support.compare import assert_close
from tests.support.engine import install_engine, write_model
from tests.support.gpu import Gpu
from tests.support.stream_files import STATES, StreamFile, part
from trtrnn.export.graph.stream_record import StreamRecord
from trtrnn.export.runtime.tensorrt import engine as engine_module
from trtrnn.export.tools.triton import backends

# The schema is loaded by its path, because importing its package would import gRPC.
SCHEMA = runpy.run_path(
    str(
        importlib.metadata.distribution("tritonclient").locate_file(
            "tritonclient/grpc/model_config_pb2.py"
        )
    )
)
STORED = Path(__file__).parents[2] / "stored"
RANGES = {"time": (1, 8, 64), "batch": (1, 2, 4)}


def config_of(folder):
    config = text_format.Parse((folder / "config.pbtxt").read_text(), SCHEMA["ModelConfig"]())
    assert config.name == folder.name
    return config


def tensors(entries):
    return {e.name: (SCHEMA["DataType"].Name(e.data_type), list(e.dims)) for e in entries}


def session_of(folder):
    """Open the folder's model with its custom-op libraries, as Triton's backend does."""
    options = onnxruntime.SessionOptions()
    for library in config_of(folder).model_operations.op_library_filename:
        options.register_custom_ops_library(library)
    return onnxruntime.InferenceSession(folder / "1" / "model.onnx", options)


def streamed(config, session, pieces, rows=()):
    """Yield the first output for each piece of `x`, carrying the states as Triton's core does.

    Triton pairs the sorted input names with the sorted output names, unless a state has one buffer.
    """
    carried = config.sequence_batching.state
    inputs, outputs = sorted(s.input_name for s in carried), sorted(s.output_name for s in carried)
    state = {s.input_name: np.zeros([*rows, *s.initial_state[0].dims], "f") for s in carried}
    for piece in pieces:
        names = [config.output[0].name, *(s.output_name for s in carried)]
        y, *values = session.run(names, {"x": piece, **state})
        for s, value in zip(carried, values, strict=True):
            if s.use_same_buffer_for_input_output:
                np.copyto(state[s.input_name], value)
            else:
                state[inputs[outputs.index(s.output_name)]] = value
        yield y


@pytest.fixture(scope="module")
def lstm(tmp_path_factory):
    """Export an LSTM with default names for its states, which do not reveal how they pair."""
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

    assert [s.initial_state[0].zero_data for s in config.sequence_batching.state] == [True, True]

    x, order = torch.randn(12, 3 if batching else 1, 3), (1, 0, 2) if batching else (0, 1, 2)
    pieces = (piece.numpy().transpose(order) for piece in x.split(5))
    found = [y.transpose(order) for y in streamed(config, session, pieces, [3] * batching)]
    assert_close(np.concatenate(found), lstm.model(x)[0])


def first_states(folder):
    """Return each state's first value by its input's name, as Triton reads it from the folder."""
    types = {"TYPE_FP32": "f", "TYPE_INT64": "q", "TYPE_BOOL": "?"}
    found = {}
    for state in config_of(folder).sequence_batching.state:
        [first], dtype = state.initial_state, types[SCHEMA["DataType"].Name(state.data_type)]
        found[state.input_name] = np.zeros(first.dims, dtype)
        if not first.zero_data:
            values = np.fromfile(folder / "initial_state" / first.data_file, dtype)
            found[state.input_name] = values.reshape(first.dims)
    return found


def test_a_streaming_file_starts_from_its_recorded_values(tmp_path):
    file = StreamFile(tmp_path / "m.onnx")
    assert report("triton", file.path, "-o", tmp_path)["states"] == STATES
    session, state = session_of(tmp_path / "m"), first_states(tmp_path / "m")
    assert state["seen"].tolist() == [100]
    inputs = file.inputs(6, 1)
    for start in (0, 3):
        names = ["last", "steps", *map(STATES.get, state)]
        last, steps, *values = session.run(names, part(inputs, start, start + 3) | state)
        state = dict(zip(state, values, strict=True))
    assert_close(last, file.expected(inputs)["last"])
    assert (steps.tolist(), state["seen"].tolist()) == ([106], [106])


RECORDED = """g (float[time, batch] x, float[2, batch] a, float[batch] b) => (float[time, batch] y,
    float[2, batch] z, float[batch] w) { z = Neg(a)  w = Add(b, b)  s = ReduceSum(a, axis)
    t = Add(s, b)  y = Add(x, t) }"""


def write_recorded(path):
    """Write a model that adds 1 + 2 + 10 to its first chunk, and -1 - 2 + 20 to its second."""
    initial = {"a": np.float32([1, 2]), "b": np.float32([10])}
    record = StreamRecord({"a": "z", "b": "w"}, initial, {"x": 0, "y": 0}, {"x": 1, "a": 1, "b": 0})
    return text_models.write(path, RECORDED, record.entries(), axis=[0])


def test_the_record_follows_the_names_and_axes_of_a_batched_copy(tmp_path):
    trtrnn("triton", write_recorded(tmp_path / "m.onnx"), "-o", tmp_path, "--max-batch-size", 4)
    first = {name: array.tolist() for name, array in first_states(tmp_path / "m").items()}
    assert first == {"trtrnn1_a": [1, 2], "trtrnn0_b": [10]}
    stream = package.export.load(tmp_path / "m/1/model.onnx").stateful()
    for added in (13, 17):
        assert stream.run({"x": np.zeros((3, 5), "f")})["y"].tolist() == [[added] * 5] * 3


def write_counters(path, states):
    """Write a model whose state i grows by (i + 1) * x, and whose y lists the incoming states."""
    inputs, outputs = (
        ", ".join(f"float[batch, 2] {name}" for name in side) for side in (states, states.values())
    )
    nodes = " ".join(
        f"k{i} = Constant <value_float = {i + 1}.0> ()  d{i} = Mul(x, k{i})  {b} = Add({a}, d{i})"
        for i, (a, b) in enumerate(states.items())
    )
    text = f"""g (float[batch, 2] x, {inputs}) => (float[batch, {2 * len(states)}] y, {outputs})
        {{ {nodes} y = Concat <axis = 1> ({", ".join(states)}) }}"""
    return write_model(path, text)


def assert_counts(config, session, count):
    *_, y = streamed(config, session, np.ones((4, 1, 2), "f"), [1] * bool(config.max_batch_size))
    assert y.tolist() == [[3 * (i + 1) for i in range(count) for _ in range(2)]]


MISSORTED = {
    "affixes": {"h": "h_out", "c": "next_c"},
    "one name begins another": {"cache": "cache_next", "cache_len": "cache_len_next"},
    "more than ten": {f"s{i}": f"out{11 - i}" for i in range(12)},
}


def state_options(states):
    return [word for pair in states.items() for word in ("--state", "=".join(pair))]


@pytest.mark.parametrize("states", MISSORTED.values(), ids=MISSORTED)
def test_each_state_returns_to_its_own_input_whatever_the_names(tmp_path, states):
    path = write_counters(tmp_path / "m.onnx", states)
    assert report("triton", path, "-o", tmp_path, *state_options(states))["states"] == states
    config = config_of(tmp_path / "m")
    assert (list(tensors(config.input)), list(tensors(config.output))) == (["x"], ["y"])
    assert [s.output_name for s in config.sequence_batching.state] == list(states.values())
    assert_counts(config, session_of(tmp_path / "m"), len(states))


def test_a_renamed_state_is_transposed_for_batching_too(lstm, tmp_path):
    model = onnx.load(lstm.path)
    for node in model.graph.node:
        node.output[:] = ["z" if name == "output_1_0" else name for name in node.output]
    model.graph.output[1].name = "z"
    onnx.save(model, tmp_path / "m.onnx")
    trtrnn("triton", tmp_path / "m.onnx", "-o", tmp_path, "--max-batch-size", 4)
    x = torch.randn(6, 3, 3)
    pieces = (piece.numpy().swapaxes(0, 1) for piece in x.split(2))
    found = list(streamed(config_of(tmp_path / "m"), session_of(tmp_path / "m"), pieces, [3]))
    assert_close(np.concatenate(found, 1).swapaxes(0, 1), lstm.model(x)[0])


def test_names_that_sort_into_pairs_leave_the_file_as_it_is(tmp_path):
    """This keeps the versions that a repository already holds compatible with the new config."""
    path = write_counters(tmp_path / "m.onnx", {"h": "next_h", "c": "next_c"})
    trtrnn("triton", path, "-o", tmp_path)
    assert (tmp_path / "m/1/model.onnx").read_bytes() == path.read_bytes()
    assert_counts(config_of(tmp_path / "m"), session_of(tmp_path / "m"), 2)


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
    assert "'c0' looks like a state" in trtrnn("triton", exported.path, "-o", tmp_path).stdout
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
    """Pretend that the full TensorRT built each engine, and that the C++ plugins are installed."""
    read = engine_module.read_record
    changes = {"backend": "tensorrt", "version": "10.16"}
    monkeypatch.setattr(engine_module, "read_record", lambda path: read(path) | changes)

    def library(name):
        (path := tmp_path / f"lib{name}.so").touch()
        return path

    monkeypatch.setattr(backends, "library_path", library)
    monkeypatch.setattr(backends, "cpp_library_for", lambda *_: library("trtrnn_tensorrt"))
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


@pytest.mark.parametrize("renamed", [False, True], ids=["as exported", "from a repository"])
def test_an_engines_states_return_to_their_own_inputs(tmp_path, built_by_tensorrt, renamed):
    path = write_counters(tmp_path / "m.onnx", MISSORTED["affixes"])
    if renamed:
        trtrnn("triton", path, "-o", tmp_path / "first")
        path = tmp_path / "first/m/1/model.onnx"
    package.export.build_engine(path, tmp_path / "m.plan", shapes={"batch": (1, 2, 4)})
    trtrnn("triton", tmp_path / "m.plan", "-o", tmp_path)
    config = config_of(tmp_path / "m")
    assert (config.backend, list(tensors(config.input))) == ("tensorrt", ["x"])
    assert_counts(config, onnxruntime.InferenceSession(path), 2)


def test_an_engine_whose_missorted_states_may_grow_goes_to_the_python_backend(
    tmp_path, built_by_tensorrt
):
    text = """g (float[1] x, float[n] a, float[n] b) => (float[1] y, float[m] z, float[m] w)
        { y = Neg(x)  z = Concat <axis = 0> (a, x)  w = Concat <axis = 0> (b, y) }"""
    path, engine = write_model(tmp_path / "m.onnx", text), tmp_path / "m.plan"
    package.export.build_engine(path, engine, shapes={"n": (1, 2, 9)})
    for states, backend in (({"a": "z", "b": "w"}, "python"), ({"a": "w", "b": "z"}, "tensorrt")):
        found = report("triton", engine, "-o", tmp_path, *state_options(states))
        assert found["backend"] == backend


def test_an_embedded_library_gets_the_flag_that_allows_host_code(lstm, tmp_path, built_by_tensorrt):
    [plugin] = report("inspect", lstm.engine)["plugins"]
    built_by_tensorrt["plugins"] = [plugin | {"embedded": True}]
    command = report("triton", lstm.engine, "-o", tmp_path)["command"]
    assert command.split()[2:] == ["--backend-config=tensorrt,version-compatible=true"]


def test_an_engine_with_python_plugins_alone_goes_to_the_python_backend(
    lstm, tmp_path, built_by_tensorrt, monkeypatch
):
    monkeypatch.setattr(backends, "cpp_library_for", lambda *_: None)
    assert report("triton", lstm.engine, "-o", tmp_path)["backend"] == "python"


START, END = 1, 2  # These are Triton's flags for the first and the last request of a stream.


def serve_in_python_backend(monkeypatch, folder, config, onnx_path):
    """Load the folder's model.py as Triton does, and return a function that sends it a request.

    The function returns the outputs by name, or the message of an error.
    """
    utilities = SimpleNamespace(
        InferenceResponse=lambda output_tensors=(), error=None: error or dict(output_tensors),
        Tensor=lambda name, array: (name, array),
        TritonError=str,
        TRITONSERVER_REQUEST_FLAG_SEQUENCE_START=START,
        TRITONSERVER_REQUEST_FLAG_SEQUENCE_END=END,
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", utilities)
    install_engine(monkeypatch, Gpu(monkeypatch), onnx_path, [RANGES])
    model = runpy.run_path(str(folder / "1" / "model.py"))["TritonPythonModel"]()
    model.initialize(
        {
            "model_config": json_format.MessageToJson(config, preserving_proto_field_name=True),
            "model_repository": str(folder),
            "model_version": "1",
            "model_instance_device_id": "0",
        }
    )

    def send(stream, x, flags=0):
        inputs = [SimpleNamespace(name=lambda: "x", as_numpy=x.numpy)]
        request = {"inputs": inputs, "correlation_id": stream, "flags": flags}
        return model.execute([SimpleNamespace(**{k: lambda v=v: v for k, v in request.items()})])[0]

    return send


def test_the_python_backend_keeps_each_streams_state(lstm, tmp_path, monkeypatch):
    trtrnn("triton", lstm.engine, "-o", tmp_path)
    config = config_of(tmp_path / "lstm")
    assert (config.backend, len(config.sequence_batching.state)) == ("python", 0)
    config.sequence_batching.oldest.max_candidate_sequences = 2
    send = serve_in_python_backend(monkeypatch, tmp_path / "lstm", config, lstm.path)

    a, b = torch.randn(2, 9, 1, 3)
    send("abandoned", a, START)
    heads = [send("a", a[:4], START)["y"], send("b", b[:4], START)["y"]]
    assert "input 'x' must be from" in send("a", torch.zeros(65, 1, 3))
    tails = [send("a", a[4:], END)["y"], send("b", b[4:], END)["y"]]
    for x, *pieces in zip((a, b), heads, tails, strict=True):
        assert_close(np.concatenate(pieces), lstm.model(x)[0])
    assert all("is not open" in send(stream, a) for stream in ("a", "abandoned"))


def test_the_python_backend_starts_from_the_recorded_values(tmp_path, monkeypatch):
    path = write_recorded(tmp_path / "m.onnx")
    package.export.build_engine(path, tmp_path / "m.plan", shapes=RANGES)
    trtrnn("triton", tmp_path / "m.plan", "-o", tmp_path)
    send = serve_in_python_backend(monkeypatch, tmp_path / "m", config_of(tmp_path / "m"), path)
    found = [send(1, torch.zeros(1, 1), flags)["y"].item() for flags in (START, 0, START)]
    assert found == [13, 17, 13]


def test_a_python_model_that_the_first_release_wrote_still_serves(lstm, tmp_path, monkeypatch):
    """The stored folder lacks its engine, which only one version of TensorRT could load."""
    folder = shutil.copytree(STORED / "v1" / "triton" / "lstm", tmp_path / "lstm")
    shutil.copyfile(lstm.engine, folder / "1" / "model.plan")
    send = serve_in_python_backend(monkeypatch, folder, config_of(folder), lstm.path)

    x = torch.randn(9, 1, 3)
    pieces = [send(7, x[:4], START), send(7, x[4:6]), send(7, x[6:], END)]
    assert_close(np.concatenate([piece["y"] for piece in pieces]), lstm.model(x)[0])
    assert "input 'x' must be from" in send(8, torch.zeros(65, 1, 3), START)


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
