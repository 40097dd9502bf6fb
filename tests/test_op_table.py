"""Every node of the op table, with each value of each attribute, on every backend and host.

The cases come from the table's ranges and shape rules, so a new op is tested here with no change.
Expected outputs are those of its fallback function in float64 NumPy, which shares no code with the
kernels. Expected gradients are finite differences.
"""

import functools
import re

import numpy as np
import pytest
import torch

import trtrnn.ops  # noqa: F401 (this defines torch.ops.trtrnn)
from tests.simt.emulator import emulated_core
from tests.support.compare import CONSTANT, as_list, assert_close
from tests.support.op_table import configurations
from tests.support.plugin import enqueue
from trtrnn.export.graph.storage import save
from trtrnn.export.runtime.loading import load
from trtrnn.export.runtime.tensorrt.builder import build_engine
from trtrnn.export.tools.doctor.cases import as_model, is_in_int8, make_case
from trtrnn.export.tools.doctor.check import expected_outputs
from trtrnn.native import DType, core
from trtrnn.ops.launcher import launch

each_node = pytest.mark.parametrize("node", core().nodes)
each_plugin = pytest.mark.parametrize("node", core().plugins)


@functools.cache
def cases_of(node, dtype=DType.FLOAT32):
    op, random = core().nodes[node], np.random.default_rng(0)
    return [
        make_case(f"{node}{index}", op, attributes, dtype, random, width=5)
        for index, (_, attributes) in enumerate(configurations(op))
    ]


@functools.cache
def expected(node):
    return expected_outputs(cases_of(node))


def tensors(case, device="cpu"):
    return [torch.tensor(array, device=device) for array in case.inputs.values()]


def assert_outputs(case, outputs):
    for name, output in zip(case.outputs, outputs, strict=True):
        assert_close(output, expected(case.op.name)[name], name=f"{name} at {case.attributes}")


@each_plugin
def test_the_kernels_match_the_fallback(backend, node):
    for case in cases_of(node):
        assert_outputs(case, launch(node, tensors(case, backend), case.attributes))


def train(case, *inputs):
    """Call the node's training op, and return the node's outputs."""
    name = re.sub(r"\B([A-Z])", r"_\1", case.op.name.replace("Recurrence", "Training")).lower()
    outputs = getattr(torch.ops.trtrnn, name)(*inputs, *case.attributes)
    return tuple(as_list(outputs)[: len(case.outputs)])


def is_read(case, index):
    """Tell whether the output depends on an input. One that is not read has no gradient."""
    changed = tensors(case)
    changed[index] += 1
    return not torch.equal(train(case, *changed)[0], train(case, *tensors(case))[0])


# A program's backward pass is another program, which the tracer makes.
@pytest.mark.parametrize("node", [name for name in core().plugins if name != "CellRecurrence"])
def test_the_gradients_match_finite_differences(backend, node):
    for case in cases_of(node, DType.FLOAT64):
        inputs = tensors(case, backend)
        for i, (x, port) in enumerate(zip(inputs, case.op.inputs, strict=True)):
            x.requires_grad_(
                x.is_floating_point() and port.name not in CONSTANT and is_read(case, i)
            )
        run = functools.partial(train, case)
        assert torch.autograd.gradcheck(run, inputs, fast_mode=True, check_undefined_grad=False)


@each_plugin
def test_the_tensorrt_plugin_matches_the_fallback_in_the_emulator(node):
    op = emulated_core("plain").ops[node]
    for case in cases_of(node):
        assert_outputs(case, enqueue(op, case.attributes, tensors(case), 0))


@each_node
def test_onnx_runtime_runs_it_and_tensorrt_builds_it(tmp_path, node):
    cases = cases_of(node)
    save(as_model(cases), path := tmp_path / "model.onnx")
    inputs = {name: array for case in cases for name, array in case.inputs.items()}
    for native in (True, False):
        outputs = load(path, native=native).run(inputs)
        for case in cases:
            assert_outputs(case, map(outputs.get, case.outputs))
    if core().nodes[node].is_layer:  # TensorRT takes int8 weights only as constants.
        save(as_model(cases := [case for case in cases if not is_in_int8(case)]), path)
    assert len(build_engine(path, tmp_path / "model.engine").plugin_layers) == len(cases)
