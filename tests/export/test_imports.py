"""Importing compiles nothing, serving needs no torch, and a missing extra is named."""

import subprocess
import sys

import pytest


def run_without(modules, code, *arguments):
    """Run `code` in a new Python process in which `modules` cannot be imported."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({modules!r}))\n"
    command = [sys.executable, "-c", hide + code, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_serving_and_building_need_no_torch(exported, tmp_path):
    code = f"""
import numpy as np, trtrnn
x, c0, pad = np.ones((4, 2, 5), "f"), np.ones((2, 2, 14), "f"), np.ones((4, 2), bool)
assert (trtrnn.export.load(sys.argv[1]).run(dict(x=x, c0=c0, pad=pad))["c"] == c0).all()
trtrnn.export.build_engine(sys.argv[1], sys.argv[2], shapes={exported.shapes})
"""
    result = run_without(["torch", "onnxscript"], code, exported.path, tmp_path / "model.engine")
    assert (result.returncode, result.stderr) == (0, "")


def test_the_deployment_commands_need_neither_torch_nor_onnxruntime(exported, tmp_path):
    code = """
from trtrnn.export.tools.cli import app
model, engine, repository = sys.argv[1:]
for command in (
    ["build", model, "-o", engine, "--shape", "time=1:8:64", "--shape", "batch=1"],
    ["triton", engine, "-o", repository],
    ["doctor", "--check"],
    ["paths"],
):
    assert not app(command, standalone_mode=False)
"""
    hidden = ["torch", "onnxscript", "onnxruntime"]
    result = run_without(hidden, code, exported.path, tmp_path / "m.engine", tmp_path / "models")
    assert (result.returncode, result.stderr) == (0, "")
    assert "'.[torch]'" in result.stdout


def test_importing_and_a_first_call_compile_nothing():
    code = """
import torch
def forbid(event, arguments):
    assert event not in ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"), arguments
sys.addaudithook(forbid)
import trtrnn.export, trtrnn.nn
trtrnn.nn.SRU(2, 2)(torch.ones(3, 1, 2))[0].sum().backward()
"""
    result = run_without(["torch.utils.cpp_extension"], code)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("hidden", "code", "extra"),
    [
        (["torch"], "trtrnn.nn", "torch"),
        (["torch"], "trtrnn.ops", "torch"),
        (["onnxscript"], "trtrnn.export.to_onnx(None, (), '')", "torch"),
        (["onnxruntime"], "trtrnn.export.load(sys.argv[1])", "onnxruntime"),
        (
            ["tensorrt", "tensorrt_rtx"],
            "trtrnn.export.build_engine(sys.argv[1], '', shapes=S)",
            "tensorrt-rtx",
        ),
    ],
)
def test_a_missing_extra_gives_the_install_command(exported, hidden, code, extra):
    result = run_without(hidden, f"import trtrnn; S = {exported.shapes}; {code}", exported.path)
    assert f"pip install '.[{extra}]'" in result.stderr.splitlines()[-1]
