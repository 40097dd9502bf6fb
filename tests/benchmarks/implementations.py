"""Helpers that set up the implementations that a benchmark compares, and check their results."""

from functools import partial

import onnxruntime
import torch

import trtrnn
from tests.benchmarks.timing import THREADS, Benchmark, Limit
from tests.support.compare import assert_close


def checked(benchmark, tolerance=1e-3):
    """Return the benchmark if each peer's tensors match ours. A peer may return fewer."""
    ours = benchmark.ours()
    for name, peer in benchmark.peers.items():
        for mine, theirs in zip(ours, peer(), strict=False):
            assert_close(mine, theirs, tolerance, f"{benchmark.work} against {name}")
    return benchmark


def session(model, *inputs, native=False):
    """Return a function that runs the file in a bare session, without the runner's checks."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    if native:
        trtrnn.export.register_ops(options)
    loaded = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {i.name: x.detach().numpy() for i, x in zip(loaded.get_inputs(), inputs, strict=True)}
    return partial(loaded.run, None, feed)


def training(name, shape, layer, peers, x, *others, limit):
    """Return a benchmark of one forward and one backward pass.

    A peer is a module with copies of the layer's parameters, or a function of the layer's own.
    """
    x.requires_grad_()
    d_y = torch.randn_like(layer(x, *others)[0])

    def step(model):
        leaves = [x, *(model if isinstance(model, torch.nn.Module) else layer).parameters()]

        def run():
            y = model(x, *others)[0]
            return y, *torch.autograd.grad(y, leaves, d_y)

        return run

    steps = {key: step(peer) for key, peer in peers.items()}
    return checked(Benchmark(f"{name}, training", shape, step(layer), steps, limit))


def product_rate(multiplications):
    """Return the time of that many multiplications at the rate of one large matrix product."""
    a, b, out = torch.randn(3, 1024, 1024)
    return Limit("product rate", partial(torch.mm, a, b, out=out), multiplications / 1024**3)
