"""The aarch64 kernels pass the tests of values that every other build of the kernels must pass.

Those tests take the fixture `backend` or `build`, which here sends each op to an emulated CPU.
"""

import inspect

import pytest
import torch

from tests import test_op_table
from tests.arm.qemu import Machine
from tests.cell import test_scan
from tests.native import test_layers, test_programs
from tests.ops import test_dense, test_forget_mult, test_recurrences, test_sru_kernels, test_tile
from tests.ops.test_forget_mult import long_sequence  # noqa: F401 (this is a fixture)
from tests.support.compare import DTYPES
from trtrnn.native import DType, core
from trtrnn.ops import forget_mult
from trtrnn.ops.launcher import launch

# The first is the Raspberry Pi 4's, which has no dot products. The second is the Raspberry Pi 5's.
CPUS = ["cortex-a72", "cortex-a76"]
MODULES = [
    test_op_table,
    test_layers,
    test_programs,
    test_dense,
    test_forget_mult,
    test_recurrences,
    test_sru_kernels,
    test_tile,
]

pytestmark = pytest.mark.arm


@pytest.fixture(
    scope="module", params=[pytest.param(cpu, marks=pytest.mark.xdist_group(cpu)) for cpu in CPUS]
)
def machine(request):
    with Machine(request.param) as started:
        yield started


@pytest.fixture
def backend(machine, monkeypatch):
    machine.install(monkeypatch)
    return "cpu"


@pytest.fixture(params=["unpacked", "packed"])
def build(request, machine, monkeypatch):
    machine.install(monkeypatch, packs=request.param == "packed")


globals().update(
    (f"{module.__name__.rpartition('.')[2]}_{name.removeprefix('test_')}", test)
    for module in MODULES
    for name, test in inspect.getmembers(module, inspect.isfunction)
    if name.startswith("test_") and {"backend", "build"} & inspect.signature(test).parameters.keys()
)


@test_op_table.each_node
def test_every_node_with_each_attribute_matches_its_fallback(build, node):
    for case in test_op_table.cases_of(node):
        outputs = launch(node, test_op_table.tensors(case), case.attributes)
        test_op_table.assert_outputs(case, outputs)


@test_scan.each_cell
def test_a_cell_trains_as_its_loop_does(backend, kind):
    test_scan.check(*test_scan.problem(kind, 4, 19))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sequences_in_slots_match_the_reference(backend, dtype):
    for problem in test_programs.random_problems()[:10]:
        *data, constants, h0 = test_programs.slot_inputs(problem)
        state = torch.promote_types(dtype, torch.float32)
        inputs = [x if x is None else x.to(dtype) for x in data]
        inputs += [x if x is None else x.to(state) for x in (constants, h0)]
        *ys, h = launch("CellSequences", inputs, problem.attributes)
        problem.check([torch.cat(ys, -1), h], 2e-5 if dtype == torch.float64 else None)


@pytest.mark.parametrize("name", ["lstm", "gated unit"])
def test_threads_share_a_program(backend, any_thread_count, name):
    for problem in test_programs.cell_problems(name)[1:3]:
        problem.check_recurrence()


def test_threads_share_a_layer(backend, any_thread_count):
    layer = test_layers.dense("LSTM", 40, 260, DType.INT8)
    test_layers.assert_right(layer, inputs := layer.inputs(20, 1), test_layers.run(layer, inputs))


def test_denormals_are_flushed(backend):
    x = torch.tensor([[[1e-37, 1e-39]]])
    assert forget_mult(x, torch.ones_like(x)).tolist() == [[[x[0, 0, 0].item(), 0]]]


def test_the_tests_above_ran_every_op_in_every_type(machine):
    wanted = {
        (op.name, dtype)
        for op in core().ops.values()
        for dtype in ([torch.float32] if op.is_layer else DTYPES)
    }
    assert wanted - machine.served == set()
