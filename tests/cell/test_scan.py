"""`scan` gives what the user's own loop does, for any nesting, option, size and type."""

import copy
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import trtrnn
from tests.cell.cells import CELLS, Joined, Lstm, NormLstm, Selective
from tests.cell.loops import assert_same_as_loop, eager_loop, random, results_and_gradients
from trtrnn.ops import describe_scan, scan

each_cell = pytest.mark.parametrize("kind", CELLS)
RESETS = torch.tensor([[0, 1, 0, 0], [0, 0, 0, 0], [1, 0, 0, 1], [1, 0, 1, 0], [0, 0, 0, 1]])
OPTIONS = {
    "reverse": {"reverse": True},
    "lengths": {"lengths": [5, 0, 3, 1]},
    "resets": {"resets": RESETS},
    "all": {"reverse": True, "lengths": torch.tensor([2, 5, 4, 0]), "resets": RESETS.bool()},
}


def problem(kind, steps=5, batch=4, hidden=6, dtype=torch.float64):
    """Return a cell, a random state and its inputs."""
    cell = kind(hidden).to(dtype)
    x = random(steps, batch, cell.input_size, dtype=dtype)
    return cell, tree_map(lambda s: random(*s.shape, dtype=dtype), cell.start(x)), x


def check(cell, init, x, **options):
    assert_same_as_loop(cell, init, x, list(cell.parameters()), **options)


@each_cell
def test_a_cell_matches_its_loop_at_any_length_and_batch(kind):
    for steps, batch in [(1, 1), (70, 3), (4, 19)]:
        check(*problem(kind, steps, batch))


@pytest.mark.parametrize("kind", [NormLstm, Selective, Joined])
def test_wide_cells_match_in_float32_on_any_threads(kind, any_thread_count):
    check(*problem(kind, 6, 9, 131, torch.float32), tolerance=2e-3)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("kind", [Lstm, Selective, Joined])
def test_the_options_match_the_loop(kind, options):
    check(*problem(kind), **options)


def test_padding_reaches_no_gradient_whatever_the_step_makes_of_it():
    weight, x = random(3), torch.rand(4, 2, 3).double() * 0.8 + 0.1
    step = lambda h, x: (h + weight * (x * (1 - x)).log(), h)  # noqa: E731
    assert_same_as_loop(step, random(2, 3), x, [weight], lengths=[4, 2])


def test_padding_may_hold_nan():
    cell, init, x = problem(Joined)
    lengths = torch.tensor([5, 0, 3, 1])
    spoiled = x.where((torch.arange(5)[:, None] < lengths)[..., None], torch.nan)
    leaves = [x, init, *cell.parameters()]
    torch.testing.assert_close(
        results_and_gradients(lambda: scan(cell, init, spoiled, lengths=lengths), leaves),
        results_and_gradients(lambda: eager_loop(cell, init, x, lengths=lengths), leaves),
    )


@pytest.mark.parametrize(("steps", "batch"), [(0, 4), (5, 0)])
def test_an_empty_scan_returns_its_state(steps, batch):
    cell, init, x = problem(Joined, steps, batch)
    final, y = scan(cell, init, x)
    assert y.shape == (steps, batch, 3)
    assert torch.equal(final, init)
    (final.sum() + y.sum()).backward()
    assert torch.equal(init.grad, torch.ones_like(init))
    assert not any(parameter.grad.any() for parameter in cell.parameters())


def test_states_inputs_and_outputs_may_be_nested():
    Pair = namedtuple("Pair", "fast slow")

    def step(state, x):
        fast, slow = state["pair"]
        fast = (fast * x["gain"][:, None, None] + x["frames"][0]).tanh()
        slow = torch.where(x["frames"][2], slow, slow + fast.sum((1, 2)))
        new = {"pair": Pair(fast, slow), "count": state["count"] + 1, "none": None}
        return new, (fast.mT, {"late": state["count"] > 2, "none": None}, [slow])

    init = {"pair": Pair(random(4, 2, 3), random(4)), "none": None, "count": torch.arange(4)}
    xs = {"gain": random(5, 4), "frames": [random(5, 4, 2, 3), None, torch.rand(5, 4) < 0.5]}
    assert_same_as_loop(step, init, xs)


