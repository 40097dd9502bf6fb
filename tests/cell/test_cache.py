"""A step is traced once, and again whenever anything that it reads has changed."""

import collections
import dataclasses
import functools
import gc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.cell import cells
from tests.cell.loops import assert_same_as_loop, eager_loop, random
from trtrnn.ops import _scan, scan

GAIN = 0.5


@dataclasses.dataclass
class Settings:
    leak: float = 0.1


Scaled = collections.namedtuple("Scaled", "value")


def helper(v):
    return Scaled(v * GAIN).value


class Table(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.power = 1


class Model(nn.Module):
    shift = 0.2

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3).eval()
        self.activation, self.stack = nn.LeakyReLU(), nn.Sequential(nn.Tanh())
        self.settings, self.table = Settings(), Table(rates=[0.5, 0.25])
        self.array, self.function, self.plain = np.ones(3), torch.sin, torch.ones(3).double()
        self.plain.gain, self.get = 1, {}.get
        self.double()

    def forward(self, h, x):
        from tests.cell.cells import Selective

        x = x**self.table.power * self.plain.gain * self.get("gain", 1) / Selective.modes
        v = self.activation(self.norm(self.linear(h))) + helper(x) * self.plain
        v = self.stack(v) * self.table["rates"][1] + self.settings.leak + self.shift
        v = self.function(v * torch.from_numpy(self.array)) * (2 if self.training else 1)
        return v, v


def changed(name, value):
    return lambda model, patch: patch.setattr(model, name, value)


CHANGES = {
    "a parameter's values": lambda model, _: model.linear.weight.data.mul_(2),
    "a parameter": lambda model, _: setattr(model.linear, "bias", nn.Parameter(random(3))),
    "a parameter for None": lambda model, _: setattr(model.linear, "bias", None),
    "a parameter's shape": lambda model, _: setattr(model.plain, "data", random(1).detach()),
    "a frozen parameter": lambda model, _: model.linear.weight.requires_grad_(False),
    "a tensor that gains a gradient": lambda model, _: model.plain.requires_grad_(),
    "tied parameters": lambda model, _: setattr(model.norm, "bias", model.linear.bias),
    "a buffer": lambda model, _: model.norm.running_mean.add_(1),
    "the mode": changed("training", False),
    "a stock module's setting": lambda model, _: setattr(model.activation, "negative_slope", 0.7),
    "a module": changed("activation", nn.ELU()),
    "a longer Sequential": lambda model, _: model.stack.append(nn.Sigmoid()),
    "a function": changed("function", torch.cos),
    "a number in an object": lambda model, _: setattr(model.settings, "leak", 0.4),
    "a number in a list": lambda model, _: model.table["rates"].reverse(),
    "an array": lambda model, _: model.array.fill(3),
    "a class's attribute": lambda _, patch: patch.setattr(Model, "shift", 0.9),
    "an attribute that hides the class's": changed("shift", 0.9),
    "a global of a helper": lambda _, patch: patch.setitem(globals(), "GAIN", 3),
    "a helper": lambda _, patch: patch.setitem(globals(), "helper", torch.tanh),
    "a method": lambda _, patch: patch.setattr(Model, "forward", lambda _, h, x: (h * x, h)),
    "a hook": lambda model, _: model.linear.register_forward_hook(lambda *call: -call[2]),
    "a backward hook": lambda model, _: model.linear.register_full_backward_hook(
        lambda _, d, __: (0 * d[0],)
    ),
    "a hook of all modules": lambda _, patch: patch.setitem(
        nn.modules.module._global_forward_hooks, -1, lambda m, _, y: -y if type(m) is nn.Tanh else y
    ),
    "a stock module's code": lambda _, patch: patch.setattr(nn.Tanh, "forward", lambda _, v: v),
    "an attribute of a dict": lambda model, _: setattr(model.table, "power", 3),
    "an attribute of a tensor": lambda model, _: setattr(model.plain, "gain", 3),
    "a bound builtin's dict": lambda model, _: model.get.__self__.update(gain=3),
    "a module that the step imports": lambda _, patch: patch.setattr(cells.Selective, "modes", 3),
    "pruning": lambda model, _: prune.l1_unstructured(model.linear, "weight", 4),
    "weight norm": lambda model, _: parametrizations.weight_norm(model.linear),
}


