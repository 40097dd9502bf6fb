"""The benchmarks of the recurrences that are no plain stock nodes, each beside its original."""

import tempfile
from functools import partial
from pathlib import Path

import torch

import trtrnn
from tests.benchmarks.implementations import checked, in_int8, session
from tests.benchmarks.published import ORIGINAL
from tests.benchmarks.timing import Benchmark
from tests.support.stock import StockModel
from tests.support.written_models import STATES, masked_loop, unrolled

STOCK_NODES = {
    "LSTM with peepholes": ("LSTM", {"given": ("B", "P")}),
    "LSTM with clip": ("LSTM", {"clip": 3.0}),
    "LSTM with a hard sigmoid": ("LSTM", {"activations": ["HardSigmoid", "Tanh", "Tanh"]}),
    "GRU with a hard sigmoid": ("GRU", {"activations": ["HardSigmoid", "Tanh"]}),
}


def against_original(work, shape, write, inputs, tolerance=1e-3):
    with tempfile.TemporaryDirectory() as folder:
        source = write(Path(folder, "original.onnx"))
        report = trtrnn.export.rewrite(source, target := Path(folder, "ours.onnx"))
        assert report.replaced
        ours = session(target, *inputs, native=True, threads=1)
        peers = {ORIGINAL: session(source, *inputs, threads=1)}
    return checked(Benchmark(work, shape, ours, peers, threads=1), tolerance)


def keras_loop(kind, shape):
    time, batch, size = shape
    x = torch.randn(batch, time, size) * (torch.rand(batch, time, 1) > 0.2)
    write = partial(masked_loop, kind=kind, size=size)
    return against_original(f"masked {kind} loop", shape, write, [x])


def stock_node(name, shape):
    op, options = STOCK_NODES[name]
    stock = StockModel(op, size=shape[2], **options)
    return against_original(name, shape, stock.save, [torch.randn(shape)])


def quantized_lstm(shape):
    def write(path):
        return in_int8(StockModel("LSTM", size=shape[2]).save(path))

    return against_original(
        "DynamicQuantizeLSTM", shape, write, [torch.randn(shape)], tolerance=0.1
    )


def steps(kind, shape):
    time, batch, size = shape
    inputs = [torch.randn(shape).squeeze(0), *(torch.randn(batch, size) for _ in STATES[kind])]
    write = partial(unrolled, kind=kind, steps=time, size=size)
    return against_original(f"unrolled {kind}", shape, write, inputs)


SEQUENCES = [
    (time, batch, size) for time, batch in [(256, 1), (128, 16)] for size in (64, 128, 256)
]
CHAINS = [(8, batch, size) for batch in (1, 16) for size in (64, 256)]

BENCHMARKS = [
    *(partial(keras_loop, kind, s) for kind in STATES for s in SEQUENCES),
    *(partial(stock_node, name, s) for name in STOCK_NODES for s in SEQUENCES),
    *(partial(quantized_lstm, shape) for shape in [(1, 1, 128), *SEQUENCES]),
    *(partial(steps, kind, s) for kind in STATES for s in [(1, 1, 16), (1, 1, 64), *CHAINS]),
]
