"""Contests that any layer can enter. Each checks the contenders' results before it is timed."""

import tempfile
from pathlib import Path

import torch

import trtrnn
from tests.benchmarks.timing import Contest
from tests.support.compare import assert_close

THREADS = 2


def native_against_fallback(name, layer, shape, target):
    x = torch.randn(shape)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "layer.onnx"
        trtrnn.export.to_onnx(layer, x[:2], path, input_names=["x"], output_names=["y"])
        native = trtrnn.export.load(path, threads=THREADS)
        stock = trtrnn.export.load(path, native=False, threads=THREADS)
    inputs = {"x": x.numpy()}
    assert_close(native.run(inputs)["y"], stock.run(inputs)["y"], 1e-4)
    return Contest(
        f"{name}, ONNX Runtime",
        shape,
        lambda: native.run(inputs),
        "the file's fallback",
        lambda: stock.run(inputs),
        target,
    )


def training(name, layer, peer_name, peer, shape, target):
    layer.load_state_dict(peer.state_dict())
    x = torch.randn(shape, requires_grad=True)
    d_y = torch.randn_like(layer(x)[0])

    def step(module):
        y = module(x)[0]
        return y, *torch.autograd.grad(y, [x, *module.parameters()], d_y)

    for ours, theirs in zip(step(layer), step(peer), strict=True):
        assert_close(ours, theirs, 1e-3)
    return Contest(
        f"{name}, forward and backward",
        shape,
        lambda: step(layer),
        peer_name,
        lambda: step(peer),
        target,
    )
