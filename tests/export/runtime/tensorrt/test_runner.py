"""The engine runner. No engine runs without a GPU, so a fake TensorRT loads the real plans."""

import atexit
import gc
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from inspect import signature
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from tests.support import engine as stand_ins
from tests.support.compare import assert_close
from tests.support.engine import install_engine, trt, write_model
from tests.support.gpu import PRIMARY, STATUS, Gpu, taken_by_torch
from trtrnn.export import NoGpuError, build_engine, load
from trtrnn.export.runtime.tensorrt.engine import describe_engine

DOUBLING = "g (float[time, 3] x) => (float[time, 3] y) { y = Add(x, x) }"
# This model returns the first max(x) rows of x, so its output's shape depends on data.
HEAD = """g (float[time, 3] x) => (float[found, 3] y) <int64[1] zero = {0}> {
    flat = ReduceMax <keepdims = 0> (x)  count = Cast <to = 7> (flat)  end = Unsqueeze(count, zero)
    y = Slice(x, zero, end, zero)
}"""
PROFILES = [{"time": (0, 4, 16)}, {"time": (8, 30, 64)}]


def rows(count, start=1):
    return np.arange(start, start + 3 * count, dtype=np.float32).reshape(count, 3)


@pytest.fixture
def gpu(monkeypatch):
    return Gpu(monkeypatch)


@pytest.fixture
def prepare(gpu, monkeypatch, tmp_path):
    def prepare(text):
        model = write_model(tmp_path / "model.onnx", text)
        state = install_engine(monkeypatch, gpu, model, PROFILES)
        state.path = build_engine(model, tmp_path / "model.engine", shapes=PROFILES).path
        return state

    return prepare


@pytest.fixture
def engine(prepare):
    return prepare(DOUBLING)


@pytest.mark.parametrize("name", ["Runtime", "ICudaEngine", "IExecutionContext"])
def test_the_stand_ins_have_the_real_bindings_signatures(name):
    for member, value in vars(getattr(stand_ins, name)).items():
        if not member.startswith("_"):
            real = getattr(getattr(trt, name), member)
            if callable(value):
                overloads = re.findall(rf"{member}\((self: .*)\) ->", real.__doc__)
                names = [re.findall(r"(\w+): ", overload) for overload in overloads]
                assert list(signature(value).parameters) in names, member


def test_a_model_has_the_interface_of_its_onnx_file(gpu, exported, monkeypatch, tmp_path):
    ranges = {"time": (1, 8, 64), "batch": (1, 2, 4)}
    install_engine(monkeypatch, gpu, exported.path, [ranges])
    runner = load(build_engine(exported.path, tmp_path / "no suffix", shapes=ranges).path)
    assert (runner.inputs, runner.outputs) == (
        load(exported.path).inputs,
        load(exported.path).outputs,
    )
    assert runner.profiles == ({name: tuple(v) for name, v in exported.shapes.items()},)
    inputs = exported.inputs(9, 3)
    expected = exported.model(*map(torch.from_numpy, inputs.values()))
    for pair in zip(runner.run(inputs).values(), expected, strict=True):
        assert_close(*pair)


def test_buffers_are_reused_and_then_freed(gpu, engine):
    runner = load(engine.path)
    for count in (16, 3, 16, 0, 9):
        x = np.asfortranarray(rows(count))
        assert_array_equal(runner.run({"x": x})["y"], 2 * x)
    assert gpu.calls["cudaMalloc"] == 2
    del runner
    gc.collect()
    assert not gpu.blocks


def test_the_profile_is_the_nearest_that_holds_the_shape(engine):
    runner = load(engine.path)
    for count in (2, 64, 12, 17, 16):
        assert_array_equal(runner.run({"x": rows(count)})["y"], 2 * rows(count))
    assert [run.profile for run in engine.runs] == [0, 1, 0, 1, 0]


def test_an_input_outside_every_profile_is_named_and_the_runner_stays_usable(engine):
    runner = load(engine.path)
    message = r"0, input 'x' must be from \(0, 3\) to \(16, 3\), got \(65, 3\); in profile 1, "
    with pytest.raises(ValueError, match=message):
        runner.run({"x": rows(65)})
    assert_array_equal(runner.run({"x": rows(2)})["y"], 2 * rows(2))


