"""On a GPU, `scan` and its programs give the results of a plain loop in float64 on the CPU."""

import copy
from functools import partial

import pytest
import torch

from tests.benchmarks.dense import Replayed
from tests.cell import cells
from tests.cell.loops import eager_loop, tensors_of
from tests.loops import forms
from tests.loops.compare import results_of
from tests.simt.emulator import Emulator
from tests.simt.test_program_schedules import COLUMNS, ROWS, STEPWISE, random_problems
from tests.support.compare import DTYPES, TOLERANCE, assert_close
from trtrnn import convert, loops_of
from trtrnn.ops import launcher, record_schedules, scan

pytestmark = pytest.mark.gpu


class Leaky(cells.Cell):
    """An elementwise cell with two gates and a bias. Unlike a spike, it forgives rounding."""

    gates = 2
    start = cells.TwoProducts.start

    def __init__(self, hidden):
        super().__init__(hidden)
        self.bias = torch.nn.Parameter(torch.randn(2 * hidden))

    def forward(self, h, x):
        gate, candidate = (x + self.bias).chunk(2, -1)
        h = torch.lerp(h, candidate.tanh(), gate.sigmoid())
        return h, h


# Each has a cell, its hidden size on a GPU and on the emulator, and the schedule of both passes.
CASES = {
    "elementwise": (Leaky, 300, 9, COLUMNS),
    "norm lstm": (cells.NormLstm, 48, 9, ROWS),
    "large norm lstm": (cells.NormLstm, 520, 9, STEPWISE),
    "joined": (cells.Joined, 48, 9, ROWS),
    "selective": (cells.Selective, 24, 3, ROWS),
    "wide selective": (cells.Selective, 520, 3, ROWS),
}


@pytest.fixture(params=CASES)
def case(request, gpu, emulated, monkeypatch):
    """Return a cell on the CPU, its input and its schedule."""
    kind, hidden, small, schedule = CASES[request.param]
    if emulated and hidden > 500:  # A small GPU makes a small cell count as large.
        Emulator(shared_bytes=32).install(monkeypatch)
    cell = kind(small if emulated else hidden)
    return cell, torch.randn(*((3, 2) if emulated else (9, 19)), cell.input_size), schedule


def results(run, cell, x, **options):
    """Return the final states, the outputs and, unless autograd is off, the gradients."""
    x = x.detach().requires_grad_()
    found = tensors_of(run(cell, cell.start(x), x, **options))
    if not torch.is_grad_enabled():
        return found
    # Eighths are exact in every type.
    weights = [(torch.arange(y.numel()) % 17 - 8).view(y.shape).to(y) / 8 for y in found]
    return [*found, *torch.autograd.grad(found, [x, *cell.parameters()], weights)]


def assert_matches_the_loop(case, gpu, dtype, **options):
    cell, x, schedule = case
    cell, x = cell.to(gpu, dtype), x.to(gpu, dtype)
    expected = results(eager_loop, copy.deepcopy(cell).cpu().double(), x.cpu().double(), **options)
    with record_schedules() as calls:
        trained = results(scan, cell, x, **options)
        with torch.no_grad():
            inferred = results(scan, cell, x, **options)
    for actual in (trained, inferred):
        for index, pair in enumerate(zip(actual, expected, strict=actual is trained)):
            assert_close(*pair, 10 * TOLERANCE[dtype], f"result {index}")
    assert [call.schedule for call in calls] == [schedule] * 3


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_cell_and_its_gradients_match_the_loop(case, gpu, dtype):
    assert_matches_the_loop(case, gpu, dtype)


def test_lengths_and_resets_match_the_loop_in_reverse_in_float64(case, gpu):
    steps, batch, _ = case[1].shape
    masks = {"lengths": steps - torch.arange(batch) % steps, "resets": case[1][..., 0] > 0.5}
    assert_matches_the_loop(case, gpu, torch.float64, reverse=True, **masks)


@torch.no_grad()
def test_a_cuda_graph_replays_a_scan_on_new_inputs(case, gpu):
    cell, x = case[0].to(gpu), case[1].to(gpu)
    replayed = Replayed(partial(scan, cell, cell.start(x), x))
    x.normal_()
    assert_close(replayed()[1], eager_loop(cell, cell.start(x), x)[1], 1e-3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_programs_match_the_reference(gpu, emulated, dtype):
    for problem in random_problems()[:: 10 if emulated else 1]:
        inputs = [None if t is None else t.to(gpu) for t in problem.tensors(dtype)]
        problem.check(launcher.launch("CellRecurrence", inputs, problem.attributes))


@pytest.mark.parametrize(
    "form",
    [forms.assigning_steps, forms.layers_in_one_loop, forms.masked_by_lengths, forms.lstm_cell],
    ids=lambda form: form.__name__,
)
def test_a_lifted_loop_matches_its_python(form, gpu):
    model, x = forms.Parts(form).double(), torch.randn(3, 9, 4, dtype=torch.float64)
    converted = convert(copy.deepcopy(model).to(gpu), example=x[:2, :4].to(gpu))
    assert [loop.reason for loop in loops_of(converted)] == [None]
    with record_schedules() as calls:
        found = results_of(converted, x.to(gpu))
    assert {call.schedule for call in calls} - {"cpu"}
    torch.testing.assert_close(found, results_of(model, x), check_device=False)
