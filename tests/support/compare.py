"""Comparing an op, and its gradients, with its plain reference in float64."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch

from trtrnn.ops import elman, launcher

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
# These are relative to the largest expected value. In 16 bits they allow for one rounding.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
# The ops give these arguments no gradient.
CONSTANT = ("dropout_mask", "scale", "forget_scale")


@contextlib.contextmanager
def reference_only():
    """Treat the CPU as a device that has no kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(launcher.LAUNCHERS, "cpu")
        yield


def assert_close(actual, expected, tolerance=None, name="result"):
    actual, expected = torch.as_tensor(actual).detach(), torch.as_tensor(expected).detach()
    tolerance = TOLERANCE[actual.dtype] if tolerance is None else tolerance
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(
        actual.cpu().double(),
        expected.cpu().double(),
        rtol=0,
        atol=tolerance * scale,
        msg=lambda text: f"{name}: {text}",
    )


def as_list(outputs):
    return [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)


def differentiable(arguments):
    """Return a new autograd leaf for each argument that has a gradient, by name."""
    return {
        name: value.detach().requires_grad_()
        for name, value in arguments.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point() and name not in CONSTANT
    }


def results_and_gradients(op, arguments):
    """Return the outputs, and the gradients of a fixed weighted sum of them, by name."""
    leaves = differentiable(arguments)
    outputs = as_list(op(**arguments | leaves))
    random = torch.Generator().manual_seed(1)
    # Eighths are exact in every type.
    weights = [torch.randint(-8, 9, y.shape, generator=random).to(y) / 8 for y in outputs]
    # With no steps and no initial state, a reference's final state is a constant.
    ys, weights = zip(
        *((y, w) for y, w in zip(outputs, weights, strict=True) if y.requires_grad), strict=True
    )
    gradients = torch.autograd.grad(ys, list(leaves.values()), weights, materialize_grads=True)
    found = {f"output {i}": y.detach() for i, y in enumerate(outputs)}
    return found | {f"gradient of {name}": d for name, d in zip(leaves, gradients, strict=True)}


def converted(arguments, *to):
    """Apply `Tensor.to` to the floating-point tensors. Other tensors only change their device."""

    def convert(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(*to) if value.is_floating_point() else value.to(value.to(*to).device)

    return {name: convert(value) for name, value in arguments.items()}


def tolerance_for(arguments):
    """Return a wider tolerance for a dense cell in 16 bits, and None for the default.

    Such a cell rounds h and its saved gates at every step, not just once.
    """
    dtype = next(iter(arguments.values())).dtype
    return 3 * TOLERANCE[dtype] if "weight_hh" in arguments and dtype.itemsize == 2 else None


def elman_with_slopes(active):
    """Return a ReLU Elman op whose slope is 1 where the mask `active`, of y's shape, is true.

    Rounding puts a few sums on the other side of 0. That hardly moves the outputs, which are
    checked against the true ReLU, but it switches a whole gradient on or off.
    """

    def op(*, activation, direction="forward", **arguments):
        slopes = active.chunk(2 if direction == "both" else 1, 2)
        # The reference calls relu once for each step, one direction after the other.
        steps = itertools.chain(
            slopes[0].flip(0) if direction == "reverse" else slopes[0],
            *(s.flip(0) for s in slopes[1:]),
        )
        with reference_only(), mock.patch("torch.relu", lambda x: x * next(steps)):
            return elman(**arguments, activation=activation, direction=direction)

    return op


def assert_matches_float64(op, arguments, device):
    exact = converted(arguments, torch.float64)
    with reference_only():
        expected = results_and_gradients(op, exact)
    arguments = converted(arguments, device)
    tolerance = tolerance_for(arguments)
    actual = results_and_gradients(op, arguments)
    if arguments.get("activation") == "relu" and "weight_hh" in arguments:
        same_slopes = results_and_gradients(elman_with_slopes(actual["output 0"].cpu() > 0), exact)
        expected |= {name: d for name, d in same_slopes.items() if name.startswith("gradient")}
    for name in expected:
        assert_close(actual[name], expected[name], tolerance, name)
    with torch.no_grad():  # Inference runs another op than training does.
        outputs = op(**arguments)
    for i, y in enumerate(as_list(outputs)):
        assert_close(y, expected[f"output {i}"], tolerance, f"inference output {i}")


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name


def misaligned(tensor):
    """Return an equal, contiguous tensor whose address is one element past an aligned one."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def transposed(tensor):
    """Return an equal tensor with its axes in the opposite order in memory."""
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def strided(tensor):
    """Return an equal tensor with a gap after each element."""
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]
