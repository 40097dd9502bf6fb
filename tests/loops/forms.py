"""The ways in which people write loops over time. Each takes x as (batch, time, 4)."""

import collections
import dataclasses

import torch
from torch import nn
from torch.nn import functional

LIFTED = {}


class Parts(nn.Module):
    """Has all that any form uses, and runs the forms that it is given."""

    def __init__(self, *forms):
        super().__init__()
        self.forms = forms
        self.wx, self.wh, self.out = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 4)
        self.lstm, self.gru = nn.LSTMCell(4, 6), nn.GRUCell(4, 6)
        self.stack = nn.ModuleList([nn.GRUCell(4, 6), nn.GRUCell(6, 6)])
        self.layer = nn.LSTM(4, 6, 2, batch_first=True)
        self.embedding, self.conv = nn.Embedding(3, 6), nn.Conv1d(1, 3, 3)
        self.h0, self.table = nn.Parameter(torch.randn(1, 6)), nn.Parameter(torch.randn(2000, 6))
        self.neuron, self.horizon = Neuron(), 9
        self.register_buffer("memory", None, persistent=False)

    def step(self, frame, h):
        return torch.tanh(self.wx(frame) + self.wh(h))

    def zeros(self, x):
        return x.new_zeros(x.shape[0], 6)

    def forward(self, x):
        # An exporter would merge two loops that compute the same from one input.
        return [form(self, x + i / 8) for i, form in enumerate(self.forms)]


@dataclasses.dataclass
class Options:
    slope: float


class Spike(torch.autograd.Function):
    """A smooth stand-in for a threshold, whose gradient is not its derivative."""

    @staticmethod
    def forward(ctx, v, options):
        ctx.save_for_backward(v)
        return torch.sigmoid(options.slope * v)

    @staticmethod
    def backward(ctx, d):
        return d / (1 + ctx.saved_tensors[0].abs()) ** 2, None


class Neuron(nn.Module):
    def reset(self):
        self.v = 0.0

    def forward(self, current):
        self.v = 0.5 * self.v + current
        spike = Spike.apply(self.v - 1, Options(slope=4))
        with torch.no_grad():
            keep = 1 - spike
        self.v = self.v * keep
        return spike


def lifted(loops=1):
    def register(form):
        LIFTED[form] = loops
        return form

    return register


@lifted()
def index_and_stack(self, x):
    h, ys = self.zeros(x), []
    for t in range(x.size(1)):
        h = self.step(x[:, t], h)
        ys.append(h)
    return torch.stack(ys, dim=1), h


@lifted()
def unbind_and_cat(self, x):
    h, ys = self.zeros(x), []
    for frame in x.unbind(1):
        h = self.step(frame, h)
        ys += [self.out(h).unsqueeze(1)]
    return torch.cat(ys, 1)


@lifted(2)
def a_head_on_each_output(self, x):
    h, ys = self.zeros(x), []
    for frame in x.unbind(1):
        ys.append(h := self.step(frame, h))
    return h, torch.add(torch.stack(ys).sum(), other=torch.stack([self.out(y) for y in ys]))


@lifted()
def iterating_a_tensor_for_the_last_state(self, x):
    h = self.zeros(x)
    for frame in x.transpose(0, 1):
        h = self.step(frame, h)
    return h


@lifted()
def assigning_steps(self, x):
    batch, steps, _ = x.shape
    h, y = self.zeros(x), x.new_empty(batch, steps, 6)
    for t in range(steps):
        y[:, t] = h = self.step(x[:, t, :], h)
    return y


@lifted()
def reading_the_step_before(self, x):
    y = x.new_zeros(x.shape[1] + 1, x.shape[0], 6)
    for t, frame in enumerate(x.unbind(1)):
        y[t + 1] = self.step(frame, y[t].clone())
    return y[1:]


@lifted(2)
def both_directions(self, x):
    h, forward, backward = self.zeros(x), [], []
    for t in range(x.shape[1]):
        h = self.step(x.select(1, t), h)
        forward.append(h)
    for t in reversed(range(x.shape[1])):
        h = self.step(x[:, t], h)
        backward.append(h)
    return torch.stack(forward) + torch.stack(backward[::-1])


@lifted()
def counting_down(self, x):
    h, ys = self.zeros(x), []
    frames = x.split(1, dim=1)
    order = range(len(frames) - 1, -1, -1)
    for t in order:
        h = self.step(frames[t].squeeze(1), h)
        ys.insert(0, h)
    return torch.stack(ys, 1), ys[-1]


