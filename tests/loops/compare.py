"""Comparing a converted model with the original, which runs its own Python."""

import random

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


def results_of(model, x):
    """Return the outputs, all gradients, and a random number that shows how many were drawn."""
    torch.manual_seed(1)
    random.seed(1)
    x = x.clone().requires_grad_()
    ys = [torch.as_tensor(y) for y in tree_leaves(model(x))]
    loss = sum(y.sin().sum() for y in ys)
    return (
        ys,
        torch.autograd.grad(loss, [x, *model.parameters()], materialize_grads=True),
        torch.rand(1),
    )


def assert_same(converted, model, sizes=((1, 9), (6, 12), (3, 1))):
    for batch, steps in sizes:
        x = torch.randn(batch, steps, 4, dtype=torch.float64)
        torch.testing.assert_close(results_of(converted, x), results_of(model, x))


class _Counter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") not in ("dropout", "randn_like")
        return func(*args, **(kwargs or {}))


def runs_python_at_each_step(model, call=None):
    """Return whether PyTorch gets more calls for a longer input. Random draws do not count."""
    counts = []
    for steps in (20, 20, 20, 60):
        x = torch.randn(2, steps, 4, dtype=next(model.parameters()).dtype)
        with _Counter() as counter:
            (call or model)(x)
        counts.append(counter.count)
    return counts[-1] >= counts[-2] + 40
