"""The `trtrnn doctor` and `trtrnn paths` commands."""

import ctypes
import importlib.metadata
import os
import subprocess
from pathlib import Path

import onnx_ir as ir
import torch

from tests.simt.emulator import Emulator
from tests.support.commands import in_new_process, refusal, report, trtrnn
from tests.support.engine import install_engine
from tests.support.gpu import Gpu
from trtrnn.export.tools.doctor import routes
from trtrnn.export.tools.doctor.cases import as_model, make_cases
from trtrnn.export.tools.doctor.check import check_route
from trtrnn.native import DType, core, files
from trtrnn.ops import launcher

ROUTES = {route.name: route for route in routes.ROUTES}

# This is a fake driver. Including NVIDIA's cuda.h makes the compiler check its signatures.
DRIVER = """
#include <cuda.h>
#include <string.h>
CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { *version = 12080; return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { *count = 1; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { *device = 5; return CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int, CUdevice) { strcpy(name, "Toy"); return CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { *bytes = 24ul << 30; return CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
    if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR && device == 5) *value = 8;
    if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR && device == 5) *value = 6;
    return CUDA_SUCCESS;
}
"""


def test_every_op_is_right_on_every_route_that_is_available():
    found = report("doctor", "--check")
    assert found["versions"]["torch"] == torch.__version__
    assert "CPUExecutionProvider" in found["providers"]
    available = {route["name"] for route in found["routes"] if route["available"]}
    assert (
        {c["route"] for c in found["checks"]} == available >= {"PyTorch, CPU", "ONNX Runtime, CPU"}
    )
    for result in found["checks"]:
        has_layers = "ONNX Runtime" in result["route"] and result["dtype"] == "float32"
        layers = [*core().layers, *(f"{name} in int8" for name in core().layers)] * has_layers
        expected = [] if "build" in result["route"] else [*core().plugins, *layers]
        assert sorted(result["errors"]) == sorted(expected)


def test_a_wrong_kernel_is_named_and_fails_the_command(monkeypatch):
    launch = launcher.LAUNCHERS["cpu"]

    def faulty(op, *arguments):
        outputs = launch(op, *arguments)
        if op.name == "GruRecurrence":
            outputs[-1][0, 0, 0] += 0.25
        return outputs

    monkeypatch.setitem(launcher.LAUNCHERS, "cpu", faulty)
    monkeypatch.setattr(routes, "ROUTES", [ROUTES["PyTorch, CPU"]])
    text = trtrnn("doctor", "--check", code=1).stdout
    assert text.count("FAILED: GruRecurrence is off by") == text.count("is off by") == 3


def test_an_exception_in_a_route_is_reported_as_its_failure():
    def run(cases, folder):
        raise RuntimeError("an illegal memory access")

    result = check_route(routes.Route("GPU", list, run), DType.FLOAT32)
    assert result["failure"] == "an illegal memory access"


def test_the_check_passes_on_the_cuda_kernels_and_reaches_each_dense_schedule(monkeypatch):
    emulator = Emulator().install(monkeypatch)
    assert check_route(ROUTES["PyTorch, CPU"], DType.FLOAT16)["failure"] is None
    kernels = " ".join({launch.kernel for launch in emulator.launches()})
    assert all(schedule in kernels for schedule in ("one_block", "polling", "step")), kernels


def test_engines_are_run_where_there_is_a_gpu(tmp_path, monkeypatch):
    ir.save(as_model(make_cases(DType.FLOAT32, with_layers=False)), tmp_path / "model.onnx")
    state = install_engine(monkeypatch, Gpu(monkeypatch), tmp_path / "model.onnx")
    assert ROUTES["TensorRT-RTX, run"].obstacle() is None
    result = check_route(ROUTES["TensorRT-RTX, run"], DType.FLOAT32)
    assert (result["failure"], len(state.runs)) == (None, 1)


def test_the_driver_and_its_gpus_are_listed(tmp_path):
    cuda = importlib.metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    command = [
        "c++",
        "-shared",
        "-fPIC",
        f"-I{cuda}",
        "-xc++",
        "-",
        "-o",
        tmp_path / "libcuda.so.1",
    ]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    result = in_new_process("doctor", env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})
    assert "runs CUDA up to 12.8" in result.stdout
    assert "Toy, compute capability 8.6, 24 GiB" in result.stdout


def test_the_paths_are_those_of_the_libraries():
    assert ctypes.CDLL(trtrnn("paths", "onnxruntime").stdout.strip()).RegisterCustomOps
    found = report("paths")
    assert "trtrnn_run" in Path(found["header"]).read_text()
    assert found["core"] in trtrnn("paths").stdout
    assert "one of ['core', 'header', " in refusal("paths", "cudnn")


def test_a_library_that_was_not_built_says_how_to_build_it(monkeypatch):
    monkeypatch.setitem(files._FOR_OTHERS, "tensorrt", "libmissing.so")
    assert "TENSORRT_ROOT=" in refusal("paths", "tensorrt")
