"""Each GPU schedule of a program gives the reference's results."""

import functools
import itertools

import numpy as np
import pytest
import torch

from tests.native import test_programs as on_cpu
from tests.native.test_programs import Problem
from tests.simt.emulator import Emulator
from tests.support import programs
from tests.support.compare import DTYPES
from tests.support.programs import apply, given, number, piece, random_program
from trtrnn.cell.program import Matrix, Op, Program, View, instruction
from trtrnn.ops import launcher, record_schedules

pytestmark = pytest.mark.usefixtures("poisoned_memory")

COLUMNS, ROWS, STEPWISE = "program_columns", "program_rows", "program_stepwise"
# The less shared memory a GPU has, the sooner frames go to the workspace and products are large.
GPUS = {
    "usual": ({}, {COLUMNS, ROWS}),
    "one multiprocessor": ({"multiprocessors": 1}, {COLUMNS, ROWS}),
    "little memory": ({"shared_bytes": 32}, {ROWS, STEPWISE}),
}
each_gpu = pytest.mark.parametrize("gpu", GPUS)


def emulate(monkeypatch, gpu="usual"):
    return Emulator(**GPUS[gpu][0]).install(monkeypatch)


def checked_schedule(problem, dtype=torch.float32):
    """Check a problem's results, and return the schedule that gave them."""
    with record_schedules() as calls:
        problem.check_recurrence(dtype)
    return calls[0].schedule


