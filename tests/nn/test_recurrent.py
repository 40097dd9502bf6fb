"""Tests that compare LSTM, GRU, RNN and their cells with torch.nn's."""

import copy
import itertools
import math
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils import parametrize, prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map

import trtrnn
from tests.support.compare import assert_close, misaligned, transposed

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")

KINDS = {
    "lstm": ("LSTM", {}),
    "projected": ("LSTM", {"proj_size": 3}),
    "gru": ("GRU", {}),
    "tanh": ("RNN", {}),
    "relu": ("RNN", {"nonlinearity": "relu"}),
}
OPTIONS = {
    "default": {},
    "deep": {"num_layers": 3, "bidirectional": True},
    "batch-first": {"num_layers": 2, "batch_first": True, "bias": False},
}
each_kind = pytest.mark.parametrize("kind", KINDS)
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def pair(kind, options, dtype=torch.float64):
    """Return our layer and torch.nn's, initialized from the same seed."""
    name, own = KINDS[kind]
    layers = []
    for package in (trtrnn.nn, nn):
        torch.manual_seed(1)
        layers.append(getattr(package, name)(5, 7, **own, **options, dtype=dtype))
    return layers


def example(layer, steps=6, batch=4):
    shape = (batch, steps, 5) if layer.batch_first else (steps, batch, 5)
    x = torch.randn(shape, dtype=layer.weight_ih_l0.dtype)
    return x, tree_map(torch.randn_like, layer(x)[1])


def outcome(layer, x, state, call=None):
    """Return the results, and the gradients of the input, the state and the parameters."""
    x, state = tree_map(lambda t: t if t is None else t.detach().requires_grad_(), (x, state))
    results = tree_leaves(layer(x, state) if call is None else call(layer, x, state))
    leaves = [t for t in tree_leaves([x, state, *layer.parameters()]) if t is not None]
    return [*results, *torch.autograd.grad(sum(t.sin().sum() for t in results), leaves)]


def assert_all_close(actual, expected, tolerance=None):
    for i, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert_close(found, wanted, tolerance, f"tensor {i}")


@each_kind
@each_option
@pytest.mark.parametrize("stateful", [False, True])
def test_results_and_gradients_are_torchs(device, kind, options, stateful):
    ours, theirs = pair(kind, options)
    assert isinstance(ours, type(theirs))
    theirs.load_state_dict(ours.state_dict())
    ours.to(device).flatten_parameters()
    x, state = example(theirs)
    state = state if stateful else None
    moved = tree_map(lambda t: t if t is None else t.to(device), (x, state))
    assert_all_close(outcome(ours, *moved), outcome(theirs, x, state))


@each_kind
@each_option
def test_unbatched_input_is_torchs(kind, options):
    ours, theirs = pair(kind, options)
    x = torch.randn(6, 5).double()
    state = tree_map(torch.randn_like, theirs(x)[1])
    assert_all_close(outcome(ours, x, state), outcome(theirs, x, state))


def packing(lengths, **options):
    def call(layer, x, state):
        packed = pack_padded_sequence(x, lengths, layer.batch_first, **options)
        y, final = layer(packed, state)
        assert isinstance(y, PackedSequence)
        return pad_packed_sequence(y, layer.batch_first, total_length=6)[0], final

    return call


@each_kind
@each_option
@pytest.mark.parametrize("lengths", [[6, 4, 4, 1], [2, 5, 1, 5]], ids=str)
def test_packed_sequences_and_lengths_are_torchs(kind, options, lengths):
    ours, theirs = pair(kind, options)
    x, state = example(theirs)
    call = packing(lengths, enforce_sorted=lengths[0] == 6)
    expected = outcome(theirs, x, state, call)
    assert_all_close(outcome(ours, x, state, call), expected)
    for row, length in enumerate(lengths):
        (x if ours.batch_first else x.transpose(0, 1))[row, length:] = math.nan
    assert_all_close(outcome(ours, x, state, lambda m, *a: m(*a, lengths=lengths)), expected)


@each_kind
def test_a_row_of_length_zero_returns_its_initial_state(kind):
    ours, _ = pair(kind, OPTIONS["deep"])
    x, state = example(ours)
    y, final = ours(x, state, torch.tensor([3, 0, 6, 1]))
    assert not y[:, 1].any()
    assert_all_close(
        [t[:, 1] for t in tree_leaves(final)], [t[:, 1] for t in tree_leaves(state)], 0
    )


@each_kind
@pytest.mark.parametrize("layout", [misaligned, transposed, lambda t: t[:, :1].expand_as(t)])
def test_any_layout_of_input_and_state_is_torchs(kind, layout):
    ours, theirs = pair(kind, OPTIONS["deep"])
    odd = tree_map(layout, example(theirs))
    assert_all_close(outcome(ours, *odd), outcome(theirs, *tree_map(torch.Tensor.contiguous, odd)))


