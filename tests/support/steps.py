"""Models that scan a step of their own, and that can run it as a plain Python loop too."""

import torch
from torch import nn
from torch.utils._pytree import tree_map

import trtrnn


def loop(step, init, xs, *, reverse=False, lengths=None):
    """Do what `trtrnn.ops.scan` does, for one sequence and one output."""

    def where(rows, new, old):
        return torch.where(rows.reshape(-1, *[1] * (new.dim() - 1)), new, old)

    steps, batch = xs.shape[:2]
    state, ys = init, xs.new_zeros(steps, *step(init, xs.new_zeros(xs.shape[1:]))[1].shape)
    for t in reversed(range(steps)) if reverse else range(steps):
        rows = torch.ones(batch, dtype=torch.bool) if lengths is None else t < lengths
        new, y = step(state, xs[t])
        state = tree_map(lambda *pair, rows=rows: where(rows, *pair), new, state)
        ys[t] = where(rows, y, ys[t])
    return state, ys


class Scanning(nn.Module):
    def forward(self, *inputs):
        return self.over(trtrnn.ops.scan, *inputs)

    def looped(self, *inputs):
        return self.over(loop, *inputs)


class NormLstm(Scanning):
    """Takes its two states, and returns them."""

    def __init__(self, inputs=3, hidden=5):
        super().__init__()
        self.wx, self.wh = nn.Linear(inputs, 4 * hidden), nn.Linear(hidden, 4 * hidden, bias=False)
        self.norm = nn.LayerNorm(4 * hidden)

    def step(self, state, x):
        h, c = state
        i, f, g, o = self.norm(self.wx(x) + self.wh(h)).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h

    def over(self, scan, x, h, c):
        (h, c), y = scan(self.step, (h, c), x)
        return y, h, c


class TwoCells(Scanning):
    """Runs a gated cell in reverse over rows of given lengths, and then a selective scan."""

    def __init__(self, inputs=3, hidden=4, modes=2):
        super().__init__()
        self.gates, self.select = nn.Linear(inputs + hidden, 2 * hidden), nn.Linear(hidden, modes)
        self.log_rate = nn.Parameter(torch.randn(hidden, modes))

    def gated(self, h, x):
        z, candidate = self.gates(torch.cat([x, h], -1)).chunk(2, -1)
        h = torch.lerp(h, nn.functional.gelu(candidate), z.sigmoid())
        return h, h

    def selective(self, s, x):
        b = self.select(x).softmax(-1)[:, None]
        s = (-self.log_rate.exp() * x[..., None].sigmoid()).exp() * s + x[..., None] * b
        return s, s.sum(-1)

    def over(self, scan, x, lengths):
        hidden, modes = self.log_rate.shape
        _, y = scan(self.gated, x.new_zeros(x.shape[1], hidden), x, reverse=True, lengths=lengths)
        state, y = scan(self.selective, x.new_zeros(x.shape[1], hidden, modes), y)
        return y, state