def gated_program(seed, width=5):
    """Return a random elementwise program on whole gates and on scalars.

    With an odd seed, some views straddle two gates or broadcast one element of a gate.
    """
    random = np.random.default_rng(seed)

    def pick(choices):
        return choices[random.integers(len(choices))]

    def view(size):
        value = pick([value for value in values if value.width >= size or value.width == 1])
        if seed % 2 and random.random() < 0.05:
            stride = pick([0, int(value.width > 1)])
            return View(value, pick(range(value.width - (size - 1) * stride)), 1, size, 0, stride)
        if size == 1 or value.width == 1:
            return View(pick([value for value in values if value.width == 1]), 0, 1, size, 0, 0)
        return piece(value, pick(range(0, value.width - size + 1, width)), size)

    def add(size):
        op = pick([Op.SIGMOID, Op.SUB, Op.MAXIMUM, Op.MUL_ADD, Op.JOIN])
        if op == Op.JOIN:
            views = [view(min(size, width)) for _ in range(max(size // width, 1))]
        else:
            views = [view(size) for _ in range(op.arity)]
        values.append(apply(Op.TANH, instruction(op, *views)))
        return values[-1]

    sizes = 1, width, width, 2 * width, 3 * width
    sequences, states, constants = (tuple(given(pick(sizes)) for _ in range(2)) for _ in range(3))
    values = [*sequences, *states, *constants, number(0.5)]
    outputs = tuple(add(pick(sizes)) for _ in range(4))[1:]
    next_states = tuple(add(state.width) for state in states)
    return Program(sequences, states, constants, (), next_states, outputs)


@functools.cache
def random_problems():
    shapes = itertools.cycle([(3, 2), (1, 1), (2, 5), (2, 1), (2, 3)])
    mixed = [random_program(seed, sizes=(1, 1, 2, 3, 5, 8, 17)) for seed in range(40)]
    made = itertools.chain(enumerate(mixed), ((seed, gated_program(seed)) for seed in range(30)))
    return [Problem(program, *next(shapes), seed) for seed, program in made]


def test_the_random_programs_have_every_op():
    found = {value.op for problem in random_problems() for value in problem.program.instructions}
    assert found == {op for op in Op if op >= 0}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_gpu
def test_each_schedule_matches_the_reference_on_random_programs(monkeypatch, gpu, dtype):
    emulate(monkeypatch, gpu)
    assert {checked_schedule(problem, dtype) for problem in random_problems()} == GPUS[gpu][1]


def block_product(lines, matrix):
    """Return a cell that multiplies this many lines of its state by each block of a matrix."""
    h = given(matrix.blocks * lines * matrix.inputs)
    y = programs.product(apply(Op.ADD, h, x := given(1)), matrix)
    return Program((x,), (h,), (), (matrix,), (apply(Op.SIN, h),), (y,))


def chain(length):
    x, h = given(3), given(3)
    end = functools.reduce(lambda value, _: apply(Op.SUB, x, value), range(length), h)
    return Program((x,), (h,), (), (), (end,), (end,))


def across_columns(stride):
    """Return an elementwise cell whose output takes elements this far apart from a wider value.

    That value lies in the frame where a scalar was before.
    """
    x, h = given(1), given(10)
    next_h = apply(Op.ADD, apply(Op.MUL, h, x), h)
    y = instruction(Op.JOIN, View(apply(Op.EXP, next_h), 0, 1, 5, 0, stride))
    return Program((x,), (h,), (), (), (next_h,), (y,))


# The sizes pass those of a block, of a tile, of the tile's depth and of one upload.
CELLS = {
    "many columns": (programs.leaky_sum(70), 3, "usual", COLUMNS),
    "long code": (chain(121), 2, "usual", COLUMNS),
    "own column": (across_columns(1), 2, "usual", COLUMNS),
    "first column": (across_columns(0), 2, "usual", ROWS),
    "every other column": (across_columns(2), 2, "usual", ROWS),
    "lstm": (programs.lstm(5, 35), 2, "usual", ROWS),
    "four rows in a block": (programs.gated_unit(5, 18), 7, "one multiprocessor", ROWS),
    "frames in the workspace": (programs.selective_scan(270, 16), 2, "usual", ROWS),
    "large lstm": (programs.lstm(3, 260), 1, "usual", STEPWISE),
    "many rows": (programs.gated_unit(5, 18), 19, "little memory", STEPWISE),
    "blocks": (block_product(3, Matrix(2, 7, 18)), 6, "little memory", STEPWISE),
    "transposed": (block_product(3, Matrix(2, 270, 18, True)), 2, "little memory", STEPWISE),
}


@pytest.mark.parametrize(("program", "batch", "gpu", "schedule"), CELLS.values(), ids=CELLS)
def test_a_cells_schedule_matches_the_reference(monkeypatch, program, batch, gpu, schedule):
    emulate(monkeypatch, gpu)
    assert checked_schedule(Problem(program, 2, batch)) == schedule


@pytest.mark.parametrize("name", ["many columns", "lstm", "many rows"])
def test_without_steps_or_rows_the_states_pass_through(monkeypatch, name):
    program, _, gpu, schedule = CELLS[name]
    emulate(monkeypatch, gpu)
    assert checked_schedule(Problem(program, 0, 3)) == schedule
    assert checked_schedule(Problem(program, 3, 0)) == "none"


def test_stepwise_launches_twice_for_each_step_of_a_cell_with_one_large_product(monkeypatch):
    emulator = Emulator(shared_bytes=256).install(monkeypatch)
    emulator.streams[0] = 7
    Problem(programs.lstm(2, 10), 3, 1).check_recurrence()
    kernels = ["program_upload", *[ROWS, "program_product"] * 3, ROWS]
    assert emulator.launches() == [(0, 7, kernel) for kernel in kernels]


@each_gpu
def test_sequences_matrices_and_outputs_may_come_in_slots(monkeypatch, gpu):
    emulate(monkeypatch, gpu)
    for problem in [Problem(on_cpu.many_items(), 2, 3), *random_problems()[::5]]:
        *ys, h = launcher.launch("CellSequences", on_cpu.slot_inputs(problem), problem.attributes)
        problem.check([torch.cat(ys, -1), h])


def overwriting(kind, width=70):
    """Return a program whose two outputs are as wide as its two sequences."""
    first, second, h = given(width), given(1 if kind == "scalar" else width), given(width)
    matrices = (Matrix(1, width, width),) if kind == "product" else ()
    next_h = apply(Op.MUL_ADD, first, second, programs.product(h, *matrices) if matrices else h)
    outputs = next_h, apply(Op.EXP, second if kind == "scalar" else first)
    return Program((first, second), (h,), (), matrices, (next_h,), outputs)


@pytest.mark.parametrize(
    ("kind", "gpu", "schedule"),
    [
        ("elementwise", "usual", COLUMNS),
        # One thread would overwrite the scalar before another has read it.
        ("scalar", "usual", ROWS),
        ("product", "usual", ROWS),
        ("product", "little memory", STEPWISE),
    ],
)
def test_an_output_may_overwrite_a_sequence(monkeypatch, kind, gpu, schedule):
    emulate(monkeypatch, gpu)
    problem = Problem(overwriting(kind), 3, 2)
    inputs = on_cpu.slot_inputs(problem)
    with record_schedules() as calls:
        *_, h = launcher.launch_unchecked(
            "CellSequences", inputs, problem.attributes, dict(enumerate(inputs[:2]))
        )
    problem.check([torch.cat(inputs[:2], -1), h])
    assert calls[0].schedule == schedule


def test_joined_outputs_may_overwrite_joined_sequences_in_another_order(monkeypatch):
    emulate(monkeypatch)
    first, second, h = given(3), given(70), given(1)
    problem = Problem(Program((first, second), (h,), (), (), (number(0.0),), (second, first)), 2, 2)
    inputs = problem.tensors()
    given_y = {0: inputs[0]}
    problem.check(launcher.launch_unchecked("CellRecurrence", inputs, problem.attributes, given_y))


def test_special_values_and_roundings_are_the_cpus(monkeypatch):
    emulate(monkeypatch)
    on_cpu.test_infinities_and_nans_pass_through_arithmetic_and_reductions(None, torch.float32)
    on_cpu.test_functions_are_right_over_their_whole_range(None, torch.float32, 5e-7)