def test_a_gpu_array_is_used_in_place_on_its_stream(gpu, engine):
    x = gpu.array(rows(5), stream=7)
    y = load(engine.path).run({"x": x})["y"]
    [run] = engine.runs
    assert (run.stream, run.addresses["x"]) == (7, x.address)
    assert gpu.calls["cudaMemcpyAsync"] == gpu.calls["cudaStreamSynchronize"] == 0
    assert_array_equal(gpu.read(y), 2 * rows(5))


@pytest.mark.parametrize(
    "stream",
    [
        9,
        SimpleNamespace(cuda_stream=9),
        SimpleNamespace(ptr=9),
        SimpleNamespace(handle=9),
        SimpleNamespace(__cuda_stream__=lambda: (0, 9)),
    ],
    ids=["handle", "torch", "cupy", "pycuda", "protocol"],
)
def test_the_callers_stream_waits_for_the_inputs(gpu, engine, stream):
    runner = load(engine.path)
    y = runner.run({"x": gpu.array(rows(5), stream=7)}, stream=stream)["y"]
    assert engine.runs[0].stream == 9
    assert_array_equal(gpu.read(y), 2 * rows(5))


def test_a_torch_tensor_runs_on_torchs_current_stream(gpu, engine, monkeypatch):
    x = gpu.array(rows(5))
    monkeypatch.setattr(torch.Tensor, "__cuda_array_interface__", x.__cuda_array_interface__)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=11))
    y = load(engine.path).run({"x": torch.empty(5, 3, requires_grad=True)})["y"]
    assert (engine.runs[0].stream, engine.runs[0].addresses["x"]) == (11, x.address)
    assert_array_equal(gpu.read(y), 2 * rows(5))


def test_the_default_stream_keeps_its_order_and_tensorrt_never_sees_it(gpu, engine):
    runner = load(engine.path)
    y = runner.run({"x": gpu.array(rows(5), stream=1)})["y"]
    assert engine.runs[0].stream > 1
    assert_array_equal(gpu.read(y), 2 * rows(5))


def test_a_misaligned_array_is_copied(gpu, engine):
    y = load(engine.path).run({"x": gpu.array(rows(5), offset=4)})["y"]
    assert_array_equal(gpu.read(y), 2 * rows(5))


def test_runs_on_two_streams_do_not_overlap(gpu, engine):
    runner = load(engine.path)
    first, second = (runner.run({"x": gpu.array(rows(2))}, stream=s)["y"] for s in (7, 8))
    gpu.read(second)
    assert engine.runs[0].finished
    assert_array_equal(gpu.read(first), 2 * rows(2))


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_an_output_can_be_fed_back_and_stays_whole_while_it_is_held(gpu, engine, cuda_graph):
    runner = load(engine.path, cuda_graph=cuda_graph)
    held = y = runner.run({"x": gpu.array(rows(4), stream=7)})["y"]
    for _ in range(10):
        y = runner.run({"x": y})["y"]
    assert_array_equal(gpu.read(y), 2**11 * rows(4))
    assert_array_equal(gpu.read(held), 2 * rows(4))
    assert gpu.calls["cudaMalloc"] <= 5


def test_a_graph_is_captured_once_for_each_shape(gpu, engine, monkeypatch):
    monkeypatch.setattr("trtrnn.export.runtime.tensorrt.runner.is_rtx", lambda trt: False)
    runner = load(engine.path, cuda_graph=True)
    for step, count in enumerate([4] * 5 + [40] * 4):
        x = rows(count, step)
        if step % 2:
            assert_array_equal(gpu.read(runner.run({"x": gpu.array(x, stream=1)})["y"]), 2 * x)
        else:
            assert_array_equal(runner.run({"x": x})["y"], 2 * x)
    assert (gpu.calls["cudaGraphInstantiate"], gpu.calls["cudaGraphLaunch"]) == (2, 7)


