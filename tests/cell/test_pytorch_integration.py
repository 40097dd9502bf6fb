"""`scan` works with autocast, torch.compile, torch.export and fake tensors."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

from tests.cell.cells import Joined, Lstm, Spiking
from tests.cell.loops import eager_loop, random, results_and_gradients
from trtrnn.ops import scan


class Model(nn.Module):
    """Its step is made anew in each call, and reads a cell, the batch size and a row's context."""

    def __init__(self, kind=Joined):
        super().__init__()
        self.cell, self.gain = kind(6).double(), 0.5

    def forward(self, x, lengths, run=scan):
        batch, context = x.shape[1], x.mean(0)

        def step(state, frame):
            frame = frame * torch.linspace(0, 1, frame.shape[1])
            return self.cell(state, self.gain * frame.view(2 * batch, -1).view(batch, -1) + context)

        return run(step, self.cell.start(x), x, lengths=lengths, resets=x[..., 0] > 1, reverse=True)


def assert_same(model, other, steps, batch):
    x = random(steps, batch, model.cell.input_size)
    lengths, leaves = torch.randint(steps + 1, (batch,)), [x, *model.parameters()]
    torch.testing.assert_close(
        results_and_gradients(lambda: other(x, lengths), leaves),
        results_and_gradients(lambda: model(x, lengths, eager_loop), leaves),
    )


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


@pytest.mark.parametrize(("kind", "backend"), [(Joined, "aot_eager"), (Spiking, "eager")])
def test_it_compiles_whole_once_for_all_lengths_and_batches(kind, backend):
    model = Model(kind)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for stance, steps, batch in [("default", 5, 4), ("fail_on_recompile", 9, 7)]:
        with torch.compiler.set_stance(stance):
            assert_same(model, compiled, steps, batch)
    for model.gain in (2.0, 3.0):
        assert_same(model, compiled, 5, 4)


def test_a_compiled_step_that_reads_the_sizes_is_right_at_others():
    def mean(x):
        steps, batch, _ = x.shape
        return scan(lambda h, frame: (h + frame / steps / batch, h), x[0] * 0, x)[0]

    compiled = torch.compile(mean, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in [(5, 4, 2), (6, 4, 2), (6, 3, 2)]:
        x = torch.randn(shape)
        torch.testing.assert_close(compiled(x), x.mean(0) / shape[1])


def test_a_step_that_breaks_the_graph_still_runs_or_is_refused():
    def decayed(x, branches):
        def step(h, frame):
            torch._dynamo.graph_break()
            return h if branches and h.sum() > 0 else 0.5 * h + frame, h

        return scan(step, x[0], x)[0]

    compiled, x = torch.compile(decayed, backend="eager"), torch.ones(2, 1, 1)
    assert compiled(x, False).item() == 1.75
    with pytest.raises(ValueError, match="branches on a tensor"):
        compiled(x, True)


def test_a_refusal_under_compilation_has_the_users_line():
    def step(h, x):
        return (h + x).sort().values, h

    compiled = torch.compile(lambda x: scan(step, x[0], x), backend="aot_eager")
    with pytest.raises(Exception, match=f"sort at {__file__}:{step.__code__.co_firstlineno + 1}"):
        compiled(torch.ones(5, 4, 2))


def test_a_step_may_call_a_compiled_module():
    cell, x = Joined(6).double(), random(5, 4, 6)
    compiled = torch.compile(cell, backend="eager")
    torch.testing.assert_close(scan(compiled, x[0], x), eager_loop(cell, x[0], x))


def test_an_exported_program_runs_at_other_sizes():
    model, (time, batch) = Model(Lstm), torch.export.dims("time", "batch")
    example = torch.randn(5, 4, 24).double(), torch.tensor([5, 3, 0, 1])
    with torch.no_grad():
        program = torch.export.export(model, example, dynamic_shapes=[(time, batch, None), [batch]])
        x, lengths = torch.randn(9, 2, 24).double(), torch.tensor([4, 9])
        torch.testing.assert_close(program.module()(x, lengths), model(x, lengths, eager_loop))


@pytest.mark.parametrize("kind", [Joined, Lstm])
def test_autocast_gives_the_loops_types_and_nearly_its_values(kind):
    cell = kind(6)
    x = random(5, 4, cell.input_size, dtype=torch.float32)
    leaves = [x, *cell.parameters()]

    def step(state, frame):
        return cell(state, frame)[0], nn.functional.linear(frame, leaves[0].new_ones(2, x.shape[2]))

    expected = results_and_gradients(lambda: eager_loop(step, cell.start(x), x), leaves)
    with torch.autocast("cpu", torch.bfloat16):
        found = results_and_gradients(lambda: scan(step, cell.start(x), x), leaves)
    assert found[0][1].dtype == torch.bfloat16
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.1, check_dtype=False)


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")])
def test_tensors_without_values_get_their_shapes(mode):
    with mode():
        cell, x = Joined(6), torch.randn(5, 4, 6)
        results = scan(cell, cell.start(x), x)
        results[1].sum().backward()
    assert [tuple(t.shape) for t in tree_leaves(results)] == [(4, 6), (5, 4, 3)]
    assert cell.gate.weight.grad.shape == (6, 12)
