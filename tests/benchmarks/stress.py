"""Training steps under hard conditions, each timed against the same step under ordinary ones."""

from functools import partial
from unittest import mock

import torch

import trtrnn
from tests.benchmarks.timing import THREADS, Benchmark, Limit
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
    return Benchmark(
        f"{name}, ten times the length", longer, step(layer, torch.randn(longer)), limit=limit
    )


def denormals(name, shape):
    """Let the state and its gradient decay to denormals, by giving no bias and only one input."""
    layer = LAYERS[name](shape[2], shape[2])
    for parameter in layer.parameters():
        parameter.detach().mul_(parameter.dim() > 1)
    x, d_y = torch.zeros(2, *shape)
    x[0], d_y[-1] = torch.randn(2, *shape[1:])
    limit = Limit("ordinary values", step(layer, torch.randn(shape)))
    return Benchmark(f"{name}, decaying", shape, step(layer, x, d_y), limit=limit)


def threads(name, shape):
    run = step(LAYERS[name](shape[2], shape[2]), torch.randn(shape))

    def on(count):
        torch.set_num_threads(count)
        return run()

    limit = Limit("two threads", partial(on, THREADS))
    return Benchmark(f"{name}, eight threads", shape, partial(on, 8), limit=limit)


def avx2(name, shape):
    """Cap the kernels at AVX2. PyTorch's products cannot be capped, so the input size is small."""
    run = step(LAYERS[name](8, shape[2]), torch.randn(*shape[:2], 8), torch.ones(shape))

    def on(level):
        with mock.patch.object(launcher, "core", partial(core_capped_at, level)):
            return run()

    limit = Limit("AVX-512", partial(on, "avx512"))
    return Benchmark(f"{name}, AVX2 only", shape, partial(on, "avx2"), limit=limit)


BENCHMARKS = [
    *(partial(avx2, name, (128, 16, 256)) for name in LAYERS if runs_here("avx512")),
    *(partial(each, name, SHAPE) for each in (length, denormals, threads) for name in LAYERS),
]
