"""The CPU's interpreter gives the reference's results, for any program and any division of work."""

import dataclasses
import functools
import itertools
from ctypes import CFUNCTYPE, c_int32, c_size_t, c_void_p, cast

import numpy as np
import pytest
import torch

from tests.native import handles
from tests.support import programs
from tests.support.backends import CPU_LEVELS, running_on, runs_here
from tests.support.compare import DTYPES, assert_close
from tests.support.programs import apply, given, number, random_arrays, random_program
from trtrnn.cell import reference
from trtrnn.cell.encoding import encode
from trtrnn.cell.program import Matrix, Op, Program, View, instruction
from trtrnn.native import WEIGHT_TYPES, Device, DType, Executor, Plan, TensorType, core
from trtrnn.ops import launcher

SLOTS = 6
# These sizes give products that threads share, and int8 matrices that stay in int8.
LARGE = {"sizes": (1, 2, 3, 70, 130, 260), "ops": (Op.PRODUCT, Op.PRODUCT, Op.JOIN, Op.ADD)}
CELLS = {
    "lstm": programs.lstm(40, 200),
    "small lstm": programs.lstm(70, 35),
    "gated unit": programs.gated_unit(70, 270),
    "leaky sum": programs.leaky_sum(300),
    "selective scan": programs.selective_scan(67, 16),
}


@pytest.fixture(params=[*CPU_LEVELS, "sixteen-lanes"])
def build(request):
    if not runs_here(request.param):
        pytest.skip(f"this CPU lacks {request.param}")
    with running_on(request.param):
        yield


@dataclasses.dataclass(frozen=True)
class Problem:
    program: Program
    steps: int
    batch: int
    seed: int = 0

    @functools.cached_property
    def attributes(self):
        return encode(self.program), self.seed % 2

    @functools.cached_property
    def arrays(self):
        shared = self.seed % 3 == 1
        return random_arrays(self.program, self.steps, self.batch, self.seed, shared=shared)

    @functools.cached_property
    def expected(self):
        return [
            *map(torch.tensor, reference.run(self.program, *self.arrays, reverse=self.seed % 2))
        ]

    def tensors(self, dtype=torch.float32):
        state = torch.promote_types(dtype, torch.float32)
        return list(map(tensor_or_none, self.arrays, (dtype, dtype, state, state)))

    def check(self, outputs, tolerance=None):
        for name, actual, expected in zip("yh", outputs, self.expected, strict=True):
            assert_close(actual, expected, tolerance, f"{name} at seed {self.seed}")

    def check_recurrence(self, dtype=torch.float32):
        self.check(launcher.launch("CellRecurrence", self.tensors(dtype), self.attributes))


def tensor_or_none(array, dtype=torch.float32):
    return torch.tensor(array, dtype=dtype) if array.shape[-1] else None


@functools.cache
def random_problems():
    shapes = itertools.cycle([(3, 2), (1, 1), (4, 7), (2, 1), (5, 1), (7, 30), (1, 3)])
    return [Problem(random_program(seed), *next(shapes), seed) for seed in range(150)]


@functools.cache
def large_problems():
    shapes = itertools.cycle([(9, 1), (4, 3), (2, 1)])
    return [
        Problem(random_program(seed, length=8, **LARGE), *next(shapes), seed) for seed in range(20)
    ]


@functools.cache
def cell_problems(name):
    shapes = [(1, 1), (101, 1), (35, 3), (8, 13), (2, 101)]
    return [Problem(CELLS[name], *shape, seed) for seed, shape in enumerate(shapes)]


def test_the_random_programs_have_every_op():
    found = {value.op for problem in random_problems() for value in problem.program.instructions}
    assert found == {op for op in Op if op >= 0}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_programs_match_the_reference(build, dtype):
    for problem in random_problems():
        problem.check_recurrence(dtype)


