"""The published cells follow their papers' equations, which are written out here as loops."""

import pickle

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.cell.loops import random, results_and_gradients
from trtrnn import nn

STEPS, BATCH, INPUTS, HIDDEN = 6, 4, 5, 8


def standardized(v, axis, eps=1e-5):
    return (v - v.mean(axis, keepdim=True)) / (v.var(axis, correction=0, keepdim=True) + eps).sqrt()


def layer_norm_lstm(cell, xs):
    """Ba, Kiros and Hinton, equations 20 to 22."""
    h = c = xs.new_zeros(BATCH, HIDDEN)
    for x in xs:
        gates = standardized(h @ cell.recurrent.weight.T, 1) * cell.recurrent_norm.weight
        gates = gates + standardized(x @ cell.input.weight.T, 1) * cell.input_norm.weight
        i, f, g, o = (gates + cell.input_norm.bias).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * (standardized(c, 1) * cell.cell_norm.weight + cell.cell_norm.bias).tanh()
        yield h


def light_gru(cell, xs):
    """Ravanelli et al., equations 7a to 7c."""
    norm, projected = cell.norm, xs @ cell.input.weight.T
    if cell.training:
        projected = standardized(projected, (0, 1))
    else:
        projected = (projected - norm.running_mean) / (norm.running_var + 1e-5).sqrt()
    h, (u_z, u_h) = xs.new_zeros(xs.shape[1], HIDDEN), cell.recurrent.weight.chunk(2)
    for x in projected * norm.weight + norm.bias:
        z = (x[:, :HIDDEN] + h @ u_z.T).sigmoid()
        h = z * h + (1 - z) * (x[:, HIDDEN:] + h @ u_h.T).relu()
        yield h


def minimal_gru(cell, xs):
    """Feng et al., section 3.1."""
    h = xs.new_zeros(BATCH, HIDDEN)
    for x in xs @ cell.input.weight.T + cell.input.bias:
        z = x[:, :HIDDEN].sigmoid()
        h = (1 - z) * h + z * x[:, HIDDEN:]
        yield h


def scalar_lstm(cell, xs):
    """Beck et al., equations 8 to 14, which have no stabilizer."""
    h = c = n = xs.new_zeros(BATCH, HIDDEN)
    recurrent = torch.block_diag(*cell.recurrent)
    for x in xs:
        gates = x @ cell.input.weight.T + h @ recurrent.T + cell.input.bias
        i, f, z, o = gates.view(BATCH, len(cell.recurrent), 4, -1).movedim(2, 0).flatten(2)
        c, n = f.sigmoid() * c + i.exp() * z.tanh(), f.sigmoid() * n + i.exp()
        h = o.sigmoid() * c / n
        yield h


def randomized(layer):
    for tensor in layer.double().state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(0.3 * torch.rand_like(tensor))
    return layer


@pytest.mark.parametrize(
    ("make", "equations"),
    [
        (nn.LayerNormLSTM, layer_norm_lstm),
        (nn.LiGRU, light_gru),
        (lambda *sizes: nn.LiGRU(*sizes).eval(), light_gru),
        (nn.MinGRU, minimal_gru),
        (nn.SLSTM, scalar_lstm),
        (lambda *sizes: nn.SLSTM(*sizes, num_heads=2), scalar_lstm),
    ],
    ids=["LayerNormLSTM", "LiGRU", "LiGRU in eval", "MinGRU", "SLSTM", "SLSTM with heads"],
)
def test_two_layers_follow_the_paper_after_pickling(make, equations):
    layer = pickle.loads(pickle.dumps(randomized(make(INPUTS, HIDDEN, 2))))
    x = random(STEPS, BATCH, INPUTS)

    def on_paper(y=x):
        for cell in layer.cells:
            y = torch.stack(list(equations(cell, y)))
        return y

    leaves = [x, *layer.parameters()]
    torch.testing.assert_close(
        results_and_gradients(lambda: layer(x)[0], leaves), results_and_gradients(on_paper, leaves)
    )


@pytest.mark.parametrize("kind", [nn.LayerNormLSTM, nn.LiGRU, nn.MinGRU, nn.SLSTM])
def test_a_state_continues_a_sequence(kind):
    layer, x = randomized(kind(INPUTS, HIDDEN, 2)).eval(), random(STEPS, BATCH, INPUTS)
    first, state = layer(x[:2])
    second, state = layer(x[2:], state)
    torch.testing.assert_close((torch.cat([first, second]), state), layer(x))


def test_the_statistics_of_a_ligru_leave_out_the_padding():
    layer, x = randomized(nn.LiGRU(INPUTS, HIDDEN)), random(STEPS, BATCH, INPUTS)
    y, _ = layer(x, lengths=[4, 4, 0, 4])
    expected = torch.stack(list(light_gru(layer.cells[0], x[:4, [0, 1, 3]])))
    torch.testing.assert_close(y[:4, [0, 1, 3]], expected)


def test_an_slstm_stays_finite_on_huge_gates():
    layer = nn.SLSTM(INPUTS, HIDDEN)
    results, gradients = results_and_gradients(
        lambda: layer(300 * torch.randn(STEPS, BATCH, INPUTS)), list(layer.parameters())
    )
    assert all(tensor.isfinite().all() for tensor in tree_leaves([results, gradients]))


def test_a_neuron_fires_when_its_potential_passes_the_threshold():
    spikes, u = nn.LIF(beta=0.5)(torch.full((5, 1), 0.75))
    # The potentials are 0.75, 1.125, 0.3125, 0.90625 and 1.203125.
    assert spikes.flatten().tolist() == [0, 1, 0, 0, 1]
    assert u.item() == 1.203125


def test_learned_neurons_have_the_fast_sigmoids_gradient():
    beta, threshold = (torch.nn.Parameter(torch.rand(n).double() / 2 + 0.4) for n in (HIDDEN, ()))
    layer, x = nn.LIF(beta, threshold, slope=5, batch_first=True), random(BATCH, STEPS, 2, HIDDEN)

    def on_paper():
        u, spike, spikes = 0, 0, []
        for current in x.unbind(1):
            u = beta * u + current - threshold * spike
            spike, smooth = (
                (u > threshold).double(),
                (u - threshold) / (1 + 5 * (u - threshold).abs()),
            )
            spikes.append(spike + smooth - smooth.detach())
        return torch.stack(spikes, 1), u

    leaves = [x, *layer.parameters()]
    assert len(leaves) == 3
    torch.testing.assert_close(
        results_and_gradients(lambda: layer(x), leaves), results_and_gradients(on_paper, leaves)
    )