@lifted()
def mirrored_index(self, x):
    steps, h, ys = x.shape[1], self.zeros(x), []
    for t in range(steps):
        h = self.step(x[:, steps - 1 - t] - x[:, t : t + 1].squeeze(1), h)
        ys.append(h)
    return torch.stack(list(reversed(ys)), -1)


@lifted()
def layers_in_one_loop(self, x):
    state, ys = x.new_zeros(2, x.shape[0], 6), []
    for t in range(x.shape[1]):
        h, new = x[:, t], []
        for layer, cell in enumerate(self.stack):
            h = cell(h, state[layer]) * 0.9
            new.append(h)
        state = torch.stack(new)
        ys.append(h)
    return torch.stack(ys), state


@lifted()
def a_loop_for_each_layer(self, x):
    frames = x.unbind(1)
    for layer in range(len(self.stack)):
        h, outputs = self.zeros(x), []
        for t in range(len(frames)):
            h = self.stack[layer](frames[t], h)
            outputs.append(h)
        frames = outputs
    return torch.stack(frames)


Pair = collections.namedtuple("Pair", "h c")


@dataclasses.dataclass
class Box:
    h: torch.Tensor


@lifted()
def nested_states(self, x):
    zeros = self.zeros(x)
    pair, items, box, record = Pair(zeros, zeros), [zeros] * 2, Box(zeros), {"h": [], "c": []}
    for frame in x.unbind(1):
        pair = Pair(self.step(frame, pair.c), pair.h + box.h)
        items[0], items[1] = items[1] * 0.5 + pair.h, items[0]
        box = Box(items[0].sin())
        record["h"].append(pair.h)
        record["c"].append(pair.c)
    return torch.stack(record["h"]), torch.stack(record["c"]), *pair, *items, box.h


@lifted()
def state_in_an_attribute(self, x):
    self.neuron.reset()
    spikes = torch.stack([self.neuron(self.wx(x[:, t])) for t in range(x.shape[1])])
    return spikes, self.neuron.v


@lifted()
def state_in_a_buffer(self, x):
    self.memory = self.zeros(x)
    for t in range(x.shape[1]):
        self.memory = self.step(x[:, t], self.memory)
    return self.memory


@lifted()
def state_changed_in_place(self, x):
    h, total, ys = self.zeros(x), self.zeros(x), []
    for t in range(x.shape[1]):
        h *= 0.5
        h += self.wx(x[:, t])
        total.add_(h)
        ys.append(h + 1)
    return torch.stack(ys), h, total


@lifted()
def state_at_the_end_of_a_list(self, x):
    hs, cs = [self.zeros(x)], [self.zeros(x)]
    for t in range(x.shape[1]):
        cs.append(cs[t] * 0.5 + hs[-1])
        hs.append(self.step(x[:, t], cs[-1]))
    return torch.stack(hs[1:]), cs[-1]


@lifted()
def an_inner_loop(self, x):
    h = self.zeros(x)
    for t in range(x.shape[1]):
        for _ in range(5):
            h = h + 0.2 * (self.step(x[:, t], h) - h)
    return h


@lifted()
def a_mask_drawn_before(self, x):
    h, ys = self.zeros(x), []
    mask = functional.dropout(torch.ones_like(h), 0.3, self.training)
    for t in range(x.shape[1]):
        h = self.step(x[:, t], h * mask)
        ys.append(h)
    return torch.stack(ys)


@lifted()
def dropout_and_noise_at_each_step(self, x):
    h = self.zeros(x)
    for t in range(x.shape[1]):
        h = functional.dropout(self.step(x[:, t], h), 0.3, self.training)
        if self.training:
            h = h + torch.randn_like(h)
    return h


@lifted()
def no_state_at_first(self, x):
    z, h, ys = self.wx(x).transpose(0, 1), None, []
    for frame, gate in zip(z.tanh(), z.sigmoid(), strict=True):
        new = gate * frame
        if h is not None:
            new = new + (1 - gate) * h
        ys.append(h := new)
    return torch.stack(ys)


@lifted()
def a_learned_start(self, x):
    for t in range(x.shape[1]):
        if t == 0:
            h = self.h0.expand(x.shape[0], -1)
        h = self.step(x[:, t], h)
    return h


