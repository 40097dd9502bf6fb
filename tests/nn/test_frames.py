"""Training on a single frame goes to PyTorch's cells, and behaves as the kernels do."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import trtrnn
from tests.support.compare import assert_close
from trtrnn.ops import record_schedules

LAYERS = {
    "LSTM": lambda: torch.nn.LSTM(3, 5, 2),
    "GRU": lambda: torch.nn.GRU(3, 5, bias=False, batch_first=True),
    "RNN": lambda: torch.nn.RNN(3, 5, 3, nonlinearity="relu"),
    "LSTMCell": lambda: torch.nn.LSTMCell(3, 5),
    "GRUCell": lambda: torch.nn.GRUCell(3, 5),
    "RNNCell": lambda: torch.nn.RNNCell(3, 5),
}


def frame_for(layer):
    if not isinstance(layer, torch.nn.RNNBase):
        return torch.randn(4, 3)
    return torch.randn(4, 3).unsqueeze(int(layer.batch_first))


def state_of(layer, result):
    return result[1] if isinstance(layer, torch.nn.RNNBase) else result


def schedules_of(call):
    with record_schedules() as calls:
        call()
    return {call.schedule for call in calls}


@pytest.mark.parametrize("name", LAYERS)
def test_two_frames_give_torch_nns_results_and_gradients(name):
    theirs = LAYERS[name]()
    x, ours = frame_for(theirs).requires_grad_(), trtrnn.convert(theirs)

    def results(layer):
        outputs = tree_leaves(layer(x, state_of(layer, layer(x))))
        loss = sum(y.square().sum() for y in outputs)
        return *outputs, *torch.autograd.grad(loss, [x, *layer.parameters()])

    for actual, expected in zip(results(ours), results(theirs), strict=True):
        assert_close(actual, expected)
    assert schedules_of(lambda: ours(x)) == {"torch"}
    assert schedules_of(torch.no_grad()(lambda: ours(x))) == {"cpu"}


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_the_output_may_be_changed_and_the_state_detached_in_place(name):
    layer = trtrnn.convert(LAYERS[name]())
    y, state = layer(frame_for(layer))
    before = tree_map(torch.clone, state)
    y.add_(1).sum().backward()
    y.detach_()
    tree_map(torch.Tensor.detach_, state)
    torch.testing.assert_close(state, before)


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell"])
def test_a_cells_state_may_be_changed_in_place(name):
    cell = trtrnn.convert(LAYERS[name]())
    sum(state.mul_(2).sum() for state in tree_leaves(cell(frame_for(cell)))).backward()
    assert cell.weight_ih.grad.any()


@pytest.mark.parametrize(("where", "error"), [("meta", ValueError), (torch.float64, TypeError)])
def test_a_weight_that_does_not_suit_the_input_gets_the_usual_message(where, error):
    layer = trtrnn.nn.GRU(3, 5)
    layer.weight_hh_l0 = torch.nn.Parameter(layer.weight_hh_l0.to(where))
    with pytest.raises(error, match="GRU: weight_hh"):
        layer(torch.randn(1, 4, 3))


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (trtrnn.nn.GRU(3, 5, linear_before_reset=False), {}),
        (trtrnn.nn.RNN(3, 5, nonlinearity="identity"), {}),
        (trtrnn.nn.LSTM(3, 5, proj_size=2), {}),
        (trtrnn.nn.GRU(3, 5).bfloat16(), {}),
        (trtrnn.nn.GRU(3, 5), {"lengths": [1, 0, 1, 1]}),
    ],
    ids=str,
)
def test_what_pytorchs_cells_would_get_wrong_stays_on_the_kernels(layer, options):
    x = torch.randn(1, 4, 3, dtype=layer.weight_ih_l0.dtype)
    assert schedules_of(lambda: layer(x, **options)) == {"cpu"}


def test_a_wrong_state_gets_the_usual_message():
    with pytest.raises(ValueError, match=r"GRU: hx must be .* = \(1, 4, 5\), got \(1, 1, 5\)"):
        trtrnn.nn.GRU(3, 5)(torch.randn(1, 4, 3), torch.zeros(1, 1, 5))