@pytest.mark.parametrize(
    ("step", "init"),
    [
        (lambda h, x: (h * x, None), lambda: random(4, 3)),
        (lambda _, x: (None, x.exp()), lambda: None),
        (lambda h, x: (x, h), lambda: random(4, 3)),
        (lambda h, x: (h, (x, x, h)), lambda: random(4, 3)),
        (lambda s, x: ((s[1], s[0]), s[0] * x), lambda: (random(4, 3), random(4, 3))),
        (lambda h, _: (h.sin(), h), lambda: random(4, 3)),
        (lambda h, x: (h.detach() + x, h), lambda: random(4, 3)),
        (lambda h, x: (torch.zeros_like(h), h + x), lambda: random(4, 3)),
    ],
    ids=["no output", "no state", "delay", "unchanged", "swap", "no input", "detach", "zeros"],
)
def test_a_degenerate_step_matches_the_loop(step, init):
    assert_same_as_loop(step, init(), random(5, 4, 3))


def test_a_step_may_have_more_tensors_than_the_kernel_has_ports():
    weights = [random(3, 3) for _ in range(9)]

    def step(states, xs):
        new = [(h @ w + x).tanh() for h, x, w in zip(states[::-1], xs, weights, strict=True)]
        return new, new

    init, xs = [random(4, 3) for _ in weights], [random(5, 4, 3) for _ in weights]
    assert_same_as_loop(step, init, xs, weights)


@pytest.mark.parametrize("batch", [1, 3, 4, 6])
def test_a_step_may_close_over_the_batch_size_and_a_tensor_for_each_row(batch):
    weight, context = random(6, 6), random(batch, 6)
    mask = (torch.rand(batch, 6) < 0.7).double()

    def step(h, x):
        h = ((h * mask) @ weight + context + x.view(batch, 2, 3).flatten(1)).tanh()
        return h, h / batch

    assert_same_as_loop(step, random(batch, 6), random(5, batch, 6), [weight, context])


ALIVE, TOKENS = torch.tensor([0, 1, 1, 0]), torch.tensor([[5, 5, 5, 5], [5, 5, 0, 0], [5, 0, 0, 0]])
ROWS = nn.Parameter(torch.linspace(-1, 1, 16).double().view(4, 4))
SQUARE, MASK = ROWS.detach().T.clone(), ROWS.detach().flip(0) > 0


@pytest.mark.parametrize(
    "function",
    [
        lambda v: v * ALIVE.view(4, 1),
        lambda v: v / (TOKENS != 0).sum(0)[:, None],
        lambda v: v * ROWS.sign() + ROWS,
        lambda v: (~MASK * (v @ SQUARE)) @ SQUARE.T,
        lambda v: v * (ALIVE[1] * len(v)),
        lambda v: v + ROWS[0].expand_as(v) @ ROWS,
        lambda v: v @ torch.linalg.cholesky(ROWS @ ROWS.T + torch.eye(4)) * (6 // TOKENS[0, 0]),
        lambda v: v * 2 if len(v) % 2 else v,
    ],
    ids=["view", "count", "sign", "square", "size", "expanded", "cholesky", "even"],
)
def test_rows_keep_their_own_values_where_examples_would_look_alike(function):
    step = lambda h, x: (function(h + x).tanh(), h)  # noqa: E731
    assert_same_as_loop(step, random(4, 4), random(3, 4, 4), [ROWS])


def test_a_step_for_one_row_may_multiply_its_own_matrices():
    weight = random(4, 4)

    def step(h, x):
        return ((h @ weight).view(2, 2) @ x.view(2, 2)).tanh().view(1, 4), h

    assert_same_as_loop(step, random(1, 4), random(5, 1, 4), [weight])


def test_a_weights_own_gradient_may_be_a_mean_over_the_rows():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, v, weight):
            ctx.save_for_backward(v, weight)
            return v * weight

        @staticmethod
        def backward(ctx, d):
            v, weight = ctx.saved_tensors
            return d * weight, (d * v).mean(0)

    weight = random(3)
    step = lambda h, x: (Scale.apply(h + x, weight), h)  # noqa: E731
    for batch in (6, 9):
        assert_same_as_loop(step, random(batch, 3), random(2, batch, 3), [weight])


def test_a_result_that_the_loss_ignores_gives_no_gradient():
    used, unused = torch.tensor([200.0, 0.0], requires_grad=True), nn.Linear(2, 2)

    def step(state, x):
        h, total = state[0] + used * x, state[1]
        entropy = -unused(h.softmax(1) * h.softmax(1).log())  # This is NaN.
        return (h, total + entropy), (h, entropy)

    _, (hs, _) = scan(step, (torch.zeros(1, 2),) * 2, torch.ones(2, 1, 2))
    hs.sum().backward()
    assert used.grad.tolist() == [3, 3]
    assert (unused.weight.grad, unused.bias.grad) == (None, None)


