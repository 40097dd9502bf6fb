"""A step that cannot be compiled gives an error with its operator and its line."""

import inspect
import random as python_random
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.cell.loops import assert_same_as_loop, random
from trtrnn.ops import scan

H, X = torch.zeros(4, 6), torch.ones(5, 4, 6)
WEIGHT, ORDER, TOTAL = torch.ones(6, 6, requires_grad=True), torch.arange(6), torch.zeros(6)
TRAINING_NORM, DROPOUT = nn.BatchNorm1d(6, track_running_stats=False), nn.Dropout()
SCRIPT = torch.jit.CompilationUnit("def product(a, b):\n  return a.mm(b)\n")
LAZY = nn.LazyLinear(6)
SPARSE = torch.eye(6).to_sparse()

# Each has the operator that its error names, and the cause.
REFUSED = {
    "sort": (lambda v: v.sort().values, "aten.sort", "an operator that programs lack"),
    "convolution": (lambda v: F.conv1d(v[:, None], WEIGHT[:1, :1, None])[:, 0], "conv", "lack"),
    "if": (lambda v: v if v.sum() > 0 else -v, "__bool__", "branches on a tensor"),
    "if on a weight": (lambda v: v if WEIGHT.sum() > 0 else -v, "__bool__", "branches on a tensor"),
    "item": (lambda v: v * WEIGHT[0, 0].item(), "item", "needs them in Python"),
    "tolist": (lambda v: v * v.tolist()[0][0], "tolist", "needs them in Python"),
    "alpha": (lambda v: v.add(v, alpha=TOTAL[0]), "scalar", "needs them in Python"),
    "list of tensors": (lambda v: v * torch.tensor([TOTAL[0]]), "tensor", "needs them in Python"),
    "old constructor": (lambda v: v * torch.Tensor([TOTAL[0]]), "__float__", "needs them in"),
    "TorchScript": (lambda v: SCRIPT.product(v, WEIGHT), "aten.mm", "weights to TorchScript"),
    "sparse": (lambda v: v @ SPARSE, "torch.sparse_coo", "uses a sparse tensor"),
    "nonzero": (lambda v: v + len(v.nonzero()), "aten.nonzero", "for a shape"),
    "mean over rows": (lambda v: v - v.mean(0), "aten.mean", "mixes the rows"),
    "sum of all": (lambda v: v / v.sum(), "aten.sum", "mixes the rows"),
    "attention over rows": (lambda v: v @ v.T @ v, "aten.mm", "mixes the rows"),
    "first row": (lambda v: v + v[0], "aten.add", "mixes the rows"),
    "batch norm": (lambda v: TRAINING_NORM(v), "batch_norm", "mixes the rows"),
    "noise": (lambda v: v + torch.randn_like(v), "aten.randn_like", "draws random numbers"),
    "dropout": (lambda v: DROPOUT(v), "bernoulli", "draws random numbers"),
    "lookup": (lambda v: v[:, ORDER], "aten.index", "indexes by a tensor"),
    "complex": (lambda v: torch.complex(v, v).abs(), "aten.complex", "complex tensors"),
    "out": (lambda v: v + torch.add(TOTAL, 1, out=TOTAL), "add", "passes out="),
    "lazy": (lambda v: LAZY(v), "UninitializedParameter", "Call it once before the scan"),
    "side effect": (lambda v: v + TOTAL.add_(1), "aten.add_", "changes .* in place"),
}


@pytest.mark.parametrize(("function", "operator", "cause"), REFUSED.values(), ids=REFUSED)
def test_an_error_names_the_cause_the_operator_and_the_line(function, operator, cause):
    line = re.escape(f"{__file__}:{function.__code__.co_firstlineno}")
    with pytest.raises(
        ValueError, match=rf"(?s)cannot be compiled.*{cause}.*{operator}.* {line}\)"
    ):
        scan(lambda h, x: (function(h + x), x), H, X)
    assert not TOTAL.any()


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda h, x: (torch.cat([h, x], 1), x), r"from \(batch, 6\) to \(batch, 12\)"),
        (lambda h, x: (h.double(), x), "type of the state from torch.float32 to torch.float64"),
        (lambda h, x: ((h, x), x), "not nested as init is"),
        (lambda h, x: h + x, r"must return a pair \(state, output\), and returns a Tensor"),
        (lambda h, x: (h, x.T), r"an output of shape \(6, 4\), not \(batch, ...\)"),
        (lambda h, x: (h.flip(0) + x, x), "mixes the rows"),
        (lambda h, x: (h * (python_random.random() < 2), x), "draws random numbers in Python"),
        (lambda h, x: (h.roll(1, 0), x), "mixes the rows"),
    ],
)
def test_a_wrong_result_is_named_with_the_line_of_the_step(step, cause):
    line = re.escape(f"{__file__}:{step.__code__.co_firstlineno}")
    with pytest.raises(ValueError, match=f"{cause}.*{line}"):
        scan(step, H, X)


def test_an_operator_whose_gradient_cannot_be_compiled_is_named():
    class Sorting(torch.autograd.Function):
        forward = staticmethod(lambda ctx, v: v.clone())
        backward = staticmethod(lambda ctx, d: d.sort().values)

    line = inspect.currentframe().f_lineno - 2
    with pytest.raises(ValueError, match=f"aten.sort at .*:{line}"):
        scan(lambda h, x: (Sorting.apply(h @ WEIGHT), x), H, X)


