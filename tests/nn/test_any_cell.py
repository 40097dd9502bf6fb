"""`Recurrent` makes a layer of any cell, with the results of torch.nn's layers."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_map

import trtrnn
from tests.cell.loops import random, results_and_gradients
from trtrnn.nn import Recurrent

NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


def pair(name, **options):
    """Return a layer made of torch.nn's cell, and torch.nn's layer with the same parameters."""
    ours = Recurrent(getattr(nn, f"{name}Cell"), 5, 7, **options).double()
    theirs = getattr(nn, name)(5, 7, **options).double()
    for cell, weights in zip(ours.cells, theirs.all_weights, strict=True):
        for key, weight in zip(NAMES, weights, strict=True):
            setattr(cell, key, weight)
    return ours, theirs


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        ("GRU", {"num_layers": 3}),
        ("RNN", {"bidirectional": True}),
    ],
)
def test_a_layer_of_torchs_cell_matches_torchs_layer(name, options):
    ours, theirs = pair(name, **options)
    x, lengths, first = random(4, 4, 5), [3, 4, 1, 2], theirs.batch_first
    hx = tree_map(lambda state: random(*state.shape), theirs(x)[1])

    def packed():
        y, state = theirs(pack_padded_sequence(x, lengths, first, enforce_sorted=False), hx)
        return pad_packed_sequence(y, first)[0], state

    leaves = [x, *theirs.parameters()]
    for run, expected in [
        (lambda: ours(x), lambda: theirs(x)),
        (lambda: ours(x, hx, lengths), packed),
    ]:
        torch.testing.assert_close(
            results_and_gradients(run, leaves), results_and_gradients(expected, leaves)
        )


@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")
@pytest.mark.parametrize(
    "make",
    [
        lambda **options: trtrnn.nn.LSTM(5, 7, **options),
        lambda **options: trtrnn.nn.LSTM(5, 7, proj_size=3, bias=False, **options),
        lambda **options: trtrnn.nn.GRU(5, 7, **options),
        lambda **options: trtrnn.nn.GRU(5, 7, linear_before_reset=False, **options),
        lambda **options: trtrnn.nn.RNN(5, 7, nonlinearity="relu", **options),
        lambda **options: Recurrent(nn.GRUCell, 5, 7, **options),
    ],
    ids=["LSTM", "projected", "GRU", "reset first", "RNN", "Recurrent"],
)
@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True}], ids=["", "deep"]
)
def test_resets_give_the_results_of_separate_episodes(make, options):
    layer, x = make(batch_first=True, **options).double(), random(3, 6, 5)
    hx = tree_map(lambda state: random(*state.shape), layer(x)[1])
    episodes = [[2, 1, 3], [6], [3, 1]]
    resets = torch.tensor([[0, 0, 1, 1, 0, 0], [1, 0, 0, 0, 0, 0], [0, 0, 0, 1, 0, 1]])

    def row(b):
        start = tree_map(lambda state: state[:, b, None], hx)
        parts = x[b, None, : sum(episodes[b])].split(episodes[b], 1)
        ys, states = zip(*(layer(part, start) for part in parts), strict=True)
        # The reverse direction ends in the first episode.
        is_reverse = torch.arange(4)[:, None, None] % 2 == 1 if options else torch.tensor(False)
        final = tree_map(lambda *pair: torch.where(is_reverse, *pair), states[0], states[-1])
        return nn.functional.pad(torch.cat(ys, 1), (0, 0, 0, 6 - sum(episodes[b]))), final

    def separately():
        ys, finals = zip(*map(row, range(3)), strict=True)
        return torch.cat(ys), tree_map(lambda *rows: torch.cat(rows, 1), *finals)

    leaves = [x, hx[0] if isinstance(hx, tuple) else hx, *layer.parameters()]
    torch.testing.assert_close(
        results_and_gradients(lambda: layer(x, hx, [6, 6, 4], resets), leaves),
        results_and_gradients(separately, leaves),
    )


@pytest.mark.parametrize("kind", [trtrnn.nn.LSTM, trtrnn.nn.GRU, trtrnn.nn.RNN])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resets_that_are_all_false_change_nothing(kind, dtype):
    layer, x = kind(5, 7, dtype=dtype), torch.randn(6, 5, dtype=dtype)
    found = layer(x, resets=torch.zeros(6, dtype=torch.bool))
    torch.testing.assert_close(found, layer(x), rtol=0, atol=8 * torch.finfo(dtype).eps)


class Counting(nn.Module):
    """Returns (output, state), where the state has two axes and no default."""

    def __init__(self, start=0.0):
        super().__init__()
        self.start = nn.Parameter(torch.full((2, 3), start))

    def initial_state(self, batch):
        return self.start.expand(batch, 2, 3)

    def forward(self, x, total):
        return total.sum(1), total + x[:, None]


def test_a_cell_may_have_its_own_output_and_a_learned_start():
    layer, x = Recurrent(Counting(1.0)), torch.ones(4, 1, 3)
    y, total = layer(x)
    assert y[:, 0, 0].tolist() == [2, 4, 6, 8]
    assert torch.equal(total, torch.full((1, 1, 2, 3), 5.0))
    y.sum().backward()
    assert torch.equal(layer.cells[0].start.grad, torch.full((2, 3), 4.0))


def test_a_ready_cell_is_used_and_its_copies_have_their_own_parameters():
    cell = nn.GRUCell(4, 4)
    first, second = Recurrent(cell, num_layers=2).cells
    assert first is cell
    assert not torch.equal(first.weight_hh, second.weight_hh)


def test_dropout_is_drawn_between_layers_in_training_alone():
    ours, theirs = pair("GRU", num_layers=2, dropout=0.5)
    x = random(4, 3, 5)
    for training in (True, False):
        with torch.random.fork_rng():
            expected = theirs.train(training)(x)
        torch.testing.assert_close(ours.train(training)(x), expected)


def test_it_compiles_whole_after_pickling():
    torch.compiler.reset()
    ours, theirs = pair("LSTM", bidirectional=True)
    ours, x = pickle.loads(pickle.dumps(ours)), random(4, 3, 5)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        results_and_gradients(lambda: compiled(x), [x, *ours.parameters()]),
        results_and_gradients(lambda: theirs(x), [x, *theirs.parameters()]),
    )
    torch.testing.assert_close(copy.deepcopy(ours).float()(x.float()), theirs.float()(x.float()))


class Pooling(nn.Module):
    """Raises if it gets no state."""

    hidden_size = 5

    def forward(self, x, h):
        return torch.stack([x, h]).amax(0)


def test_a_cell_that_needs_a_state_compiles_whole_on_its_first_call():
    compiled = torch.compile(Recurrent(Pooling()), fullgraph=True, dynamic=True, backend="eager")
    x = torch.rand(4, 3, 5)
    assert torch.equal(compiled(x)[0], x.cummax(0).values)


class StartsAtOne(nn.GRUCell):
    def forward(self, x, h=None):
        return super().forward(x, torch.ones(len(x), 7) if h is None else h)


X = torch.ones(4, 3, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Recurrent(nn.GRUCell), "input_size must be"),
        (lambda: Recurrent("GRU", 5, 7), "cell must be a module, a class or a function, got str"),
        (lambda: Recurrent(nn.GRUCell, 5, 7, 0), "num_layers must be"),
        (lambda: Recurrent(nn.GRUCell(5, 7), num_layers=2), "takes 5 inputs, and a layer gives 7"),
        (lambda: Recurrent(nn.GRUCell(5, 7), bias=False), "bias cannot be passed to a ready cell"),
        (lambda: Recurrent(nn.GRUCell, 6, 7)(X), r"input must be \(time, batch, 6\), got"),
        (
            lambda: Recurrent(nn.GRUCell, 5, 7)(X, torch.ones(3, 7)),
            r"= \(1, 3, ...\), got \(3, 7\)",
        ),
        (lambda: Recurrent(nn.GRUCell, 5, 7)(X, resets=X[..., 0].T), r"\(time, batch\) = \(4, 3\)"),
        (lambda: Recurrent(StartsAtOne, 5, 7)(X), "does not start from zeros"),
        (lambda: Recurrent(nn.Bilinear(5, 2, 2))(X), "Give it a method initial_state"),
        (lambda: trtrnn.nn.GRU(5, 7)(X, resets=X), r"GRU: resets must be \(time, batch\)"),
        (
            lambda: trtrnn.nn.GRU(5, 7)(pack_padded_sequence(X, [4, 4, 4]), resets=X[..., 0]),
            "resets needs a padded batch",
        ),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