def test_rtx_is_asked_to_capture_and_sees_steady_addresses(gpu, engine):
    runner = load(engine.path, cuda_graph=True)
    held = [runner.run({"x": gpu.array(rows(4, start))})["y"] for start in range(3)]
    assert engine.strategy == trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
    assert engine.runs[0].addresses == engine.runs[2].addresses
    assert_array_equal(list(map(gpu.read, held)), [2 * rows(4, start) for start in range(3)])


def test_an_output_whose_shape_depends_on_data_is_allocated_on_request(gpu, prepare):
    runner = load(prepare(HEAD).path)
    for x in (rows(9) % 5, 0 * rows(2), rows(60)):
        assert_array_equal(runner.run({"x": x})["y"], x[: int(x.max())])
        assert_array_equal(gpu.read(runner.run({"x": gpu.array(x)})["y"]), x[: int(x.max())])


def test_a_data_dependent_output_refuses_a_graph_and_reports_a_lack_of_memory(gpu, prepare):
    path = prepare(HEAD).path
    with pytest.raises(ValueError, match=r"'y' depends on data.*without cuda_graph"):
        load(path, cuda_graph=True).run({"x": rows(2)})
    gpu.largest_block = rows(60).nbytes
    with pytest.raises(RuntimeError, match=r"the engine failed: .*cudaErrorMemoryAllocation"):
        load(path).run({"x": rows(60)})


def test_threads_can_share_a_runner(engine):
    runner, inputs = load(engine.path), [rows(count) for count in range(1, 64)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(lambda x: runner.run({"x": x})["y"], inputs), strict=True):
            assert_array_equal(y, 2 * x)


def test_another_device_is_used_and_the_current_one_kept(gpu, engine):
    gpu.cudaSetDevice(0)
    runner = load(engine.path, device="cuda:1")
    assert_array_equal(runner.run({"x": rows(2)})["y"], 2 * rows(2))
    assert (gpu.stack, {device for _, device in gpu.blocks.values()}) == ([PRIMARY], {1})
    with pytest.raises(ValueError, match="'x' must be on cuda:1, got cuda:0"):
        runner.run({"x": gpu.array(rows(2))})


def test_a_second_gpu_costs_no_context_on_the_first(gpu, engine):
    load(engine.path, device="cuda:1").run({"x": rows(2)})
    gc.collect()
    assert (gpu.stack, gpu.blocks, list(gpu.contexts.values())) == ([], {}, [1])


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_the_callers_own_context_is_used_on_every_thread_and_stays_current(gpu, engine, cuda_graph):
    mine = gpu.make_context()
    held, x = [load(engine.path, cuda_graph=cuda_graph)], gpu.array(rows(5), stream=7)
    assert_array_equal(gpu.read(held[0].run({"x": x})["y"]), 2 * rows(5))
    with ThreadPoolExecutor(1) as pool:
        y = pool.submit(held[0].run, {"x": x}).result()["y"]
        assert_array_equal(gpu.read(y), 2 * rows(5))
        pool.submit(held.clear).result()
    assert (gpu.stack, list(gpu.contexts), engine.destroyed_in) == ([mine], [mine], [[mine]])


def test_an_engine_is_destroyed_before_pycuda_destroys_its_context_at_exit(
    gpu, engine, monkeypatch
):
    handlers, mine = [], gpu.make_context()
    monkeypatch.setattr(atexit, "register", handlers.append)
    atexit.register(gpu.contexts.clear)
    runner = load(engine.path)
    for handler in reversed(handlers):
        handler()
    assert engine.destroyed_in == [[mine]], runner


def test_an_array_of_another_context_is_refused_unless_it_is_from_a_pool(gpu, engine):
    runner, later = load(engine.path), gpu.make_context()
    x = gpu.array(rows(2))
    with pytest.raises(
        ValueError, match=r"'x' must be in the model's CUDA context.*autoprimaryctx"
    ):
        runner.run({"x": x})
    gpu.owners[x.address] = 0
    assert_array_equal(gpu.read(runner.run({"x": x})["y"]), 2 * rows(2))
    assert gpu.stack == [later]