@pytest.fixture
def traces(monkeypatch):
    """Return a list that gains an entry whenever a step is compiled, starting from no cache."""
    made, finish = [], _scan.ScanKernel
    cache = _scan.StepCache(lambda compiled: made.append(None) or finish(compiled))
    monkeypatch.setattr(_scan, "_KERNELS", cache)
    return made


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_takes_effect(change, monkeypatch):
    model, init, x = Model(), random(4, 3), random(2, 4, 3)
    scan(model, init, x)
    with torch.no_grad():
        scan(model, init, x)
    change(model, monkeypatch)
    assert_same_as_loop(model, init, x, [*model.parameters(), model.plain])


def test_other_lengths_batches_values_and_instances_need_no_trace(traces):
    for steps, batch in [(2, 4), (9, 1), (1, 3), (3, 17)]:
        model = Model()
        assert_same_as_loop(model, random(batch, 3), random(steps, batch, 3), [model.linear.bias])
    assert len(traces) == 2  # One has gradients, and one has none.


@pytest.mark.parametrize("form", ["closure", "default", "partial", "method"])
def test_a_step_that_is_made_anew_is_traced_only_for_new_numbers(form, traces):
    def step(rate, weight, h, x):
        return (h := (rate * h @ weight + x).tanh()), h

    for rate in (0.5, 0.5, 2, 0.5, True, -0.0):
        weight = random(3, 3)
        steps = {
            "closure": (lambda r, w: lambda h, x: step(r, w, h, x))(rate, weight),
            "default": lambda h, x, r=rate, w=weight: step(r, w, h, x),
            "partial": functools.partial(step, rate, weight),
            "method": types.MethodType(lambda me, h, x: step(*me, h, x), (rate, weight)),
        }
        assert_same_as_loop(steps[form], random(4, 3), random(2, 4, 3), [weight])
    assert len(traces) == 2 * 4


@torch.no_grad()
def test_each_layer_of_a_deep_stack_is_traced_once(traces):
    steps = [functools.partial(lambda rate, h, x: (h + rate, h), rate) for rate in range(20)]
    for _ in range(2):
        finals = [scan(step, torch.zeros(1), torch.zeros(1, 1))[0].item() for step in steps]
        assert finals == list(range(20))
    assert len(traces) == 20


def test_another_type_takes_effect():
    model = nn.RNNCell(3, 3)
    for dtype, tolerance in [(torch.float32, 1e-5), (torch.float64, 1e-12), (torch.float32, 1e-5)]:
        init, x = random(4, 3, dtype=dtype), random(2, 4, 3, dtype=dtype)
        weights = list(model.to(dtype).parameters())
        assert_same_as_loop(lambda h, x: (model(x, h), h), init, x, weights, tolerance)


def test_one_tensor_may_become_two():
    first = random(3)
    for second in (first, random(3), first):
        step = functools.partial(lambda a, b, h, x: (h * a + x * b, h), first, second)
        assert_same_as_loop(step, random(4, 3), random(2, 4, 3), [first, second])


def test_the_cache_keeps_no_model_alive():
    model = Model()
    scan(model, random(4, 3), random(2, 4, 3))
    references = [weakref.ref(model), weakref.ref(model.linear.weight)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@torch.no_grad()
def test_a_number_that_keeps_changing_is_right_and_warned_of():
    def run(rate):
        return scan(lambda h, x: (h + rate, h), torch.zeros(1), torch.zeros(2, 1))[0].item()

    with pytest.warns(UserWarning, match="has been traced 64 times"):
        assert [run(rate) for rate in range(64)] == list(range(0, 128, 2))


def test_threads_may_trace_and_run_at_once(traces):
    problems = [(Model(), random(batch, 3), random(4, batch, 3)) for batch in range(1, 9)]
    for number, (model, _, _) in enumerate(problems):
        model.settings.leak = number % 3
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda problem: scan(*problem), problems))
    torch.testing.assert_close(found, [eager_loop(*problem) for problem in problems])