@each_kind
def test_dropout_is_torchs_under_one_seed(kind):
    results = []
    for layer in pair(kind, {"num_layers": 3, "dropout": 0.4}):
        torch.manual_seed(3)
        x = torch.randn(6, 4, 5).double()
        results.append([*outcome(layer, x, None), *outcome(layer.eval(), x, None)])
    assert_all_close(*results)


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_each_type_is_close_to_torchs_float64(device, kind, dtype):
    ours, _ = pair(kind, {}, dtype)
    _, theirs = pair(kind, {})
    theirs.load_state_dict(ours.state_dict())
    arguments = example(ours)
    found = outcome(ours.to(device), *tree_map(lambda t: t.to(device), arguments))
    assert {tensor.dtype for tensor in found} == {dtype}
    assert_all_close(
        found,
        outcome(theirs, *tree_map(torch.Tensor.double, arguments)),
        32 * torch.finfo(dtype).eps,
    )


@each_kind
def test_it_compiles_whole_after_pickling_and_runs_under_autocast(device, kind):
    torch.compiler.reset()
    ours, theirs = pair(kind, {"num_layers": 2, "bidirectional": True}, torch.float32)
    arguments = example(theirs)
    expected = outcome(theirs, *arguments)
    arguments = tree_map(lambda t: t.to(device), arguments)
    torch._dynamo.config.allow_rnn = False  # A new process starts with this setting.
    ours = pickle.loads(pickle.dumps(ours)).to(device)
    assert_all_close(
        outcome(torch.compile(ours, fullgraph=True, backend="aot_eager"), *arguments),
        expected,
        1e-4,
    )
    with torch.autocast(device, torch.bfloat16):
        found = outcome(ours, *arguments)
    assert_all_close(found[:2], expected[:2], 0.05)


@pytest.mark.filterwarnings("ignore:TF32 acceleration")
@pytest.mark.parametrize("form", ["padded", "unbatched", "packed", "cell"])
@each_kind
def test_autocast_gives_torchs_result_types(kind, form):
    (ours, theirs), x = pair(kind, {}, torch.float32), torch.randn(6, 4, 5)
    if form == "cell":
        ours, theirs = (getattr(p, KINDS[kind][0] + "Cell")(5, 7) for p in (trtrnn.nn, nn))
    packed = pack_padded_sequence(x, [6, 5, 2, 1])
    x = {"padded": x, "unbatched": x[:, 0], "packed": packed, "cell": x[0]}[form]
    state = theirs(x) if form == "cell" else theirs(x)[1]
    types = (torch.float32, torch.bfloat16)
    states = [None, *(tree_map(lambda t, dtype=dtype: t.to(dtype), state) for dtype in types)]
    # Many processors lack the bfloat16 that oneDNN's LSTM needs.
    with torch.autocast("cpu", torch.bfloat16), torch.backends.mkldnn.flags(enabled=False):
        for dtype, hx in itertools.product(types, states):
            found, expected = (
                [t.dtype for t in tree_leaves(layer(x.to(dtype), hx)) if t is not None]
                for layer in (ours, theirs)
            )
            assert found == expected


def test_autocast_narrows_all_that_an_lstm_returns_where_torch_uses_onednn():
    (ours, theirs), x = pair("lstm", {}, torch.float32), torch.randn(6, 4, 5)
    with torch.autocast("cpu", torch.bfloat16):
        found = [t.dtype for t in tree_leaves(ours(x))]
        # Fake tensors give the kernel's types on a processor that cannot run it.
        with FakeTensorMode(allow_non_fake_inputs=True):
            h = torch.zeros(4, 7)
            sizes = (False, [], 2, 7, 1, True, False, False, False)
            expected = torch.mkldnn_rnn_layer(x, *theirs.parameters(), h, h, *sizes)[:3]
    assert found == [t.dtype for t in expected]


def drop_weights(layer):
    layer.raw = layer._parameters.pop("weight_hh_l0")
    layer.register_forward_pre_hook(
        lambda m, _: setattr(m, "weight_hh_l0", nn.functional.dropout(m.raw, 0.5) * 1)
    )
    layer.weight_hh_l0 = layer.raw.detach()


@pytest.mark.parametrize(
    "reparametrize",
    [
        lambda layer: None,
        drop_weights,
        lambda layer: parametrize.register_parametrization(layer, "weight_hh_l0", nn.Tanh()),
        lambda layer: prune.l1_unstructured(layer, "weight_hh_l0", 0.5),
    ],
    ids=["plain", "weight-drop", "parametrize", "prune"],
)
def test_training_follows_torch_and_no_weight_goes_stale(reparametrize):
    results = []
    for layer in pair("lstm", {"bidirectional": True}):
        reparametrize(layer)
        initial = copy.deepcopy(layer.state_dict())
        torch.manual_seed(2)
        x, optimizer = torch.randn(6, 4, 5).double(), torch.optim.SGD(layer.parameters(), lr=0.1)
        outputs = []
        for _ in range(3):  # The gradients accumulate on purpose.
            outputs.append(layer(x)[0])
            outputs[-1].square().sum().backward()
            optimizer.step()
        layer.load_state_dict(initial)
        results.append([*outputs, layer(x)[0]])
    assert_all_close(*results, 1e-10)


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell"])
@pytest.mark.parametrize("shape", [(5,), (3, 5)], ids=str)
@pytest.mark.parametrize("bias", [True, False])
def test_a_cell_is_torchs(name, shape, bias):
    ours, theirs = (getattr(package, name)(5, 7, bias).double() for package in (trtrnn.nn, nn))
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(shape).double()
    for state in (None, tree_map(torch.randn_like, theirs(x))):
        assert_all_close(outcome(ours, x, state), outcome(theirs, x, state))


