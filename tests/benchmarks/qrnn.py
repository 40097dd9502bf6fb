"""The contests of ForgetMult, QRNN and Tile."""

from functools import partial

import torch

import trtrnn
from tests.benchmarks.layers import native_against_fallback
from tests.benchmarks.sru import GPU_SHAPES, ONNX_TARGETS
from tests.benchmarks.timing import Contest
from tests.support.compare import assert_close

FORGET_MULT_SHAPES = [(128, 32, 512), (2048, 4, 256), (4096, 1, 512)]
TILINGS = [
    ((1, 32, 512), (128, 1, 1)),
    ((64, 1, 512), (1, 256, 1)),
    ((256, 256), (16, 16)),
    ((8, 16, 32, 32), (2, 2, 4, 4)),
]


def backward_of(y, leaves, gradient):
    return partial(torch.autograd.grad, y, leaves, gradient, retain_graph=True)


def forget_mult(shape, backward, device="cpu"):
    """`torch.mul` moves as many bytes as the forward pass, and half as many as the backward."""
    x, f = torch.randn(shape, device=device), torch.rand(shape, device=device)
    h = trtrnn.ops.forget_mult(x, f)
    assert_close(h[1:], f[1:] * x[1:] + (1 - f[1:]) * h[:-1])
    ours, work, target = partial(trtrnn.ops.forget_mult, x, f), "forward", 1 / 1.5
    if backward:
        leaves = [tensor.detach().requires_grad_() for tensor in (x, f)]
        ours, work, target = (
            backward_of(trtrnn.ops.forget_mult(*leaves), leaves, h),
            "backward",
            1 / 3,
        )
    return Contest(
        f"ForgetMult, {work}", shape, ours, "torch.mul", partial(torch.mul, f, x), target
    )


def in_onnxruntime(shape, target=None):
    return native_against_fallback("QRNN", trtrnn.nn.QRNN(shape[2], shape[2]), shape, target)


def tile(shape, reps, against_sum, device="cpu"):
    x = torch.randn(shape, device=device, requires_grad=True)
    gradient = torch.randn_like(x.tile(reps))
    ours, theirs = (backward_of(op(x, reps), x, gradient) for op in (trtrnn.ops.tile, torch.tile))
    assert_close(ours()[0], theirs()[0])
    peer = (
        ("its sum to a scalar", gradient.sum, 1 / 1.5) if against_sum else ("torch.tile", theirs, 1)
    )
    return Contest("Tile, backward", f"{shape} x {reps}", ours, *peer)


def kernels(shapes, device):
    return [
        *(partial(forget_mult, shape, back, device) for back in (False, True) for shape in shapes),
        *(partial(tile, *tiling, summed, device) for summed in (False, True) for tiling in TILINGS),
    ]


CONTESTS = {
    "cpu": [
        *(partial(in_onnxruntime, *entry) for entry in ONNX_TARGETS.items()),
        *kernels(FORGET_MULT_SHAPES, "cpu"),
    ],
    "cuda": kernels(GPU_SHAPES, "cuda"),
}