def test_an_output_taken_through_dlpack_is_waited_for_and_not_reused(gpu, engine):
    runner = load(engine.path)
    y = taken_by_torch(runner.run({"x": gpu.array(rows(5), stream=7)})["y"], stream=9)
    gpu.finish(9)
    assert_array_equal(y, 2 * rows(5))
    gpu.read(runner.run({"x": gpu.array(rows(5, 99), stream=7)})["y"])
    assert_array_equal(y, 2 * rows(5))


def test_a_bad_gpu_array_or_stream_is_named(gpu, engine):
    runner = load(engine.path)
    with pytest.raises(ValueError, match=r"'x' must be contiguous, got the strides \(4, 8\)"):
        runner.run({"x": gpu.array(rows(2), strides=(4, 8))})
    with pytest.raises(TypeError, match="'x' must be float32, got float64"):
        runner.run({"x": gpu.array(np.zeros((2, 3)))})
    with pytest.raises(TypeError, match=r"stream must be a stream of .* got 'side'"):
        runner.run({"x": rows(2)}, stream="side")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "cpu"}, ValueError, "runs only on a GPU"),
        ({"device": "gpu"}, ValueError, "device must be 'cpu', 'cuda' or 'cuda:N', got 'gpu'"),
        ({"device": "cuda:2"}, NoGpuError, "cuda:2 needs that GPU, and there are only 2"),
        ({"threads": 2}, ValueError, "apply to ONNX files"),
        ({"plugins": "mine.so"}, TypeError, "plugins must be a list"),
    ],
)
def test_a_bad_option_is_named(engine, options, error, message):
    with pytest.raises(error, match=message):
        load(engine.path, **options)


@pytest.mark.parametrize(
    ("capability", "message"),
    [((9, 0), r"that tensorrt-rtx supports.* 9\.0\. Install"), ((7, 0), r"7\.5 or more.* 7\.0")],
)
def test_an_unsupported_gpu_is_named(gpu, engine, capability, message):
    gpu.capability = capability
    with pytest.raises(NoGpuError, match=message):
        load(engine.path)


def test_an_old_driver_is_named(gpu, engine):
    gpu.count = STATUS.cudaErrorInsufficientDriver
    with pytest.raises(NoGpuError, match=r"newer NVIDIA driver .* CUDA 13\.0"):
        load(engine.path)


def test_an_engine_that_tensorrt_refuses_says_what_it_needs(engine):
    engine.faults = trt.EngineInvalidityDiagnostics.VERSION_MISMATCH.value
    with pytest.raises(
        ValueError, match=f"version mismatch. It needs tensorrt_rtx {trt.__version__}"
    ):
        load(engine.path)
    engine.faults, engine.loads = 0, False
    with pytest.raises(ValueError, match=r"cannot load .*model\.engine.*Build it again"):
        load(engine.path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda plan: b"", "is not a TensorRT engine"),
        (lambda plan: b"<html>" * 99, "is not a TensorRT engine"),
        (lambda plan: plan[:-1], r"is cut short: it must have \d+ bytes"),
        (lambda plan: re.sub(rb"(?<=trtrnn-record:.{20})....", b"AAAA", plan), "is damaged"),
    ],
)
def test_a_damaged_engine_never_reaches_tensorrt(engine, monkeypatch, damage, message):
    engine.path.write_bytes(damage(engine.path.read_bytes()))
    monkeypatch.delattr(trt, "Runtime")
    with pytest.raises(ValueError, match=rf"model\.engine {message}"):
        load(engine.path)


def test_an_engine_of_another_tool_runs_and_is_described(engine):
    engine.path.write_bytes(engine.path.read_bytes().replace(b"trtrnn-record", b"another tool."))
    assert_array_equal(load(engine.path).run({"x": rows(2)})["y"], 2 * rows(2))
    report = describe_engine(engine.path)
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["?", 3]}]
    assert report["profiles"][1] == {"x": {"min": [8, 3], "opt": [30, 3], "max": [64, 3]}}
    assert report["plugin_layers"] is None
    assert not engine.host_code_allowed


def test_no_gpu_is_an_error_and_no_crash(engine):
    result = subprocess.run(
        [sys.executable, "-m", "trtrnn", "bench", engine.path],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    message = "error: Running an engine needs an NVIDIA GPU and driver, and none was found\n"
    assert (result.returncode, result.stderr) == (2, message)
