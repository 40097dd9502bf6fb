"""The contests of LSTM and GRU. Shapes are (time, batch, hidden), with an input of that size."""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch

import trtrnn
from tests.benchmarks.layers import THREADS, training
from tests.benchmarks.timing import Contest
from tests.support.compare import assert_close

# For inference, and for training.
TARGETS = {
    (256, 1, 256): (1.3, 1.5),
    (1, 1, 512): (1.0, 1.5),
    (2048, 4, 256): (1.2, 1.3),
    (128, 32, 512): (0.95, 1.0),
}
GPU_SHAPES = [
    (60, 32, 128),
    (512, 1, 256),
    (128, 32, 512),
    (1024, 16, 768),
    (128, 256, 256),
    (256, 64, 1024),
]
TWO_LAYERS = {"input_size": 293, "num_layers": 2, "bidirectional": True}


def layers(name, hidden, **options):
    ours, theirs = (
        getattr(package, name)(**{"input_size": hidden} | options, hidden_size=hidden)
        for package in (trtrnn.nn, torch.nn)
    )
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def in_onnxruntime(name, shape, target=None):
    """Both take a state, as a streaming model does: ONNX Runtime skips work without one."""
    ours, theirs = layers(name, shape[2])
    x = torch.randn(shape)
    state = theirs(x[:1])[1]
    tensors = [x, *(state if name == "LSTM" else [state])]
    names = {"input_names": ["x", "h0", "c0"][: len(tensors)], "output_names": ["y"]}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        paths = Path(folder) / "ours.onnx", Path(folder) / "stock.onnx"
        trtrnn.export.to_onnx(ours, (x[:2], state), paths[0], **names)
        torch.onnx.export(theirs, (x, state), paths[1], dynamo=False, **names)
        native, stock = (trtrnn.export.load(path, threads=THREADS) for path in paths)
    inputs = {key: t.detach().numpy() for key, t in zip(names["input_names"], tensors, strict=True)}
    assert_close(native.run(inputs)["y"], stock.run(inputs)["y"], 1e-4)
    return Contest(
        f"{name}, ONNX Runtime",
        shape,
        partial(native.run, inputs),
        "its built-in op",
        partial(stock.run, inputs),
        target,
    )


def in_training(name, shape, target=None):
    ours, theirs = layers(name, shape[2])
    return training(name, ours, "torch.nn", theirs, shape, target)


def replayed(function):
    """As a CUDA graph, which takes launch overhead out of the comparison."""
    function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function()
    return lambda: (graph.replay(), result)[1]


def against_cudnn(shape, dtype, mode, device="cuda", **options):
    ours, theirs = (layer.to(device, dtype) for layer in layers("LSTM", shape[2], **options))
    x = torch.randn(*shape[:2], ours.input_size, device=device, dtype=dtype)

    def run(layer):
        with torch.set_grad_enabled(mode == "training"):
            y = layer(x)[0]
            if y.requires_grad:
                torch.autograd.grad(y, list(layer.parameters()), y.detach())
        return y

    assert_close(run(ours), run(theirs), 0.05)
    contenders = [partial(run, layer) for layer in (ours, theirs)]
    if mode == "graph":
        contenders = list(map(replayed, contenders))
    work = f"LSTM{', two bidirectional layers' if options else ''}, {dtype}, {mode}"
    return Contest(work, shape, contenders[0], "cuDNN", contenders[1])


CONTESTS = {
    "cpu": [
        partial(contest, name, shape, targets[i])
        for i, contest in enumerate([in_onnxruntime, in_training])
        for name in ("LSTM", "GRU")
        for shape, targets in TARGETS.items()
    ],
    "cuda": [
        partial(against_cudnn, shape, dtype, mode, **options)
        for dtype in (torch.float32, torch.float16)
        for shape, options in [*((shape, {}) for shape in GPU_SHAPES), ((60, 32, 128), TWO_LAYERS)]
        for mode in ("eager", "graph", "training")
    ],
}
