"""ONNX Runtime's CUDA provider, without a GPU.

The kernels run on the emulator, and the runner is tested on a CPU session that poses as a CUDA one.
"""

import ctypes
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch

from tests.export.runtime.harness import compile_harness
from tests.simt.emulator import Emulator
from tests.support.cases import ALL_CASES, each
from tests.support.cell_files import UNLIKE_SCANS, CellFile
from tests.support.commands import report, trtrnn
from tests.support.compare import as_list, assert_close, converted, reference_only, tolerance_for
from tests.support.engine import install_engine, write_model
from tests.support.exporting import run
from tests.support.gpu import PRIMARY, Gpu, in_tf32, taken_by_torch
from tests.support.nodes import node_model, node_of
from tests.support.plugin import STREAM
from tests.support.stock import StockModel
from tests.support.stream_files import StreamFile, part, streamed
from trtrnn.export import NoGpuError, build_engine, load, rewrite

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    sources = ["onnxruntime/kernel.cpp", "onnxruntime/library.cpp"]
    folder = tmp_path_factory.mktemp("harness")
    return compile_harness("cuda_provider", folder, sources, "-DRegisterCustomOps=RegisterAdapter")


def on_the_emulator(provider, case, arguments):
    op, attributes, arrays = node_of(case.op, arguments)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(provider))
    model = node_model(op, attributes, arrays).SerializeToString()
    return onnxruntime.InferenceSession(model, options, providers=[CPU]).run(None, arrays)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@each(ALL_CASES)
def test_the_cuda_kernels_match_float64_on_the_providers_stream(provider, case, dtype):
    emulator, arguments = Emulator(), case.arguments(9, 3, 5, dtype)
    with reference_only():
        expected = as_list(case.op(**converted(arguments, torch.float64)))
    outputs = on_the_emulator(provider, case, arguments)[: len(expected)]
    for found, wanted in zip(outputs, expected, strict=True):
        assert_close(found.reshape(wanted.shape), wanted, tolerance_for(arguments))
    assert {launch.stream for launch in emulator.launches()} == {STREAM}


@pytest.mark.parametrize("quantize", [None, "fp16", "int8"])
def test_a_layer_runs_on_the_gpu_unless_the_cpu_is_named(provider, quantize, monkeypatch, tmp_path):
    stock = StockModel("LSTM", given=("B", "lens", "h0", "c0"), direction="bidirectional")
    rewrite(
        stock.save(source := tmp_path / "a.onnx"), path := tmp_path / "b.onnx", quantize=quantize
    )
    inputs = stock.inputs(7, 4)
    expected = onnxruntime.InferenceSession(source).run(None, inputs)
    for device, on_the_gpu in [("", True), ("cuda", True), ("cpu", False)]:
        monkeypatch.setenv("TRTRNN_DEVICE", device)
        emulator, options = Emulator(), onnxruntime.SessionOptions()
        options.register_custom_ops_library(str(provider))
        outputs = onnxruntime.InferenceSession(path, options, providers=[CPU]).run(None, inputs)
        for pair in zip(outputs, expected, strict=True):
            assert_close(*pair, 3e-2 if quantize else None)
        assert bool(emulator.launches()) == on_the_gpu


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_files_cells_run_on_the_providers_stream(provider, quantize, monkeypatch, tmp_path):
    file = CellFile(*UNLIKE_SCANS)
    rewrite(file.save(path := tmp_path / "model.onnx"), path, quantize=quantize, verify=False)
    monkeypatch.setenv("TRTRNN_DEVICE", "cuda")
    emulator, options = Emulator(), onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(provider))
    session = onnxruntime.InferenceSession(path, options, providers=[CPU])
    for pair in zip(session.run(None, file.inputs(9, 3)), file.expected(9, 3), strict=True):
        assert_close(*pair, 3e-2 if quantize else None)
    streams = [launch.stream for launch in emulator.launches()]
    assert set(streams) == {STREAM}
    assert len(streams) >= len(UNLIKE_SCANS)


def test_the_workspace_is_the_providers_scratch_buffer_and_is_released(provider):
    taken, held = (
        ctypes.c_int.in_dll(ctypes.CDLL(provider), f"scratch_buffers_{name}")
        for name in ("taken", "held")
    )
    before, case = taken.value, ALL_CASES["lstm-projected-padded"]
    on_the_emulator(provider, case, case.arguments(9, 3, 5))
    assert (taken.value - before, held.value) == (1, 0)


