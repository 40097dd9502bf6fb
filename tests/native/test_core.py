"""The core refuses bad calls itself, whatever the host has checked."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest

from trtrnn.native import Device, DType, Executor, Plan, TensorType, abi, core

F32, ATTRIBUTES = DType.FLOAT32, (4, 0, 0, 1, 0)


def plan(attributes=ATTRIBUTES, op="SruRecurrence", device=Device.CPU, steps=5, **changes):
    specs = {
        "u": (F32, (steps, 3, 12)),
        "x": (F32, (steps, 3, 4)),
        "entering": (F32, (steps, 3, 4)),
        "v": (F32, (8,)),
        "bias": (F32, (8,)),
    } | changes
    entry = core().ops[op]
    inputs = [specs.get(port.name) and TensorType(*specs[port.name]) for port in entry.inputs]
    return Plan(entry, attributes, inputs, device)


def test_a_plan_gives_the_outputs_types_and_shapes():
    half = {"u": (DType.FLOAT16, (5, 3, 12)), "x": (DType.FLOAT16, (5, 3, 4))}
    assert plan(**half).outputs == [(DType.FLOAT16, (5, 3, 4)), (F32, (3, 4))]


@pytest.mark.parametrize("device", Device)
def test_no_workspace_grows_with_the_length(device):
    for steps in (1, 10**6):
        assert plan(steps=steps, device=device).workspace_bytes == 0
        assert plan(op="SruBackward", steps=steps, device=device).workspace_bytes == 3 * 4 * 4 * 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"u": None}, ValueError, "SruRecurrence: input u is required, got none"),
        ({"x": None}, ValueError, "input x is required"),
        ({"u": (F32, (5, 12))}, ValueError, r"u must have the 3 axes \(time, batch, .*got 2"),
        ({"u": (F32, (1,) * 12)}, ValueError, r"u must have the 3 axes .*got 12"),
        ({"u": (F32, (5, 3, 16))}, ValueError, r"u must be .* = \(5, 3, 12\), got \(5, 3, 16\)"),
        ({"u": (F32, (-5, 3, 12))}, ValueError, r"u has a negative size: \(-5, 3, 12\)"),
        ({"u": (F32, (2**40, 2**40, 12))}, ValueError, "u is too large to index"),
        ({"u": (F32, (0, 2**62, 12))}, ValueError, "u is too large to index"),
        ({"x": (F32, (1, 3, 4))}, ValueError, r"x must be .* = \(5, 3, 4\), got \(1, 3, 4\)"),
        ({"c0": (F32, (2, 4))}, ValueError, r"c0 must be .* = \(3, 4\), got \(2, 4\)"),
        ({"pad": (DType.INT32, (3, 5))}, ValueError, r"pad must be .* = \(5, 3\), got \(3, 5\)"),
        ({"pad": (F32, (5, 3))}, TypeError, "pad must be int32 when u is float32, got float32"),
        ({"v": (DType.FLOAT16, (8,))}, TypeError, "v must be float32 .*got float16"),
        ({"u": (7, (5, 3, 12))}, TypeError, "u must be float32, .*got ONNX type 7"),
        ({"attributes": (0, 0, 0, 1, 0)}, ValueError, "hidden_size must be from 1 to .*got 0"),
        ({"attributes": (4, 3, 0, 1, 0)}, ValueError, "direction must be from 0 to 2, got 3"),
        ({"attributes": (4, 0, (), 1, 0)}, ValueError, "attribute activation is missing"),
        ({"attributes": (4, 0, (0,) * 99, 1, 0)}, ValueError, "at most 1 values, got 99"),
        ({"attributes": (4, 0)}, ValueError, "expected 5 attributes, got 2"),
        ({"device": 9}, ValueError, "device must be TRTRNN_CPU or TRTRNN_CUDA, got 9"),
    ],
)
def test_a_bad_problem_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        plan(**change)


def test_a_gradient_that_is_missing_and_cannot_be_zero_is_refused_by_the_plan():
    with pytest.raises(ValueError, match="input d_y is required"):
        plan(((2,),), "TileBackward", x=(F32, (3,)))


@pytest.mark.parametrize(
    ("first", "workspace", "message"),
    [
        (None, 0, "the address of u is null"),
        (2, 0, "the address of u must be a multiple of 4"),
        (0, None, "the workspace must have 192 bytes, got 0"),
        (0, 4, "the workspace must be aligned to 16 bytes"),
    ],
)
def test_a_bad_address_is_refused(first, workspace, message):
    memory = np.zeros(1024, np.float32)
    first, workspace = (0 if o is None else memory.ctypes.data + o for o in (first, workspace))
    with pytest.raises(ValueError, match=message):
        plan(op="SruBackward").run([first] + [memory.ctypes.data] * 16, workspace, Executor())


def test_null_and_foreign_pointers_are_refused():
    library, error = core().library, abi.Error()
    assert library.trtrnn_plan(None, None, None, None) == 1
    assert library.trtrnn_run(None, None, None, ctypes.c_size_t(0), None, ctypes.byref(error)) == 1
    assert b"null" in error.message
    # A trtrnn_node is as large as three pointers, and starts with its op.
    foreign = abi.Op()
    node = (ctypes.c_void_p * 3)(ctypes.addressof(foreign))
    assert library.trtrnn_shape_rules(node, None, 0, ctypes.byref(error)) == 1
    assert error.message == b"trtrnn: op must come from trtrnn_op_at"
    assert not library.trtrnn_op_at(-1)


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


RUN_A_PLAN = """
import numpy as np
from tests.native.test_core import Device, Executor, plan
memory = np.zeros(1024, np.float32)
plan(device=Device.{}).run([memory.ctypes.data] * 11, 0, Executor())
"""


def test_cuda_without_a_gpu_is_an_error_and_no_crash():
    result = run_python(RUN_A_PLAN.format("CUDA"), CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    assert "RuntimeError: SruRecurrence: " in result.stderr
    assert "CUDA" in result.stderr.splitlines()[-1]


def test_an_unknown_cpu_level_is_named():
    result = run_python(RUN_A_PLAN.format("CPU"), TRTRNN_CPU_LEVEL="sse9")
    assert "TRTRNN_CPU_LEVEL must be avx512, avx2 or baseline, got 'sse9'" in result.stderr