def test_the_example_is_pytorchs_lstm():
    problem, module = Problem(programs.lstm(5, 7), 4, 3), torch.nn.LSTM(5, 7)
    x, _, _, h0 = problem.tensors()
    weight_ih, weight_hh, bias_ih, bias_hh = (p.detach() for p in module.parameters())
    inputs = x, torch.cat([weight_ih.ravel(), weight_hh.ravel()]), (bias_ih + bias_hh)[None], h0
    y, _ = launcher.launch("CellRecurrence", inputs, problem.attributes)
    assert_close(y, module(x, h0[None].chunk(2, -1))[0])


@pytest.mark.parametrize("name", CELLS)
def test_threads_divide_a_cells_rows_steps_and_products(any_thread_count, poisoned_memory, name):
    for problem in cell_problems(name):
        problem.check_recurrence()


def test_threads_share_the_products_of_random_programs(any_thread_count, poisoned_memory):
    for problem in large_problems():
        problem.check_recurrence()
        problem.check_recurrence(torch.float64)


@pytest.mark.parametrize("shape", [(0, 3), (4, 0), (0, 0)])
def test_without_steps_or_rows_the_states_pass_through(poisoned_memory, shape):
    Problem(CELLS["gated unit"], *shape).check_recurrence()


def plan_for(name, attributes, tensors):
    op = core().ops[name]
    types = [
        None if t is None else TensorType(launcher.core_type(op, 0, t.dtype), t.shape)
        for t in tensors
    ]
    return Plan(op, attributes, types, Device.CPU)


def run_plan(plan, tensors, executor=None):
    workspace = torch.full([plan.workspace_bytes], 255, dtype=torch.uint8)
    addresses = [0 if t is None else t.data_ptr() for t in tensors]
    plan.run(addresses, workspace.data_ptr(), executor or Executor())


def empty_outputs(plan):
    return [
        torch.full(t.shape, torch.nan, dtype=launcher.TORCH_TYPES[t.dtype]) for t in plan.outputs
    ]


@pytest.mark.parametrize("name", ["lstm", "small lstm"])
def test_a_pool_that_runs_one_task_at_a_time_finishes_the_shared_work(name):
    counts = []

    @CFUNCTYPE(c_int32, c_void_p, c_int32, CFUNCTYPE(None, c_void_p, c_size_t), c_void_p, c_size_t)
    def last_first(_pool, _threads, task, closure, count):
        counts.append(count)
        for index in reversed(range(count)):
            task(closure, index)
        return 0

    problem = cell_problems(name)[1]
    plan = plan_for("CellRecurrence", problem.attributes, inputs := problem.tensors())
    executor = Executor(parallel_for=cast(last_first, c_void_p), threads=4)
    run_plan(plan, inputs + (outputs := empty_outputs(plan)), executor)
    problem.check(outputs)
    assert problem.batch == 1
    assert counts[-1] == 4


def packed_plan(name, attributes, inputs):
    plan = plan_for(name, attributes, inputs)
    addresses = (c_void_p * len(inputs))(*(None if t is None else t.data_ptr() for t in inputs))
    handles.call("handle_pack", plan._handle.pointer, addresses, len(inputs))
    return plan


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_packed_weights_replace_the_given_ones(dtype):
    for problem in [*random_problems()[:20], *cell_problems("gated unit")[:2]]:
        x, weight, constants, h0 = inputs = problem.tensors(dtype)
        plan = packed_plan("CellRecurrence", problem.attributes, inputs)
        spoiled = None if weight is None else weight * torch.nan
        run_plan(plan, [x, spoiled, constants, h0, *(outputs := empty_outputs(plan))])
        problem.check(outputs)