@pytest.mark.parametrize("chosen", [0, 1, 2])
def test_a_loss_may_use_any_one_result(chosen):
    cell, init, x = problem(NormLstm)
    found, expected = (
        results_and_gradients(
            lambda run=run: tree_leaves(run(cell, init, x))[chosen], [x, *init, *cell.parameters()]
        )
        for run in (scan, eager_loop)
    )
    torch.testing.assert_close(found, expected)


def test_outputs_have_memory_of_their_own():
    x = random(2, 1, 1)
    _, ys = scan(lambda h, x: (h + x, (x, h + x, h + x)), x[0], x)
    assert len({tensor.data_ptr() for tensor in (x, *ys)}) == 4


def test_a_running_sum_is_finite_before_an_infinity():
    x = torch.tensor([[[1, 2, -torch.inf]]])
    assert scan(lambda h, x: (h, x.cumsum(1)), x[0], x)[1].tolist() == [[[1, 3, -torch.inf]]]


@pytest.mark.parametrize("package", [nn, trtrnn.nn], ids=["torch", "trtrnn"])
@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell"])
def test_a_step_may_call_a_stock_cell(package, name):
    cell = getattr(package, name)(3, 6).double()

    def step(state, x):
        return (state := cell(x, state)), state

    init = (random(4, 6), random(4, 6)) if name == "LSTMCell" else random(4, 6)
    assert_same_as_loop(step, init, random(5, 4, 3), list(cell.parameters()))


def test_the_inputs_may_have_any_layout():
    cell, (h, c), _ = problem(Lstm)
    check(cell, (h[:1].expand(4, 6), c), random(4, 48, 5)[:, ::2].permute(2, 0, 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", [Lstm, Selective, Joined])
def test_sixteen_bits_give_their_type_and_nearly_the_exact_values(kind, dtype):
    cell, init, x = problem(kind, dtype=dtype)
    exact = copy.deepcopy(cell).double(), *tree_map(lambda t: t.double(), (init, x))
    expected = results_and_gradients(lambda: eager_loop(*exact), [x, *exact[0].parameters()])
    expected = tree_map(lambda t: t.to(dtype), expected)
    close = {"rtol": 8 * torch.finfo(dtype).eps, "atol": 16 * torch.finfo(dtype).eps}
    found = results_and_gradients(lambda: scan(cell, init, x), [x, *cell.parameters()])
    torch.testing.assert_close(found, expected, **close)
    with torch.no_grad():
        torch.testing.assert_close(scan(cell, init, x), expected[0], **close)


def test_a_kept_graph_gives_the_same_gradients_twice():
    cell, init, x = problem(NormLstm)
    loss, leaves = scan(cell, init, x)[1].square().sum(), [x, *cell.parameters()]
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), first, rtol=0, atol=0)


def test_nothing_that_the_caller_holds_is_overwritten():
    cell, init, x = problem(Lstm)
    results, d_y = scan(cell, init, x), random(5, 4, 6)
    held = init, x, results, d_y, list(cell.parameters())
    before = tree_map(torch.clone, held)
    results[1].backward(d_y)
    torch.testing.assert_close(held, before, rtol=0, atol=0)


def test_chunks_with_a_detached_state_match_the_loop():
    cell, init, x = problem(Lstm, steps=8)

    def in_chunks(run):
        state, ys = init, []
        for chunk in x.chunk(3):
            state, y = run(cell, state, chunk)
            state = tuple(part.detach_() for part in tree_map(torch.clone, state))
            ys.append(y)
        return results_and_gradients(lambda: ys, [x, *cell.parameters()])

    torch.testing.assert_close(in_chunks(scan), in_chunks(eager_loop))


def test_the_listing_says_where_each_product_runs():
    listing = describe_scan(*problem(Joined))
    before, inside, after = (
        listing.partition(f"{title} the loop:")[2].partition(":\n")[0]
        for title in ("before", "inside", "after")
    )
    assert [part.count("product(") for part in (before, inside, after)] == [2, 2, 1]
    assert "head.weight" in after
    assert "exp(" in after
    assert "next state" in inside


def test_a_state_with_two_axes_stays_inside_the_loop():
    listing = describe_scan(*problem(Selective))
    assert "before the loop:\n  nothing" in listing
    assert "from(log_a)" in listing
