"""Loops that must stay in Python. Each is a form for `Parts`, with words of its reason."""

import dataclasses
import logging
import queue
import random
from typing import ClassVar

import numpy as np
import torch

LEFT, IGNORED = {}, []
LOG = []
COUNTS = {"steps": 0}


def left(reason):
    def register(form):
        LEFT[form] = reason
        return form

    return register


def ignored(form):
    IGNORED.append(form)
    return form


@left("has a break in line")
def breaks(self, x):
    h = self.zeros(x)
    for t in range(x.shape[1]):
        h = self.step(x[:, t], h)
        if x.shape[1] > 10:
            break
    return h


@left("has a return in line")
def returns_early(self, x):
    h = self.zeros(x)
    for t in range(x.shape[1]):
        h = self.step(x[:, t], h)
        if t == 7:
            return -h
    return h


@left(r"branches on a tensor's values.*left_alone.py:\d+")
def branches_on_a_value(self, x):
    h, y = self.zeros(x), x.new_zeros(*x.shape[:2], 6)
    for t in range(x.shape[1]):
        y[:, t] = h = self.step(x[:, t], h)
        if h.sum() > 0:
            h = h * 0.5
    return y


@left(r"branches on the step's number.*left_alone.py:\d+")
def branches_late(self, x):
    h = self.zeros(x)
    for t in range(x.shape[1]):
        h = self.step(x[:, t], h if t < 9 else -h)
    return h, t


@left("branches on the step's number")
def branches_periodically(self, x):
    h = self.zeros(x)
    for t, frame in enumerate(x.unbind(1)):
        if (t + 1) % 7:
            h = self.step(frame, h)
    return h


@left("branches on the step's number")
def treats_the_last_step_apart(self, x):
    h = self.zeros(x)
    for t in range(x.shape[1]):
        h = self.step(x[:, t], h) * (2 if t == x.shape[1] - 1 else 1)
    return h


@left("computes with (it|the step's number) in Python")
def decays_in_python(self, x):
    h = self.zeros(x)
    for t in range(x.shape[1]):
        h = self.step(x[:, t] * 0.9**t, h)
    return h


@left("keeps a Python value in count")
def counts_by_hand(self, x):
    h, count = self.zeros(x), 0
    for frame in x.unbind(1):
        count = count + 1
        h = self.step(frame, h if count < 9 else -h)
    return h


@left("adds to ys, and also reads that list")
def counts_by_its_list(self, x):
    h, ys = self.zeros(x), []
    for frame in x.unbind(1):
        ys.append(h := self.step(frame, h if len(ys) < 9 else -h))
    return torch.stack(ys)


@left("passes the step's number to __getitem__")
def attends_to_the_past(self, x):
    h = self.zeros(x)
    for t in range(x.shape[1]):
        h = self.step(x[:, : t + 1].mean(1), h)
    return h


@left("indexes a sequence beyond one of its ends")
def wraps_around(self, x):
    h = self.zeros(x)
    for t in range(x.shape[1]):
        h = self.step(x[:, t - 1], h)
    return h


@left("side effect: it adds to self.history")
def records_in_an_attribute(self, x):
    h, self.history = self.zeros(x), []
    for frame in x.unbind(1):
        self.history.append(h := self.step(frame, h))
    return self.history


def _log(h):
    LOG.append(h.detach())


@left("side effect: it changes the global LOG")
def logs_to_a_global(self, x):
    h = self.zeros(x)
    LOG.clear()
    for frame in x.unbind(1):
        _log(h := self.step(frame, h))
    return h, *LOG


@left("side effect: it changes the global COUNTS.steps")
def counts_in_a_global(self, x):
    h, COUNTS["steps"] = self.zeros(x), 0
    for frame in x.unbind(1):
        h = self.step(frame, h)
        COUNTS["steps"] += 1
    return h * COUNTS["steps"]


@left("side effect: it prints")
def prints(self, x):
    h = self.zeros(x)
    for frame in x.unbind(1):
        h = self.step(frame, h)
        print(end="")
    return h


@left("side effect: it writes to a stream")
def logs(self, x):
    h = self.zeros(x)
    for frame in x.unbind(1):
        h = self.step(frame, h)
        logging.getLogger(__name__).warning("a step")
    return h


@left("advances an iterator")
def takes_from_an_iterator(self, x):
    h, frames = self.zeros(x), iter(x.transpose(0, 1))
    for _ in range(x.shape[1]):
        h = self.step(next(frames), h)
    return h