@lifted()
def another_first_step(self, x):
    h, ys = None, []
    for t in range(x.shape[1]):
        h = self.step(x[:, t] - x[:, t - 1], h) if t > 0 else self.wx(x[:, t]).cos()
        ys.append(h)
    return torch.stack(ys, 1)


@lifted()
def a_branch_for_one_step(self, x):
    h = self.h0
    if x.shape[1] == 1:
        return self.step(x[:, 0], h)
    for t in range(x.shape[1]):
        h = self.step(x[:, t], h)
    return h


@lifted()
def masked_by_lengths(self, x):
    h, lengths = self.zeros(x), (x[:, :, 0] > 0).sum(1)
    for t in range(x.shape[1]):
        h = torch.where((t < lengths)[:, None], self.step(x[:, t], h), h)
    return h


@lifted()
def a_table_with_no_batch(self, x):
    h = self.zeros(x)
    for t in range(x.shape[1]):
        h = self.step(x[:, t], h + self.table[t].tanh())
    return h


@lifted()
def no_batch_at_all(self, x):
    h = x.new_zeros(6)
    for frame in x.mean(0):
        h = self.step(frame, h).softmax(0)
    return h


@lifted()
def embedding_and_convolution(self, x):
    h, tokens = self.zeros(x), x[..., :3].argmax(2)
    for t in range(x.shape[1]):
        h = self.wh(h).tanh() + self.embedding(tokens[:, t])
        h = h * self.conv(x[:, t].unsqueeze(1)).flatten(1).sigmoid()
    return h


@lifted()
def feeding_back(self, x):
    frame, h, ys = x[:, 0], self.zeros(x), []
    for _ in range(x.shape[1]):
        h = self.step(frame, h)
        frame = self.out(h)
        ys.append(frame)
    return torch.stack(ys, 1)


@lifted(2)
def reading_and_then_forecasting(self, x):
    h, c, ys = self.zeros(x), self.zeros(x), []
    for frame in x.chunk(x.size(1), dim=1):
        h, c = self.lstm(frame.squeeze(1), (h, c))
        y = self.out(h)
        ys += [y]
    for _ in range(self.horizon):
        h, c = self.lstm(y, (h, c))
        y = self.out(h)
        ys += [y]
    return torch.cat(ys, dim=1)


@lifted()
def one_frame_of_a_layer(self, x):
    state, ys = None, []
    for t in range(x.shape[1]):
        y, state = self.layer(x[:, t : t + 1], state)
        ys.append(y)
    return torch.cat(ys, 1), *state


def _helper(step, frames, h):
    outputs = []
    for frame in frames:
        h = step(frame, h)
        outputs.append((h, h * 2))
    return outputs


@lifted(2)
def in_a_helper(self, x):
    pairs = _helper(self.step, x.unbind(1), self.zeros(x))
    return torch.stack([first + second for first, second in pairs])


@lifted()
def in_a_nested_function(self, x):
    h = self.zeros(x)

    def advance(frame):
        nonlocal h
        h = self.step(frame, h)

    def run():
        for t in range(x.shape[1]):
            advance(x[:, t])

    run()
    return h


@lifted()
def a_list_made_beforehand(self, x):
    h, ys = self.zeros(x), [None] * x.shape[1]
    for t in list(range(x.shape[1]))[::-1]:
        ys[t] = h = self.step(x[:, t], h) / x.shape[1]
    return torch.stack(ys, 1)


@lifted()
def a_tensor_that_grows(self, x):
    h, y = self.zeros(x), None
    for t in range(x.shape[1]):
        h = self.step(x[:, t], h)
        y = h[:, None] if y is None else torch.cat((y, h[:, None]), dim=1)
    return y


@lifted()
def a_while_loop(self, x):
    h, t = self.zeros(x), 0
    while t < len(x[0]):
        h = self.step(x[:, t], h)
        t += 1
    return h / t


@lifted()
def lstm_cell(self, x):
    state, ys = None, []
    for t in range(x.shape[1]):
        state = self.lstm(x[:, t], state)
        ys.append(state[0])
    return torch.stack(ys, 1), *state


@lifted()
def gru_cell_in_reverse(self, x):
    h, ys = self.zeros(x), []
    for t in range(x.shape[1] - 1, -1, -1):
        h = self.gru(x[:, t], h)
        ys.append(h.unsqueeze(1))
    ys.reverse()
    return torch.cat(ys, 1), h