def test_a_weights_gradient_that_is_clipped_at_each_step_is_refused():
    class Clipping(torch.autograd.Function):
        forward = staticmethod(lambda ctx, weight: weight.sign())
        backward = staticmethod(lambda ctx, d: d.clamp(-1, 1))

    with pytest.raises(ValueError, match="not linear"):
        scan(lambda h, x: (h @ Clipping.apply(WEIGHT), x), H, X)


def test_a_step_that_treats_some_rows_apart_is_refused():
    with pytest.raises(ValueError, match="mixes the rows"):
        scan(lambda h, x: (torch.cat([h[:8], -h[8:]]), x), torch.ones(16, 1), torch.ones(2, 16, 1))


def test_a_step_that_counts_its_calls_is_refused():
    calls = []

    def step(h, x):
        calls.append(None)
        return h + len(calls), x

    with pytest.raises(ValueError, match="does not compute the same each time"):
        scan(step, H, X)


class Keeping(nn.Module):
    """Adds the input of `delay` steps ago, which it keeps in attributes."""

    def __init__(self, delay):
        super().__init__()
        self.delay, self.now, self.last, self.older = delay, None, None, None

    def forward(self, h, x):
        if self.delay == 2:
            self.older = self.last
        if self.delay:
            self.last = self.now
        self.now = x
        kept = [self.now, self.last, self.older][self.delay]
        return h if kept is None else h + kept, h


@pytest.mark.parametrize("delay", [1, 2])
def test_a_module_that_keeps_a_state_is_refused_and_left_as_it_was(delay):
    with pytest.raises(ValueError, match="keeps a tensor in now"):
        scan(module := Keeping(delay), H, X)
    assert (module.now, module.last, module.older) == (None, None, None)


def test_an_attribute_that_is_only_overwritten_gets_a_warning():
    with pytest.warns(UserWarning, match="assigns to now, which scan leaves unchanged"):
        assert torch.equal(scan(module := Keeping(0), H, X)[0], X.sum(0))
    assert module.now is None


def test_a_step_that_collects_its_states_is_refused():
    states = []
    with pytest.raises(ValueError, match=r"keeps a tensor in states\.0"):
        scan(lambda h, x: (h + x, states.append(h)), H, X)


def test_the_steps_own_error_is_passed_on_and_later_calls_work():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        scan(lambda h, x: (h @ WEIGHT[:3], x), H, X)
    with pytest.raises(ZeroDivisionError):
        scan(lambda h, x: 1 / 0, H, X)
    assert_same_as_loop(lambda h, x: (h * x, h), random(4, 6), random(5, 4, 6))


def test_a_step_past_the_limits_is_refused_as_soon_as_it_gets_there():
    rounds = []

    def endless(h, x):
        while True:
            rounds.append(None)
            h = F.gelu(h, approximate="tanh")

    with pytest.raises(ValueError, match="past 4096 instructions"):
        scan(endless, H, X)
    assert len(rounds) < 4096
    with pytest.raises(ValueError, match="elements for one row, and the limit is 4194304"):
        scan(lambda h, x: (h, x[..., None].expand(-1, 6, 10**10).exp()), H, X)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"step": 3}, TypeError, "step must be a function or a module, got int"),
        ({"xs": None}, ValueError, "xs must have a tensor of .* got no tensor"),
        ({"xs": torch.ones(5)}, ValueError, r"xs must have a tensor of .* got \(5,\)"),
        ({"xs": (X, X[:2])}, ValueError, r"xs must be \(time, batch, ...\) = \(5, 4, ...\)"),
        ({"xs": X.numpy()}, TypeError, "xs must be a tensor, .* got ndarray"),
        ({"xs": X.cfloat()}, TypeError, "xs is torch.complex64"),
        ({"xs": X.long() << 25}, ValueError, "cannot hold the integer 33554432"),
        ({"init": 0.0}, TypeError, "init must be a tensor, .* got float"),
        ({"init": H[0]}, ValueError, r"init must be \(batch, ...\) = \(4, ...\) .* got \(6,\)"),
        ({"init": H.to("meta")}, ValueError, "init must be on cpu, as xs is, got meta"),
        ({"lengths": [1, 2]}, ValueError, r"lengths must be \(batch\) = \(4,\)"),
        ({"lengths": [1, 2, 6, 0]}, ValueError, r"lengths\[2\] must be from 0 to 5, got 6"),
        ({"resets": torch.ones(4, 5)}, ValueError, r"resets must be \(time, batch\) = \(5, 4\)"),
        ({"resets": [True]}, TypeError, "resets must be a .*ensor"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        scan(**{"step": lambda h, x: (h + x, h), "init": H, "xs": X, **arguments})


def test_second_derivatives_and_transforms_are_refused():
    def loss(x):
        return scan(lambda h, x: (h * x, h), H + 1, x)[1].sum()

    with pytest.raises(RuntimeError, match="gradients of gradients"):
        torch.autograd.grad(loss(x := X.clone().requires_grad_()), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"not under torch\.func"):
        torch.func.grad(loss)(X)