@left("iterates over a generator")
def iterates_a_generator(self, x):
    h = self.zeros(x)
    for frame in (each * 2 for each in x.transpose(0, 1)):
        h = self.step(frame, h)
    return h


@left("draws random numbers in Python")
def forces_now_and_then(self, x):
    h = self.zeros(x)
    for t in range(x.shape[1]):
        h = self.step(x[:, t] if random.random() < 0.9 else self.out(h), h)
    return h


@left(r"mixes the rows of the batch.*left_alone.py:\d+")
def mixes_rows(self, x):
    h = self.zeros(x)
    for t in range(x.shape[1]):
        h = torch.nn.functional.dropout(self.step(x[:, t], h - h.mean(0)), 0.3, self.training)
        h = h * h.sum(0)
    return h


@left(r"programs lack.*aten.sort at .*left_alone.py:\d+")
def sorts(self, x):
    h = self.zeros(x)
    for t in range(x.shape[1]):
        h = torch.nn.functional.dropout(self.step(x[:, t], h).sort().values, 0.3, self.training)
    return h


@left("collects a tensor that the next step changes in place")
def collects_one_tensor_many_times(self, x):
    h, ys = self.zeros(x), []
    for t in range(x.shape[1]):
        h += self.wx(x[:, t])
        ys.append(h)
    return torch.stack(ys)


@left("assigns to one step of a tensor, and reads other steps")
def reads_what_it_writes(self, x):
    y = x.new_zeros(*x.shape[:2], 6)
    for t in range(x.shape[1]):
        y[:, t] = self.step(x[:, t], y.sum(1))
    return y


@left("side effect: it changes first")
def swaps_modules(self, x):
    h, first, second = self.zeros(x), self.stack[0], self.gru
    for t in range(x.shape[1]):
        h = first(x[:, t], h)
        first, second = second, first
    return h


@dataclasses.dataclass(slots=True)
class Clock:
    ticks: int = 0


@left("keeps a Python value in clock.ticks")
def counts_in_slots(self, x):
    h, clock = self.zeros(x), Clock()
    for frame in x.unbind(1):
        clock.ticks += 1
        h = self.step(frame, h if clock.ticks < 9 else -h)
    return h


class Tracer:
    seen: ClassVar = []

    def note(self, h):
        self.seen.append(h.detach())


@left("side effect: it changes the global seen")
def records_in_a_class(self, x):
    h, tracer = self.zeros(x), Tracer()
    tracer.seen.clear()
    for frame in x.unbind(1):
        tracer.note(h := self.step(frame, h))
    return h, *tracer.seen


@left("keeps a Python value in generator")
def draws_from_its_own_generator(self, x):
    h, generator = self.zeros(x), np.random.RandomState(0)
    for t in range(x.shape[1]):
        h = self.step(x[:, t] if generator.rand() < 0.8 else self.out(h), h)
    return h


@left("computes integers that float32 cannot hold")
def counts_far(self, x):
    h, count = self.zeros(x).float(), torch.ones(len(x), 1, dtype=torch.int64)
    for frame in x.float().unbind(1):
        h, count = h / 2 + frame[:, :1], count + 10_000_001
    return h, count % 7


@left("is a while loop of another form")
def runs_while(self, x):
    h, t = self.zeros(x), x.shape[1]
    while t:
        t -= 1
        h = self.step(x[:, t], h)
    return h


def unseen(self, x):
    """Only a comparison of the results shows that its later steps differ."""
    h, factors = self.zeros(x), queue.SimpleQueue()
    for factor in (1, 1, 1, *[-1] * 2000):
        factors.put(factor)
    for t in range(x.shape[1]):
        h = self.step(x[:, t], h) * factors.get()
    return h


@ignored
def over_layers(self, x):
    h, states = x[:, 0], x.new_zeros(2, len(x), 6)
    for i in range(len(states)):
        h = self.stack[i](h, states[i])
    for cell in self.stack[1:]:
        h = cell(h)
    return h


@ignored
def over_rows_and_features(self, x):
    columns, loss = [], 0
    for i in range(x.shape[2]):
        columns.append(x[:, :, i].sort(1).values)
    for row in x.repeat(2, 1, 1):
        loss = loss + row[row > 0].mean()
    return torch.stack(columns), loss


@ignored
def over_stacked_weights(self, x):
    h = self.wx(x)
    for row in self.wh.weight:
        h = torch.tanh(h * row)
    return h


@ignored
def refining_a_fixed_number_of_times(self, x):
    h = self.zeros(x)
    for _ in range(self.horizon):
        h = self.step(x[:, 0], h)
    return h