def test_a_cells_state_can_be_detached_in_place():
    states = trtrnn.nn.LSTMCell(4, 5)(torch.randn(2, 4))
    assert [state.detach_().requires_grad for state in states] == [False, False]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_packed_sequence_survives_compiling():
    ours, theirs = pair("gru", {})
    arguments, call = example(theirs), packing([2, 5, 1, 6], enforce_sorted=False)
    compiled = torch.compile(call, backend="aot_eager")
    assert_all_close(outcome(ours, *arguments, compiled), outcome(theirs, *arguments, call))


@each_kind
def test_a_vectorized_jacobian_is_torchs(kind):
    x = torch.randn(3, 2, 5).double()
    jacobians = (
        torch.autograd.functional.jacobian(lambda x, m=layer: m(x)[0], x, vectorize=True)
        for layer in pair(kind, {})
    )
    assert_close(*jacobians)


def test_the_identity_nonlinearity_is_a_linear_recurrence():
    layer, cell = (
        trtrnn.nn.RNN(5, 7, nonlinearity="identity"),
        trtrnn.nn.RNNCell(5, 7, nonlinearity="identity"),
    )
    cell.load_state_dict({key.removesuffix("_l0"): t for key, t in layer.state_dict().items()})
    x, h = torch.randn(4, 2, 5), torch.zeros(2, 7)
    for now, found in zip(x, layer(x)[0], strict=True):
        stepped = cell(now, h)
        h = now @ cell.weight_ih.T + h @ cell.weight_hh.T + cell.bias_ih + cell.bias_hh
        assert_all_close([found, stepped], [h, h])


def test_the_packed_layout_is_bias_input_hidden_and_input_forget_output_candidate():
    weight, x = torch.randn(1 + 5 + 3, 12).double(), torch.randn(4, 2, 5).double()
    layer = trtrnn.nn.LSTM.from_packed(weight, 5)
    h = c = torch.zeros(2, 3).double()
    for now, found in zip(x, layer(x)[0], strict=True):
        i, f, o, g = (torch.cat([torch.ones(2, 1), now, h], 1) @ weight).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        assert_close(found, h)
    assert torch.equal(layer.packed_weight(), weight)
    for other in (pair("lstm", {"bias": bias})[0] for bias in (True, False)):
        assert_close(trtrnn.nn.LSTM.from_packed(other.packed_weight(), 5)(x)[0], other(x)[0])


def test_a_bad_packed_weight_is_named():
    with pytest.raises(ValueError, match=r"with input_size = 4, got \(9, 12\)"):
        trtrnn.nn.LSTM.from_packed(torch.zeros(9, 12), 4)
    with pytest.raises(ValueError, match=r"one layer, .*got LSTM\(5, 7, num_layers=2\)"):
        trtrnn.nn.LSTM(5, 7, 2).packed_weight()


STATE = torch.zeros(1, 3, 7)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": torch.zeros(6, 3, 4)}, ValueError, "input_size = 5, got 4"),
        (
            {"input": torch.zeros(6)},
            ValueError,
            r"input must be \(time, batch, input_size\), got \(6,\)",
        ),
        (
            {"input": torch.zeros(6, 3, 5).double()},
            TypeError,
            "input must be torch.float32.*float64",
        ),
        ({"input": torch.zeros(6, 3, 5, device="meta")}, ValueError, "must be on meta, .*got cpu"),
        ({"hx": STATE}, TypeError, r"hx must be a pair \(h, c\), got Tensor"),
        (
            {"hx": (STATE, STATE[:, :2])},
            ValueError,
            r"hx\[1\] must be .* = \(1, 3, 7\), got \(1, 2, 7\)",
        ),
        ({"hx": (STATE.half(), STATE)}, TypeError, r"hx\[0\] must be torch.float32 .*float16"),
        ({"hx": (STATE, STATE.to("meta"))}, ValueError, r"hx\[1\] must be on cpu"),
        ({"lengths": [6, -1, 2]}, ValueError, r"lengths\[1\] must be from 0 to 6, got -1"),
        ({"lengths": [6, 1, 7]}, ValueError, r"lengths\[2\] must be from 0 to 6, got 7"),
        ({"lengths": [6, 1]}, ValueError, r"lengths must be \(batch\) = \(3,\), got \(2,\)"),
        (
            {"input": pack_padded_sequence(torch.zeros(6, 1, 5), [6]), "lengths": [6]},
            ValueError,
            "must be None with a PackedSequence",
        ),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        trtrnn.nn.LSTM(5, 7)(**{"input": torch.zeros(6, 3, 5)} | change)
