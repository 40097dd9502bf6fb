"""Steps of the kinds that people write, each with its weights and the shapes of its tensors.

The first four are an LSTM, a layer-norm LSTM, a cell with two dependent products and a spiking
neuron, whose inputs are already projected. The benchmarks use them too.
"""

import torch
from torch import nn
from torch.nn import functional as F


class Cell(nn.Module):
    """A step over a state of two vectors, with a recurrent weight for each of `columns`."""

    gates, columns = 1, ()

    def __init__(self, hidden):
        super().__init__()
        self.hidden = hidden
        weights = (torch.randn(hidden, n * hidden) / hidden**0.5 / 2 for n in self.columns)
        self.w = nn.ParameterList(weights)

    @property
    def input_size(self):
        return self.gates * self.hidden

    def start(self, x):
        return (x.new_zeros(x.shape[1], self.hidden),) * 2


class Lstm(Cell):
    gates, columns = 4, (4,)

    def norm(self, v):
        return v

    def forward(self, state, x):
        h, c = state
        i, f, g, o = (x + self.norm(h @ self.w[0])).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * self.norm(c).tanh()
        return (h, c), h


class NormLstm(Lstm):
    def norm(self, v):
        return F.layer_norm(v, v.shape[-1:])


class TwoProducts(Cell):
    columns = 1, 3

    def start(self, x):
        return x.new_zeros(x.shape[1], self.hidden)

    def forward(self, h, x):
        a, b, gate = ((x + h @ self.w[0]).tanh() @ self.w[1]).chunk(3, -1)
        h = a.tanh() + gate.sigmoid() * (b.tanh() - a.tanh())
        return h, h


class Spike(torch.autograd.Function):
    """A threshold at 1, with the gradient of a fast sigmoid."""

    @staticmethod
    def forward(ctx, c):
        ctx.save_for_backward(c)
        return (c > 1).to(c.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + 5 * (ctx.saved_tensors[0] - 1).abs()) ** 2


class Spiking(Cell):
    def forward(self, state, x):
        h, c = state
        c = 0.9 * c + x - h
        h = Spike.apply(c)
        return (h, c), h


class Selective(Cell):
    """Mamba's scan, on frames that hold u, the step size before its softplus, B and C."""

    modes = 16

    def __init__(self, hidden):
        super().__init__(hidden)
        self.log_a = nn.Parameter(torch.arange(1.0, self.modes + 1).log().repeat(hidden, 1))
        self.d = nn.Parameter(torch.ones(hidden))

    @property
    def input_size(self):
        return 2 * (self.hidden + self.modes)

    def start(self, x):
        return x.new_zeros(x.shape[1], self.hidden, self.modes)

    def forward(self, s, x):
        u, dt, b, c = x.split([self.hidden, self.hidden, self.modes, self.modes], -1)
        dt = F.softplus(dt)
        s = (dt[..., None] * -self.log_a.exp()).exp() * s + (dt * u)[..., None] * b[:, None]
        return s, (s * c[:, None]).sum(-1) + self.d * u


class Liquid(Cell):
    """A liquid time-constant cell, with a synapse for each pair of units and an inner loop."""

    def __init__(self, hidden):
        super().__init__(hidden)
        self.mu, self.sigma, self.weight, self.reversal = (
            nn.Parameter(torch.randn(hidden, hidden)) for _ in range(4)
        )

    start = TwoProducts.start

    def forward(self, v, x):
        for _ in range(3):
            open_ = F.softplus(self.weight) * (self.sigma * (v[..., None] - self.mu)).sigmoid()
            v = (v + x + (open_ * self.reversal).sum(1)) / (1.5 + open_.sum(1))
        return v, v


class Joined(Cell):
    """A minimal gated unit, whose products take the input and the state joined."""

    def __init__(self, hidden):
        super().__init__(hidden)
        self.gate, self.candidate = (nn.Linear(2 * hidden, hidden) for _ in range(2))
        self.head = nn.Linear(hidden, 3)

    start = TwoProducts.start

    def forward(self, h, x):
        f = self.gate(torch.cat([x, h], 1)).sigmoid()
        h = torch.lerp(h, self.candidate(torch.cat([x, f * h], 1)).tanh(), f)
        return h, self.head(h).softmax(-1)


CELLS = Lstm, NormLstm, TwoProducts, Spiking, Selective, Liquid, Joined
