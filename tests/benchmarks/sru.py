"""The SRU contests. Shapes are (time, batch, hidden), and the input size is the hidden size."""

from dataclasses import replace
from functools import partial

import torch

import trtrnn
from tests.benchmarks.layers import native_against_fallback, training
from tests.benchmarks.timing import Contest
from tests.support.cases import sru_arguments
from tests.support.compare import assert_close, converted
from tests.support.sru_package import sru_package

ONNX_TARGETS = {(256, 1, 256): 4, (128, 32, 512): 1.25, (2048, 4, 256): 2.5}
TRAINING_TARGETS = {(256, 1, 256): 15, (128, 32, 512): 2.5, (2048, 4, 256): 15}
GPU_SHAPES = [(128, 32, 512), (2048, 4, 256), (4096, 1, 512), (4096, 8, 1536), (1024, 64, 1024)]


def in_onnxruntime(shape, target=None):
    return native_against_fallback("SRU", trtrnn.nn.SRU(shape[2], shape[2], 1), shape, target)


def in_training(shape, target=None):
    ours, theirs = (package.SRU(shape[2], shape[2], 1) for package in (trtrnn.nn, sru_package()))
    return training("SRU", ours, "sru 2.6.0", theirs, shape, target)


def against_its_products(shape):
    """Any SRU layer that trains needs these three, so they bound the speed-up over any peer."""
    contest = in_training(shape)
    x, weight = torch.randn(shape[0] * shape[1], shape[2]), torch.randn(shape[2], 3 * shape[2])

    def products():
        u = x @ weight
        return u @ weight.T, x.T @ u

    return replace(contest, peer_name="its matrix products alone", peer=products)


def kernel(shape, backward, device="cuda"):
    """Against a copy of as many bytes as the kernel moves, which is the machine's limit."""
    arguments = sru_arguments(*shape)
    expected, _ = trtrnn.ops.sru(**arguments)
    arguments = converted(arguments, device)
    leaves = [arguments[name].requires_grad_(backward) for name in ("u", "x", "v", "bias")]
    h, _ = trtrnn.ops.sru(**arguments)
    assert_close(h, expected, 1e-3)
    if backward:
        ours = partial(torch.autograd.grad, h, leaves, torch.randn_like(h), retain_graph=True)
    else:
        ours = partial(trtrnn.ops.sru, **arguments)
    source, copy = h.new_zeros(2, h.numel() * (10 if backward else 5) // 2)
    work = f"SRU kernel, {'backward' if backward else 'forward'}"
    return Contest(work, shape, ours, "a copy of its bytes", partial(copy.copy_, source))


CONTESTS = {
    "cpu": [
        *(partial(in_onnxruntime, *entry) for entry in ONNX_TARGETS.items()),
        *(partial(in_training, *entry) for entry in TRAINING_TARGETS.items()),
        partial(against_its_products, (128, 32, 512)),
    ],
    "cuda": [
        partial(kernel, shape, backward) for backward in (False, True) for shape in GPU_SHAPES
    ],
}
