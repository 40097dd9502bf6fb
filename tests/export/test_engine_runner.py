"""No engine can run without a GPU, so the runner meets stand-ins for TensorRT's and CUDA's objects.

They have the real bindings' members alone, and their device memory is the host's.
"""

import ctypes
import inspect
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from cuda.bindings import runtime as cudart

from trtrnn.export import NoGpuError, load
from trtrnn.export.tensorrt._backend import tensorrt

OK = cudart.cudaError_t.cudaSuccess


@pytest.fixture
def gpu(monkeypatch):
    state = mock.Mock(memory={}, capability=[8, 9])

    def allocate(size):
        buffer = ctypes.create_string_buffer(size)
        state.memory[ctypes.addressof(buffer)] = buffer
        return OK, ctypes.addressof(buffer)

    def stand_in(name, behaviour):
        signature = inspect.signature(getattr(cudart, name))
        monkeypatch.setattr(cudart, name, lambda *a: behaviour(*signature.bind(*a).args))

    stand_in("cudaGetDevice", lambda: (OK, 0))
    stand_in("cudaDeviceGetAttribute", lambda a, _: (OK, state.capability["Minor" in a.name]))
    stand_in("cudaStreamCreate", lambda: (OK, cudart.cudaStream_t(7)))
    stand_in("cudaStreamDestroy", lambda _: (OK,))
    stand_in("cudaStreamSynchronize", lambda _: (OK,))
    stand_in("cudaMalloc", allocate)
    stand_in("cudaFree", lambda address: (OK, state.memory.pop(address)))
    stand_in("cudaMemcpyAsync", lambda to, source, size, *_: (OK, ctypes.memmove(to, source, size)))
    return state


@pytest.fixture
def doubling_engine(monkeypatch, tmp_path):
    """y = 2 * x, for x of shape (1 to 8, 3)."""
    trt, addresses, shapes = tensorrt(), {}, {}
    context = mock.Mock(spec_set=trt.IExecutionContext)
    context.set_input_shape = lambda name, shape: shapes.update(x=shape) or 1 <= shape[0] <= 8
    context.get_tensor_shape = lambda name: trt.Dims(shapes["x"])
    context.set_tensor_address = addresses.__setitem__

    def execute(stream):
        x, y = (
            np.ctypeslib.as_array(
                ctypes.cast(addresses[n], ctypes.POINTER(ctypes.c_float)), shapes["x"]
            )
            for n in "xy"
        )
        y[:] = 2 * x
        return stream == 7

    context.execute_async_v3 = execute
    engine = mock.Mock(spec_set=trt.ICudaEngine, num_io_tensors=2)
    engine.get_tensor_name = "xy".__getitem__
    engine.get_tensor_mode = {"x": trt.TensorIOMode.INPUT, "y": trt.TensorIOMode.OUTPUT}.get
    engine.get_tensor_shape.return_value = trt.Dims([-1, 3])
    engine.get_tensor_dtype.return_value = trt.DataType.FLOAT
    engine.get_tensor_profile_shape.return_value = [trt.Dims([n, 3]) for n in (1, 4, 8)]
    engine.create_execution_context.return_value = context
    runtime = mock.Mock(spec_set=trt.Runtime)
    runtime.deserialize_cuda_engine = {b"plan": engine}.get
    monkeypatch.setattr(trt, "Runtime", lambda logger: runtime)
    (tmp_path / "model.engine").write_bytes(b"plan")
    return tmp_path / "model.engine"


def test_arrays_go_in_and_out_and_all_memory_is_freed(gpu, doubling_engine):
    x = np.arange(12, dtype=np.float32).reshape(3, 4).T
    np.testing.assert_array_equal(load(doubling_engine).run({"x": x})["y"], 2 * x)
    assert not gpu.memory


def test_an_input_outside_the_range_is_named(gpu, doubling_engine):
    with pytest.raises(ValueError, match=r"'x' must be from \(1, 3\) to \(8, 3\), got \(9, 3\)"):
        load(doubling_engine).run({"x": np.zeros((9, 3), np.float32)})


def test_a_damaged_engine_is_named(gpu, doubling_engine):
    doubling_engine.write_bytes(b"pl")
    with pytest.raises(ValueError, match=r"cannot load .*model\.engine"):
        load(doubling_engine)


def test_a_gpu_that_rtx_does_not_support_is_named(gpu, doubling_engine):
    gpu.capability = [9, 0]
    with pytest.raises(NoGpuError, match=r"compute capability 9\.0"):
        load(doubling_engine)


def test_no_gpu_is_an_error_and_no_crash(tmp_path):
    (tmp_path / "model.engine").write_bytes(b"plan")
    code = "import sys, trtrnn; trtrnn.export.load(sys.argv[1])"
    result = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "model.engine"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "NoGpuError: Running an engine needs an NVIDIA GPU and driver" in result.stderr