@pytest.fixture
def cuda_session(monkeypatch):
    """Make a real CPU session pose as a CUDA one, by binding the fake GPU's memory as the host's.

    As in ONNX Runtime's cuda_execution_provider.cc, opening and running call cudaSetDevice, and
    synchronizing waits for whichever device is current. The provider starts only after
    `preload_dlls`.
    """
    state = SimpleNamespace(gpu=Gpu(monkeypatch), has_libraries=True, started=[CPU], bound={})
    # GPUs before compute capability 8.0 have no TF32.
    state.has_tf32 = False
    session, binding = onnxruntime.InferenceSession, onnxruntime.IOBinding

    class Session(session):
        def __init__(self, path, options, providers, **more):
            if providers == [CPU]:
                super().__init__(path, options, providers=providers, **more)
                return
            state.providers = providers
            state.gpu.cudaSetDevice(providers[0][1]["device_id"])
            if state.has_tf32 and int(providers[0][1].get("use_tf32", 1)):
                path = in_tf32(path)
            super().__init__(path, options, providers=[CPU], **more)

        def run_with_iobinding(self, binding):
            state.gpu.cudaSetDevice(state.providers[0][1]["device_id"])
            super().run_with_iobinding(binding)

        def get_providers(self):
            return state.started

    def preload_dlls():
        if state.has_libraries:
            state.started = [CUDA, CPU]
        else:
            print("Failed to load libcublasLt.so.13: cannot open shared object file")

    def as_host(bind):
        def bound(self, name, device_type, device_id, *rest):
            state.bound[name] = (device_type, device_id, *rest[2:])
            bind(self, name, "cpu", 0, *rest)

        return bound

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "preload_dlls", preload_dlls)
    monkeypatch.setattr(binding, "bind_input", as_host(binding.bind_input))
    monkeypatch.setattr(binding, "bind_output", as_host(binding.bind_output))
    monkeypatch.setattr(binding, "synchronize_inputs", lambda _: state.gpu.cudaDeviceSynchronize())
    return state


@pytest.mark.parametrize("size", [(6, 3), (0, 2)])
def test_numpy_arrays_give_numpy_arrays(exported, cuda_session, size):
    example = exported.example(*size)
    found = run(load(exported.path, device="cuda"), *example)
    for actual, expected in zip(found, exported.model(*example), strict=True):
        assert isinstance(actual, np.ndarray)
        assert_close(actual, expected)


def test_a_gpu_array_is_bound_in_place_and_the_outputs_stay_there(exported, cuda_session):
    gpu, inputs = cuda_session.gpu, exported.inputs(6, 3)
    gpu.cudaSetDevice(1)
    runner, x = load(exported.path, device="cuda:1"), gpu.array(inputs["x"], stream=7)
    first = runner.run(inputs | {"x": x})["h"]
    assert cuda_session.providers[0] == (CUDA, {"device_id": 1, "use_tf32": 1})
    assert (cuda_session.bound["x"], cuda_session.bound["h"]) == (
        ("cuda", 1, x.address),
        ("cuda", 1),
    )
    runner.run(exported.inputs(6, 3))
    assert_close(gpu.read(first), exported.model(*map(torch.from_numpy, inputs.values()))[0])


def test_the_sessions_device_is_waited_for_and_the_callers_stays_current(exported, cuda_session):
    gpu, inputs = cuda_session.gpu, exported.inputs(6, 3)
    gpu.cudaSetDevice(1)
    x = gpu.array(inputs["x"], stream=7)
    gpu.cudaSetDevice(0)
    runner = load(exported.path, device="cuda:1")
    assert gpu.stack == [PRIMARY]
    h = runner.run(inputs | {"x": x})["h"]
    assert (gpu.stack, h.__dlpack_device__()) == ([PRIMARY], (2, 1))
    assert_close(taken_by_torch(h), exported.model(*map(torch.from_numpy, inputs.values()))[0])


def test_the_callers_own_context_stays_current_and_its_arrays_are_refused(exported, cuda_session):
    gpu, inputs = cuda_session.gpu, exported.inputs(6, 3)
    mine, runner = gpu.make_context(), load(exported.path, device="cuda")
    runner.run(inputs)
    with pytest.raises(ValueError, match=r"import pycuda\.autoprimaryctx"):
        runner.run(inputs | {"x": gpu.array(inputs["x"])})
    assert gpu.stack == [mine]


