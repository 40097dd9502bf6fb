"""The benchmarks of LSTM, GRU and Elman in PyTorch. Shapes are (time, batch, hidden)."""

from functools import partial
from unittest import mock

import torch

import trtrnn
from tests.benchmarks.implementations import checked, product_rate, training
from tests.benchmarks.timing import Benchmark
from trtrnn.nn import dense_forward

CELLS = ("LSTM", "GRU", "RNN")
# This shape has two bidirectional layers on 293 inputs. The others have one on `hidden` inputs.
STACKED = (60, 32, 128)
SHAPES = [
    (256, 1, 128),
    (256, 1, 256),
    (256, 1, 512),
    (2048, 4, 256),
    STACKED,
    (128, 32, 512),
    (1, 1, 128),
    (1, 1, 512),
]
GPU_SHAPES = [
    (60, 32, 128),
    (512, 1, 256),
    (128, 32, 512),
    (1024, 16, 768),
    (128, 256, 256),
    (256, 64, 1024),
]
# Each entry is a cell, a form and a shape. The "stepwise" form runs on our kernels although a layer
# would hand it to cuDNN, which shows whether that is still the faster choice.
GPU_LAYERS = [
    *((name, "one layer", shape) for name in ("LSTM", "GRU") for shape in GPU_SHAPES),
    ("LSTM", "stacked", STACKED),
    ("LSTM", "a frame", (1, 1, 512)),
    *(("LSTM", "stepwise", shape) for shape in [(64, 1, 2048), (64, 64, 2048)]),
]


def layers(name, shape, stacked=None):
    """Return our layer, torch.nn's, and an input."""
    options = {"input_size": shape[2], "hidden_size": shape[2]}
    if shape == STACKED if stacked is None else stacked:
        options |= {"input_size": 293, "num_layers": 2, "bidirectional": True}
    theirs = getattr(torch.nn, name)(**options)
    return trtrnn.convert(theirs), theirs, torch.randn(*shape[:2], theirs.input_size)


def state_of(layer, x):
    """Return a state to start from, as a stream has. Without one, ONNX Runtime skips some work."""
    with torch.no_grad():
        return layer(x[:1])[1]


def multiplications(layer, x):
    return x.shape[0] * x.shape[1] * sum(p.numel() for p in layer.parameters() if p.dim() == 2)


def in_training(name, shape):
    ours, theirs, x = layers(name, shape)
    limit = product_rate(3 * multiplications(theirs, x))
    return training(name, shape, ours, {"torch.nn": theirs}, x, state_of(theirs, x), limit=limit)


def eager_call(name, shape):
    ours, theirs, x = layers(name, shape)
    ours, theirs = (torch.no_grad()(lambda layer=layer: layer(x)[:1]) for layer in (ours, theirs))
    return checked(Benchmark(f"{name}, PyTorch without grad", shape, ours, {"torch.nn": theirs}))


class Replayed:
    """A call as a CUDA graph, which takes launch overhead out of the comparison."""

    def __init__(self, function):
        # A graph holds only addresses. The function keeps the tensors there alive.
        self.function, self.graph = function, torch.cuda.CUDAGraph()
        function()
        with torch.cuda.graph(self.graph):
            self.result = function()

    def __call__(self):
        self.graph.replay()
        return self.result


def never(*arguments):
    return False


def against_cudnn(name, form, shape, dtype, mode, device):
    ours, theirs, x = (part.to(device, dtype) for part in layers(name, shape, form == "stacked"))
    x.requires_grad_(mode == "training")

    def run(layer):
        with torch.set_grad_enabled(mode == "training"):
            y = layer(x)[0]
        if not y.requires_grad:
            return [y]
        # Only the input's gradient is compared: in 16 bits the others are long, rounded sums.
        return [y, torch.autograd.grad(y, [x, *layer.parameters()], y.detach())[0]]

    run_ours = partial(run, ours)
    if form == "stepwise":
        run_ours = mock.patch.object(dense_forward, "hands_over", never)(run_ours)
    with trtrnn.ops.record_schedules() as calls:
        run_ours()
    mine, cudnn = map(Replayed if mode == "graph" else partial, (run_ours, partial(run, theirs)))
    work = f"{name}, {form}, {str(dtype).removeprefix('torch.')}, {mode}, on {calls[0].schedule}"
    return checked(
        Benchmark(work, shape, mine, {"cuDNN": cudnn}, counts_host=mode != "graph"), 0.05
    )


BENCHMARKS = [
    *(partial(in_training, name, shape) for name in CELLS for shape in SHAPES),
    *(partial(eager_call, name, (1, 1, 32)) for name in CELLS),
]
