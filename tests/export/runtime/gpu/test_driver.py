"""The errors for a driver that is too old for a package, and for a TensorRT that is too old."""

import importlib.machinery
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import ModuleType

import onnxruntime
import pytest
import torch

from tests.support.commands import report, trtrnn
from tests.support.engine import install_engine, write_model
from tests.support.gpu import Gpu
from trtrnn.export import NoGpuError, build_engine, load
from trtrnn.export.runtime.gpu import driver as driver_module
from trtrnn.export.runtime.tensorrt.backend import tensorrt

ROOT = Path(__file__).parents[4]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.fixture
def machine(monkeypatch):
    """Return a function that fakes the driver's CUDA version, and that of every package."""
    gpu = Gpu(monkeypatch)

    def install(driver, major, minor=0, **changes):
        gpu.driver_cuda = driver
        packages = {
            f"tensorrt-cu{major}": "11.4.0.106",
            f"tensorrt-rtx-cu{major}": "1.7.1.116",
            "cuda-bindings": f"{major}.{minor}.1",
        }
        monkeypatch.setattr(driver_module, "package_version", (packages | changes).get)
        monkeypatch.setattr(
            driver_module, "_kernels_cuda_version", lambda: 1000 * major + 10 * minor
        )
        monkeypatch.setattr(torch.version, "cuda", f"{major}.{minor}")
        monkeypatch.setattr(onnxruntime, "cuda_version", f"{major}.{minor}")
        return gpu

    return install


def obstacles(kind):
    return {entry["name"]: entry["obstacle"] for entry in report("doctor")[kind]}


def test_each_part_that_the_driver_cannot_run_is_named_with_a_remedy(machine):
    machine("12.4", 13)
    remedies = {
        "trtrnn": "CUDACXX naming a CUDA 12 nvcc",
        "torch": "torch for CUDA 12",
        "onnxruntime-gpu": "pip install '.[onnxruntime-gpu-cu12]'",
        "tensorrt": "tensorrt-cu13-libs && pip install '.[tensorrt-cu12]'",
        "tensorrt-rtx": "tensorrt-rtx-cu13-libs && pip install '.[tensorrt-rtx-cu12]'",
        "cuda-bindings": "pip install 'cuda-bindings<13'",
    }
    found = obstacles("parts")
    assert list(found) == list(remedies)
    for name, remedy in remedies.items():
        assert "runs CUDA up to 12.4. Update the driver to 580 or later, or " in found[name]
        assert found[name].endswith(remedy)
    assert "CUDACXX" in trtrnn("doctor").stdout
    routes = obstacles("routes")
    assert routes["PyTorch, GPU"] == found["torch"]
    assert routes["TensorRT-RTX, run"] == found["tensorrt-rtx"]
    assert routes["TensorRT-RTX, build"] is None


@pytest.mark.parametrize("driver", ["12.0", "13.0"])
def test_a_later_minor_version_and_an_earlier_major_one_both_run(machine, driver):
    machine(driver, 12, 9)
    assert list(obstacles("parts").values()) == [None] * 6
    assert report("doctor")["versions"]["tensorrt"] == "11.4.0.106"


def test_a_driver_for_cuda_11_can_only_be_updated(machine):
    machine("11.8", 12)
    assert all(text.endswith("driver to 525 or later") for text in obstacles("parts").values())


def test_an_install_command_names_an_extra_that_suits_the_driver(machine):
    for driver, suffix in (("12.4", "-cu12"), ("13.0", "")):
        machine(driver, 12)
        routes = obstacles("routes")
        text = routes["ONNX Runtime, GPU"] + routes["TensorRT"]
        named = re.findall(r"'\.\[(.*?)\]'", text)
        assert named == [f"onnxruntime-gpu{suffix}", f"tensorrt{suffix}"]
        assert EXTRAS.keys() >= set(named)


def test_kernels_built_without_cuda_close_the_gpu_routes(machine, monkeypatch):
    machine("13.0", 13)
    monkeypatch.setattr(driver_module, "_kernels_cuda_version", lambda: 0)
    assert "trtrnn" not in obstacles("parts")
    assert "TRTRNN_NO_CUDA" in obstacles("routes")["TensorRT-RTX, run"]


@pytest.mark.parametrize(
    ("major", "bindings", "culprit"),
    [(13, "12.9.1", "tensorrt-rtx"), (12, "13.0.1", "cuda-bindings")],
)
def test_loading_an_engine_names_the_part_that_is_too_new(
    machine, monkeypatch, tmp_path, major, bindings, culprit
):
    model = write_model(tmp_path / "m.onnx", "g (float[2] x) => (float[2] y) { y = Neg(x) }")
    engine = build_engine(model, tmp_path / "m.engine")
    install_engine(monkeypatch, machine("12.4", major, **{"cuda-bindings": bindings}), model)
    with pytest.raises(NoGpuError, match=f"^{culprit} is built for CUDA 13"):
        load(engine.path)


def test_a_tensorrt_package_before_10_8_is_refused(monkeypatch):
    module = ModuleType("tensorrt")
    module.__spec__ = importlib.machinery.ModuleSpec("tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    for module.__version__ in ("10.8.0.43", "10.13.3.9.post1", "11.0.0.114"):
        assert tensorrt() is module
    for module.__version__ in ("10.7.0.post1", "8.6.1"):
        with pytest.raises(ImportError, match=f"10.8 or later, got {module.__version__}"):
            tensorrt()


PLAIN = "#define NV_TENSORRT_MAJOR {} //!< Major.\n#define NV_TENSORRT_MINOR {} //!< Minor.\n"
ALIASED = "#define TRT_MAJOR_{0} {1}\n#define TRT_MINOR_{0} {2}\n" + PLAIN.format(
    "TRT_MAJOR_{0}", "TRT_MINOR_{0}"
)


@pytest.mark.parametrize(
    ("header", "is_taken"),
    [
        (PLAIN.format(8, 6), False),
        (PLAIN.format(10, 7), False),
        (PLAIN.format(10, 8), True),
        (ALIASED.format("ENTERPRISE", 10, 14), True),
        (ALIASED.format("ENTERPRISE", 11, 1), True),
        (ALIASED.format("RTX", 1, 7), True),
    ],
    ids=["8.6", "10.7", "10.8", "10.14", "11.1", "rtx"],
)
def test_the_build_ignores_headers_before_10_8(tmp_path, header, is_taken):
    (tmp_path / "include").mkdir()
    (tmp_path / "include/NvInferRuntime.h").touch()
    (tmp_path / "include/NvInferVersion.h").write_text(header)
    (script := tmp_path / "script.cmake").write_text(
        f'function(add_library)\n  message(FATAL_ERROR "taken")\nendfunction()\n'
        f'include("{ROOT}/plugins/tensorrt/library.cmake")\n'
    )
    command = [sys.executable, "-m", "cmake", f"-DTENSORRT_ROOT={tmp_path}", "-P", script]
    words = " ".join(subprocess.run(command, capture_output=True, text=True).stderr.split())
    assert ("(message): taken" in words, "older than 10.8" in words) == (is_taken, not is_taken)