def test_a_streams_state_stays_on_the_device(cuda_session, tmp_path):
    file = StreamFile(tmp_path / "m.onnx")
    stream, inputs = load(file.path, device="cuda").stateful(), file.inputs(8, 2)
    expected = file.expected(inputs)["y"]
    assert_close(streamed(stream, inputs, 0, 2, 4), expected[:4])
    places = [cuda_session.bound[name][0] for name in ("x", "y", "h", "next_h")]
    assert places == ["cpu", "cpu", "cuda", "cuda"]
    with pytest.warns(UserWarning, match="no batch axis"):
        stream.reset([1])
    assert_close(stream.state["h"][:, 1], file.h0[:, 0])
    expected[4:, :, 1] = file.expected(part(inputs, 4))["y"][:, :, 1]
    x = cuda_session.gpu.array(np.ascontiguousarray(inputs["x"][..., 4:]))
    assert_close(cuda_session.gpu.read(stream.run(inputs | {"x": x})["y"]), expected[4:])


def test_torch_reads_a_bfloat16_output(cuda_session, tmp_path):
    text = "g (float[n] x) => (bfloat16[n] y) { y = Cast <to = 16> (x) }"
    runner, x = load(write_model(tmp_path / "m.onnx", text), device="cuda"), torch.randn(9)
    y = taken_by_torch(runner.run({"x": cuda_session.gpu.array(x.numpy())})["y"])
    torch.testing.assert_close(y, x.bfloat16(), rtol=0, atol=0)


@pytest.fixture
def sensitive(tmp_path):
    """Write a stock file and its rewritten form, whose results TF32 changes by more than 1e-3."""
    stock = StockModel("RNN", opset=18)
    stock.weights["W"] *= 4
    rewrite(stock.save(tmp_path / "stock.onnx"), tmp_path / "fast.onnx")
    (tmp_path / "tf32.onnx").write_bytes(in_tf32(tmp_path / "fast.onnx"))
    report("verify", tmp_path / "tf32.onnx", tmp_path / "stock.onnx", code=1)
    return tmp_path


def test_verify_turns_tf32_off_in_onnx_runtime(sensitive, cuda_session):
    cuda_session.has_tf32 = True
    found = report("verify", sensitive / "fast.onnx", sensitive / "stock.onnx", "--device", "cuda")
    assert found["tolerance"] == 1e-3
    assert max(check["error"] for check in found["checks"]) < 1e-5


def test_verify_allows_for_an_engines_tf32_and_says_so(sensitive, monkeypatch):
    ranges = {"time": (1, 20, 200), "batch": (1, 2, 4)}
    engine = build_engine(sensitive / "fast.onnx", sensitive / "fast.engine", shapes=ranges).path
    install_engine(monkeypatch, Gpu(monkeypatch), sensitive / "tf32.onnx", [ranges])
    words = trtrnn("verify", engine, sensitive / "stock.onnx").stdout.split()
    assert "agree within 0.01, which allows for an engine's TF32 products." in " ".join(words)
    trtrnn("verify", engine, sensitive / "stock.onnx", "--tolerance", 1e-3, code=1)


def test_falling_back_to_the_cpu_is_an_error_that_names_the_library(exported, cuda_session, capsys):
    cuda_session.has_libraries = False
    with pytest.raises(NoGpuError, match=r"its CUDA provider.*libcublasLt.*\[onnxruntime-gpu\]"):
        load(exported.path, device="cuda")
    assert not capsys.readouterr().out


def test_a_release_that_is_too_old_or_too_new_names_the_extra(exported, cuda_session, monkeypatch):
    cuda_session.gpu.driver_cuda = "12.4"
    monkeypatch.setattr(onnxruntime, "cuda_version", "13.0")
    with pytest.raises(NoGpuError, match=r"for CUDA 13\.0.*580.*\[onnxruntime-gpu-cu12\]"):
        load(exported.path, device="cuda")
    monkeypatch.delattr(onnxruntime, "preload_dlls")
    with pytest.raises(NoGpuError, match=r"1\.21 or later.*\[onnxruntime-gpu-cu12\]"):
        load(exported.path, device="cuda")


def test_a_build_without_cuda_names_the_extra(exported, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    with pytest.raises(NoGpuError, match=r"pip install '\.\[onnxruntime-gpu\]'"):
        load(exported.path, device="cuda")


def test_a_cpu_runner_refuses_gpu_arrays_and_streams(exported, monkeypatch):
    runner, inputs = load(exported.path), exported.inputs(2, 1)
    with pytest.raises(TypeError, match="'x' must be in host memory"):
        runner.run(inputs | {"x": Gpu(monkeypatch).array(inputs["x"])})
    with pytest.raises(ValueError, match="stream applies to a model on a GPU"):
        runner.run(inputs, stream=7)
