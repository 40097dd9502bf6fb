"""Training steps that should be no slower than they have to, each beside an ordinary one."""

from functools import partial
from unittest import mock

import torch

import trtrnn
from tests.benchmarks.timing import THREADS, Contest, Limit
from tests.support.backends import core_capped_at, runs_here
from trtrnn.ops import launcher

SHAPE = (512, 4, 128)
LAYERS = {
    name: partial(getattr(trtrnn.nn, name), num_layers=1) for name in ("LSTM", "GRU", "SRU", "QRNN")
}


def step(layer, x, d_y=None):
    x.requires_grad_()
    d_y = torch.ones_like(x) if d_y is None else d_y
    return lambda: torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], d_y)


def length(name, shape):
    layer, (steps, *others) = LAYERS[name](shape[2], shape[2]), shape
    limit = Limit("ten short ones", step(layer, torch.randn(shape)), 10)
    longer = (10 * steps, *others)
    return Contest(
        f"{name}, ten times the length", longer, step(layer, torch.randn(longer)), limit=limit
    )


def denormals(name, shape):
    """With no bias and no later input the state decays, as the last step's gradient does."""
    layer = LAYERS[name](shape[2], shape[2])
    for parameter in layer.parameters():
        parameter.detach().mul_(parameter.dim() > 1)
    x, d_y = torch.zeros(2, *shape)
    x[0], d_y[-1] = torch.randn(2, *shape[1:])
    limit = Limit("ordinary values", step(layer, torch.randn(shape)))
    return Contest(f"{name}, decaying", shape, step(layer, x, d_y), limit=limit)


def threads(name, shape):
    run = step(LAYERS[name](shape[2], shape[2]), torch.randn(shape))

    def on(count):
        torch.set_num_threads(count)
        return run()

    limit = Limit("two threads", partial(on, THREADS))
    return Contest(f"{name}, eight threads", shape, partial(on, 8), limit=limit)


def avx2(name, shape):
    """Only the kernels are capped. PyTorch's products stay as they are, so the layers have few."""
    run = step(LAYERS[name](8, shape[2]), torch.randn(*shape[:2], 8), torch.ones(shape))

    def on(level):
        with mock.patch.object(launcher, "core", partial(core_capped_at, level)):
            return run()

    limit = Limit("AVX-512", partial(on, "avx512"))
    return Contest(f"{name}, AVX2 only", shape, partial(on, "avx2"), limit=limit)


CONTESTS = [
    *(partial(avx2, name, (128, 16, 256)) for name in LAYERS if runs_here("avx512")),
    *(partial(each, name, SHAPE) for each in (length, denormals, threads) for name in LAYERS),
]