def layer_inputs(problem, weights):
    """Return a layer's inputs, with weights that stand exactly for the problem's."""
    x, weight, constants, h0 = problem.tensors()
    if weight is None or weights != DType.INT8:
        narrowed = None if weight is None else weight.to(launcher.TORCH_TYPES[weights])
        return x, narrowed, None, constants, h0
    whole, scales = [], []
    matrices = problem.program.matrices
    for matrix, flat in zip(matrices, weight.split([m.size for m in matrices]), strict=True):
        # Neighbouring outputs have different scales, all of which leave the weights whole.
        step = 1 / 32 / 2 ** (matrix.inputs.bit_length() // 2)
        scale = step / torch.randint(1, 4, (matrix.blocks, matrix.outputs))
        whole.append((flat.view(matrix.shape) / scale.unsqueeze(2 - matrix.transposed)).round())
        scales.append(scale)
    weight, scale = (torch.cat([part.ravel() for part in parts]) for parts in (whole, scales))
    return x, weight.to(torch.int8), scale, constants, h0


@pytest.mark.parametrize("weights", WEIGHT_TYPES, ids=lambda dtype: dtype.name)
def test_a_layer_matches_the_reference_with_each_weight_type(build, weights):
    for problem in [*random_problems()[:30], *large_problems()[:9], cell_problems("gated unit")[2]]:
        attributes = *problem.attributes, WEIGHT_TYPES.index(weights)
        outputs = launcher.launch("CellLayer", layer_inputs(problem, weights), attributes)
        # Only a large int8 matrix rounds its activations.
        is_large = any(matrix.size > 8192 for matrix in problem.program.matrices)
        problem.check(outputs, 3e-2 if weights == DType.INT8 and is_large else None)


def in_slots(joined, sizes):
    """Split the last axis into CellSequences's slots."""
    sizes = [*sizes[: SLOTS - 1], *([sum(sizes[SLOTS - 1 :])] if len(sizes) >= SLOTS else [])]
    parts = [part.contiguous() for part in joined.split(sizes, -1)] if sizes else []
    return parts + [None] * (SLOTS - len(parts))


def slot_inputs(problem):
    x, weight, constants, h0 = problem.tensors()
    sequences = in_slots(x, [value.width for value in problem.program.sequences])
    return [
        *sequences,
        *in_slots(weight, [m.size for m in problem.program.matrices]),
        constants,
        h0,
    ]


def many_items():
    sequences, h = tuple(given(width) for width in range(1, 9)), given(3)
    matrices = tuple(Matrix(1, x.width, 3) for x in sequences)
    terms = tuple(map(programs.product, sequences, matrices))
    total = functools.reduce(functools.partial(apply, Op.ADD), terms, h)
    return Program(sequences, (h,), (), matrices, (total,), (h, *sequences[::-1], total))


def test_sequences_matrices_and_outputs_may_come_in_slots(poisoned_memory):
    for problem in [Problem(many_items(), 4, 3), *random_problems()[:40]]:
        *ys, h = launcher.launch("CellSequences", slot_inputs(problem), problem.attributes)
        problem.check([torch.cat(ys, -1), h])
        assert ys[0].shape[-1] == problem.program.outputs[0].width


@pytest.mark.parametrize("width", [5, 270])
def test_an_output_may_overwrite_a_sequence(any_thread_count, width):
    # The first output is ready before the loop, and the sequence under it is read only after it.
    late, early, h = given(width), given(width), given(width)
    matrices = into, inside, out = tuple(Matrix(1, width, width) for _ in range(3))
    first = programs.product(early, into)
    next_h = apply(Op.TANH, apply(Op.ADD, first, programs.product(h, inside)))
    second = apply(Op.MUL, programs.product(next_h, out), late)
    with_phases = Program((late, early), (h,), (), matrices, (next_h,), (first, second))
    crossed = Program(
        (late, early), (h,), (), matrices[1:2], (programs.product(h, inside),), (early, late)
    )
    for program in (with_phases, crossed):
        problem = Problem(program, 100, 1)
        plan = plan_for("CellSequences", problem.attributes, inputs := slot_inputs(problem))
        *ys, final = *inputs[:2], *empty_outputs(plan)[2:]
        run_plan(plan, [*inputs, *ys, final], launcher._openmp(torch.get_num_threads()))
        problem.check([torch.cat(ys, -1), final])


def test_the_workspace_grows_with_the_batch_and_stops_growing_with_the_length():
    def size(steps, batch):
        x, *rest = Problem(CELLS["gated unit"], 1, 1).tensors()
        attributes = encode(CELLS["gated unit"]), 0
        return plan_for("CellRecurrence", attributes, [x.expand(steps, batch, -1), *rest])

    lengths, batches = (0, 1, 2, 3, 50, 96, 10**6), (0, 1, 2, 8, 9, 47, 49, 96, 97, 129)
    sizes = np.array([[size(t, b).workspace_bytes for b in batches] for t in lengths])
    assert (np.diff(sizes, axis=0) >= 0).all()
    assert (np.diff(sizes, axis=1) >= 0).all()
    assert (sizes[-1] == sizes[-2]).all()


def results_of(make, operands, dtype):
    """Return what the kernel and the reference make of one row of operands."""
    sequences, state = tuple(given(len(operand)) for operand in operands), given(1)
    program = Program(sequences, (state,), (), (), (number(0.0),), (make(*sequences),))
    x, h0 = torch.tensor(np.concatenate(operands), dtype=dtype)[None, None], np.zeros((1, 1))
    inputs = x, None, None, torch.tensor(h0, dtype=dtype)
    y, _ = launcher.launch("CellRecurrence", inputs, (encode(program), 0))
    expected, _ = reference.run(program, x.numpy(), np.zeros(0), np.zeros((1, 0)), h0)
    return y.numpy().ravel(), torch.tensor(expected).to(dtype).numpy().ravel()


SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.5, np.inf, -np.inf, np.nan]
_SIZES = np.concatenate([np.geomspace(1e-30, 1e30, 600), np.linspace(0, 100, 4001), [2**23 - 0.5]])
WHOLE_RANGE = np.concatenate([SPECIAL, _SIZES, -_SIZES])


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 5e-7), (torch.float64, 1e-15)])
def test_functions_are_right_over_their_whole_range(build, dtype, error):
    for op in [op for op in Op if op.is_elementwise and op.arity == 1]:
        actual, expected = results_of(functools.partial(apply, op), [WHOLE_RANGE], dtype)
        # Results near the least normal number may be flushed. A tiny sigmoid is not as exact.
        floor = error / 10 if op == Op.SIGMOID else 2 * torch.finfo(dtype).tiny
        np.testing.assert_allclose(actual, expected, rtol=error, atol=floor, err_msg=op.name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_infinities_and_nans_pass_through_arithmetic_and_reductions(build, dtype):
    for op in [op for op in Op if op.arity > 1]:
        operands = np.array(list(itertools.product(SPECIAL, repeat=op.arity))).T
        actual, expected = results_of(functools.partial(apply, op), operands, dtype)
        np.testing.assert_allclose(actual, expected, rtol=1e-7, err_msg=op.name)

    lines = np.full((len(SPECIAL) * 37, 37), -3.0)
    lines[range(len(lines)), np.arange(len(lines)) % 37] = np.repeat(SPECIAL, 37)
    layouts = {(37, 1): lines, (1, len(lines)): lines.T, (74, 2): lines.repeat(2)}
    for op, (strides, stored) in itertools.product([Op.SUM, Op.MAX], layouts.items()):

        def reduce(x, op=op, strides=strides):
            return instruction(op, View(x, 0, *lines.shape, *strides))

        np.testing.assert_array_equal(*results_of(reduce, [stored.ravel()], dtype), op.name)


def test_a_multiplication_is_rounded_before_its_addition(build):
    a, b, c = operands = np.random.default_rng(0).normal(size=(3, 100)).astype(np.float32)
    actual, fused = results_of(functools.partial(apply, Op.MUL_ADD), operands, torch.float32)
    np.testing.assert_array_equal(actual, a * b + c)
    assert (actual != fused).any()
