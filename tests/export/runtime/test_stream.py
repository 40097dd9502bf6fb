"""Streams on the CPU and on engines. Those of the CUDA provider are in test_onnxruntime_gpu.py."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from tests.support.commands import refusal, report, trtrnn
from tests.support.compare import assert_close
from tests.support.engine import install_engine
from tests.support.gpu import Gpu
from tests.support.stream_files import STATES, StreamFile, part, streamed
from tests.support.text_models import GRU, write
from trtrnn.export import build_engine, finalize, load, rewrite
from trtrnn.export.graph.stream_record import StreamRecord

RANGES = {"time": (1, 4, 16), "batch": (1, 2, 4)}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return StreamFile(tmp_path_factory.mktemp("stream") / "m.onnx")


@pytest.fixture(scope="module")
def engine(file):
    return build_engine(file.path, file.path.with_suffix(".engine"), shapes=RANGES, rewrite=True)


@pytest.fixture
def gpu(monkeypatch, file):
    install_engine(monkeypatch, gpu := Gpu(monkeypatch), file.path, [RANGES])
    return gpu


@pytest.fixture(params=["cpu", "engine", "CUDA graph"])
def runner(request, file):
    if request.param == "cpu":
        return load(file.path, threads=1)
    path = request.getfixturevalue("engine").path
    request.getfixturevalue("gpu")
    return load(path, cuda_graph=request.param == "CUDA graph")


def test_uneven_chunks_equal_the_whole_sequence(file, runner):
    stream, inputs = runner.stateful(), file.inputs(12, 3)
    assert (stream.input_names, stream.pairs) == (("x", "speaker"), STATES)
    expected = file.expected(inputs)
    assert_close(streamed(stream, inputs, 0, 1, 2, 3, 8, 11), expected["y"][:11])
    outputs = stream.run(part(inputs, 11))
    assert list(outputs) == list(stream.output_names) == ["y", "last", "steps"]
    assert_close(outputs["last"], expected["last"])
    assert_array_equal(outputs["steps"], expected["steps"])


def test_a_reset_starts_again_at_any_batch_size(file, runner):
    stream, inputs = runner.stateful(), file.inputs(4, 2)
    streamed(stream, file.inputs(4, 3), 0, 2, 4)
    with pytest.raises(ValueError, match=r"batch size of 3, and this chunk has 2\. Call reset"):
        stream.run(inputs)
    stream.reset()
    assert_close(streamed(stream, inputs, 0, 2, 4), file.expected(inputs)["y"])
    with pytest.raises(ValueError, match="batch size of 2, and this chunk has 3"):
        stream.run(file.inputs(2, 3))


@pytest.mark.parametrize("rows", [[1], -2, np.array([False, True, False])], ids=str)
def test_resetting_a_row_leaves_the_others_running(file, runner, rows):
    stream, inputs = runner.stateful(), file.inputs(8, 3)
    streamed(stream, inputs, 0, 2, 4)
    with pytest.warns(UserWarning, match=r"\['seen'\] have no batch axis"):
        stream.reset(rows)
    assert (stream.state["begun"].tolist(), stream.state["seen"]) == ([True, False, True], 104)
    expected = file.expected(inputs)["y"][4:]
    expected[:, :, 1] = file.expected(part(inputs, 4))["y"][:, :, 1]
    assert_close(streamed(stream, inputs, 4, 6, 8), expected)
    stream.reset(range(3))
    assert stream.state["seen"] == 100


def test_a_saved_state_continues_in_another_stream(file, runner, tmp_path):
    first, inputs = runner.stateful(), file.inputs(6, 2)
    fresh, expected = first.state, file.expected(inputs)["y"]
    streamed(first, inputs, 0, 3)
    np.savez(tmp_path / "state.npz", **first.state)
    with np.load(tmp_path / "state.npz") as saved:
        for state in (saved, pickle.loads(pickle.dumps(first.state))):
            (second := runner.stateful()).state = state
            assert_close(streamed(second, inputs, 3, 6), expected[3:])
    first.state = fresh
    assert_close(streamed(first, inputs, 0, 6), expected)


def test_no_array_of_the_caller_is_part_of_the_state(tmp_path):
    text = """g (float[1, 2] x, float[1, 2] old) => (float[1, 2] y, float[1, 2] z, float[1, 2] x)
        { y = Identity(old)  z = Identity(x) }"""
    stream = load(write(tmp_path / "m.onnx", text)).stateful({"old": "x"})
    stream.state = state = {"old": np.full((1, 2), 7, "f")}
    buffer = np.empty((1, 2), "f")
    for step in range(8, 12):
        buffer[:], state["old"][:], stream.state["old"][:] = step, -1, -1
        outputs = stream.run({"x": buffer})
        assert outputs["y"].tolist() == [[step - 1] * 2]
        outputs["y"][:] = outputs["z"][:] = -1


def test_streams_on_many_threads_share_a_runner(file, runner):
    def follow(seed):
        inputs = file.inputs(12, 1 + seed % 3, seed)
        return streamed(runner.stateful(), inputs, *range(13)), inputs

    with ThreadPoolExecutor(4) as pool:
        for found, inputs in pool.map(follow, range(8)):
            assert_close(found, file.expected(inputs)["y"])


def test_threads_take_turns_on_one_stream(file):
    stream, inputs = load(file.path, threads=1).stateful(), file.inputs(1, 1)
    with ThreadPoolExecutor(4) as pool:
        counts = [outputs["steps"].item() for outputs in pool.map(stream.run, [inputs] * 400)]
    assert sorted(counts) == list(range(101, 501))


def test_a_refused_call_names_the_cause_and_leaves_the_state(tmp_path):
    file = StreamFile(tmp_path / "m.onnx", stride=2)
    stream, inputs = load(file.path).stateful(), file.inputs(8, 2)
    streamed(stream, inputs, 0, 2, 4)
    good = stream.state

    def assign(state):
        stream.state = state

    for call, argument, message in [
        (stream.run, part(inputs, 4, 7), "'x' must be a multiple of 2, the model's stride, got 3"),
        (stream.run, part(inputs, 4, 4), "at least one step, and input 'x' is empty"),
        (stream.run, file.inputs(2, 0), "at least one row"),
        (stream.run, inputs | {"h": good["h"]}, r"The stream carries \['h'\]"),
        (stream.run, inputs | {"x": inputs["x"].astype("d")}, "must be float32, got float64"),
        (stream.run, inputs["x"], "must be a dict with the keys"),
        (stream.reset, [2], r"below the stream's batch size of 2, got \[2\]"),
        (stream.reset, [True], "must have 2 elements, got 1"),
        (stream.reset, [0.5], "must be an index, a list of them or a boolean mask"),
        (assign, None, "must be a dict"),
        (assign, {"h": good["h"]}, r"must have the keys \['cache', "),
        (assign, good | {"h": good["h"][:, :1]}, r"'h' must be \(1, batch, 8\) = \(1, 2, 8\)"),
        (assign, good | {"seen": np.float32(1)}, "'seen' must be int64, got float32"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call(argument)
    assert_close(streamed(stream, inputs, 4, 6, 8), file.expected(inputs)["y"][2:])


def test_a_failure_inside_the_model_leaves_the_state(tmp_path):
    text = """g (int64[1] x, float[1] total) => (float[1] y, float[1] next_total)
        { y = Gather(table, x)  next_total = Add(total, y) }"""
    stream = load(write(tmp_path / "m.onnx", text, table=np.float32([1, 10]))).stateful()
    for index in (0, 1):
        stream.run({"x": np.array([index])})
    with pytest.raises(ValueError, match="out of data bounds"):
        stream.run({"x": np.array([2])})
    assert stream.state["total"] == 11


def test_on_an_engine_only_chunks_and_results_are_copied(file, engine, gpu):
    stream, inputs = load(engine.path).stateful(), file.inputs(12, 2)
    streamed(stream, inputs, 0, 2, 4)
    before = gpu.calls.copy()
    streamed(stream, inputs, 4, 6)
    made = gpu.calls - before
    assert (made["cudaMemcpyAsync"], made["cudaMalloc"]) == (2 + 3, 0)

    expected = file.expected(inputs)["y"]
    for start, cuda_stream in ((6, 7), (8, 8)):
        x = gpu.array(np.ascontiguousarray(inputs["x"][..., start : start + 2]), stream=cuda_stream)
        y = stream.run(inputs | {"x": x})["y"]
    assert stream.state["seen"] == 110
    assert_close(gpu.read(y), expected[8:10])
    with pytest.raises(ValueError, match="must be from"):
        stream.run(file.inputs(17, 2))
    assert_close(streamed(stream, inputs, 10, 12), expected[10:])


def test_the_record_survives_and_is_shown(file, engine, tmp_path):
    rewrite(file.path, fast := tmp_path / "fast.onnx")
    finalize(fast)
    rewrite(file.path, half := tmp_path / "half.onnx", precision="fp16")
    inputs = file.inputs(5, 2)
    assert_close(streamed(load(fast).stateful(), inputs, 0, 2, 5), file.expected(inputs)["y"])
    for path in (file.path, fast, half, engine.path):
        shown = report("inspect", path)["stream"]
        assert (shown["states"], shown["initial"]) == (STATES, {"h": 8, "seen": 1})
        assert "h next_h 1 recorded values" in " ".join(trtrnn("inspect", path).stdout.split())


def test_first_values_that_an_engine_has_no_room_for_lie_beside_it(monkeypatch, tmp_path):
    text = "g (float[n] x, float[2000] s) => (float[n] y, float[2000] t) { y = Neg(x) t = Neg(s) }"
    first = np.random.default_rng(0).standard_normal(2000, "f")
    path = write(tmp_path / "m.onnx", text, StreamRecord({"s": "t"}, {"s": first}).entries())
    with pytest.warns(UserWarning, match=r"Keep .*m\.plan\.stream\.json beside it"):
        build_engine(path, plan := tmp_path / "m.plan", shapes={"n": (1, 2, 3)})
    install_engine(monkeypatch, Gpu(monkeypatch), path, [{"n": (1, 2, 3)}])
    assert_array_equal(load(plan).stateful().state["s"], first)

    shutil.copyfile(plan, alone := tmp_path / "alone.plan")
    with pytest.raises(FileNotFoundError, match=r"alone\.plan\.stream\.json, which is missing"):
        load(alone).stateful()
    build_engine(
        path, other := tmp_path / "b.plan", shapes={"n": (1, 2, 4)}, constants={"s": first}
    )
    assert report("inspect", other)["stream"]["states"] == {}
    shutil.copyfile(f"{plan}.stream.json", f"{alone}.stream.json")
    alone.write_bytes(plan.read_bytes() + b"\0")
    with pytest.raises(ValueError, match="belongs to another engine"):
        load(alone).stateful()


def test_the_commands_choose_whole_strides(tmp_path):
    path = StreamFile(tmp_path / "m.onnx", stride=3).path
    assert "--shape time=3:" in refusal("build", path)
    assert report("bench", path, "--seconds", 0)["inputs"]["x"][2] % 3 == 0
    rewrite(path, fast := tmp_path / "fast.onnx")
    trtrnn("verify", fast, path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"states": {"gone": "y"}}, "does not fit its model: a state must pair one of"),
        ({"time_axes": {"x": 3}}, "no tensor 'x' with an axis 3"),
        ({"multiples": {"x": 0}}, "cannot be multiples of 0"),
        ({"initial": {"h": np.ones(5)}}, r"5 first values for the state 'h', which do not fill"),
    ],
)
def test_a_damaged_record_is_named(tmp_path, changes, message):
    file = StreamFile(tmp_path / "m.onnx", **changes)
    with pytest.raises(ValueError, match=message):
        load(file.path).stateful().run(file.inputs(1, 1))


def test_a_file_with_no_record_streams_by_its_data_flow(tmp_path):
    file = StreamFile(tmp_path / "m.onnx", recorded=False)
    stream, inputs = load(file.path).stateful(), file.inputs(6, 3)
    assert stream.pairs == STATES
    assert_close(streamed(stream, inputs, 0, 1, 6), file.expected(inputs)["y"])


def test_the_users_pairs_replace_the_files_and_one_left_out_is_named(file):
    with pytest.warns(UserWarning, match=r"'h' looks like a state.*states=\{'h': 'next_h'\}"):
        stream = load(file.path).stateful({n: out for n, out in STATES.items() if n != "h"})
    assert (stream.input_names, stream.state["seen"]) == (("x", "speaker", "h"), 100)
    with pytest.raises(TypeError, match="must be a dict from input to output names"):
        load(file.path).stateful(["h"])


def test_a_model_that_drops_its_state_is_refused(tmp_path):
    text = "g (float[t, 1, 4] x) => (float[t, 1, 1, 4] y) { y = GRU <hidden_size = 4> (x, W, R) }"
    with pytest.raises(ValueError, match=r"no states are recorded or were found.*streaming=True"):
        load(write(tmp_path / "m.onnx", text, **GRU)).stateful()


def test_a_cache_that_grows_starts_empty_and_one_that_is_cut_needs_a_size(tmp_path):
    text = """g (float[1, t, 1] x, float[1, n, 1] a) => (float[1, 1, 1] y, float[1, m, 1] b)
        { j = Concat <axis = 1> (a, x)  y = ReduceMean(j)  b = END }"""
    stream = load(write(tmp_path / "a.onnx", text.replace("END", "Identity(j)"))).stateful()
    chunks = [{"x": np.full((1, 1, 1), n, "f")} for n in (2, 4, 9)]
    assert [stream.run(chunk)["y"].item() for chunk in chunks] == [2, 3, 5]

    text = text.replace("END", "Slice(j, start, end, axis)")
    stream = load(write(tmp_path / "b.onnx", text, start=[-1], end=[99], axis=[1])).stateful()
    with pytest.raises(ValueError, match=r"does not show the first size of the state 'a'"):
        stream.run(chunks[0])
    stream.state = {"a": np.zeros((1, 0, 1), "f")}
    assert [stream.run(chunk)["y"].item() for chunk in chunks] == [2, 3, 6.5]


def test_a_file_that_changed_since_loading_is_not_read_again(file, tmp_path):
    runner = load(path := StreamFile(tmp_path / "m.onnx", recorded=False).path)
    onnx.save(onnx.load(file.path), path)
    with pytest.warns(UserWarning, match="was changed or removed after it was loaded"):
        assert runner.stateful().pairs == STATES
