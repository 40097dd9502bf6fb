"""Helpers that set up the implementations that a benchmark compares, and check their results."""

import logging
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic

import trtrnn
from tests.benchmarks.timing import THREADS, Benchmark, Limit
from tests.support.compare import assert_close
from tests.support.other_runtimes import compiled_by_openvino

# `make bench` installs requirements.txt here.
SITE = Path(__file__).parents[2] / "build" / "benchmarks" / "site"

BUILT_IN, ITS_INT8 = "the built-in op", "ONNX Runtime's int8"


def checked(benchmark, tolerance=1e-3):
    """Return the benchmark if each peer's tensors match ours. A peer may return fewer."""
    ours = benchmark.ours()
    for name, peer in benchmark.peers.items():
        for mine, theirs in zip(ours, peer(), strict=False):
            assert_close(mine, theirs, tolerance, f"{benchmark.work} against {name}")
    return benchmark


def with_errors(benchmark, exact):
    """Return the benchmark with each first output's error against the peer `exact`, by norm."""
    expected = benchmark.peers[exact]()[0]
    for name, function in {"trtrnn": benchmark.ours, **benchmark.peers}.items():
        if name != exact:
            difference = np.linalg.norm(function()[0] - expected)
            benchmark.errors[name] = float(difference / np.linalg.norm(expected))
    return benchmark


def session(model, *inputs, native=False, threads=THREADS):
    """Return a function that runs the file in a bare session, without the runner's checks."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if native:
        trtrnn.export.register_ops(options)
    loaded = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {i.name: x.detach().numpy() for i, x in zip(loaded.get_inputs(), inputs, strict=True)}
    return partial(loaded.run, None, feed)


def in_int8(stock):
    """Write the file that ONNX Runtime's own quantizer makes of this one, and return its path."""
    logging.disable()  # It advises a preprocessing step, which does nothing for one LSTM.
    quantize_dynamic(stock, path := stock.with_name("dynamic.onnx"))
    logging.disable(logging.NOTSET)
    return path


def openvino(model, *inputs, threads):
    """Return a function that runs the file in OpenVINO."""
    request = compiled_by_openvino(model, threads).create_infer_request()
    arrays = [x.detach().numpy() for x in inputs]
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()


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
