"""Sizes beyond 32 bits are computed if they fit in memory, and refused if they overflow."""

import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tests.support.cases import ONE_OF_EACH, PADDED, each
from tests.support.compare import as_list, assert_close, converted, reference_only, tolerance_for
from tests.support.nodes import node_of, open_node
from trtrnn.ops import tile

# The batch repeats a few rows. Their number is odd, so an offset that wraps reads a wrong row.
STEPS, ROWS, HIDDEN = 50, 7, 64
ELEMENTS = int(1.05 * 2**31)


def with_rows(arguments, widen):
    """Apply `widen(tensor, axis)` along the batch, which is the only axis of size ROWS."""
    return {
        name: widen(value, value.shape.index(ROWS))
        if torch.is_tensor(value) and ROWS in value.shape
        else value
        for name, value in arguments.items()
    }


@each(PADDED)
def test_pytorch_refuses_an_overflow_before_it_allocates(case):
    def endless(tensor, axis):
        one = tensor.narrow(axis, 0, 1)
        return one.expand(*(2**51 if a == axis else -1 for a in range(tensor.dim())))

    # A copy of any of these would fail with the allocator's RuntimeError.
    with pytest.raises(ValueError, match="too large to index"):
        case.op(**with_rows(case.arguments(3, ROWS, 4, pad=False), endless))


@each(ONE_OF_EACH)
def test_onnx_runtime_refuses_an_overflow_before_it_allocates(case):
    # An empty sequence takes no memory whatever its batch, but its final state would.
    op, attributes, arrays = node_of(case.op, case.arguments(0, 1, 4))
    endless = {
        name: array.reshape(0, 2**51, *array.shape[2:]) if array.size == 0 else array
        for name, array in arrays.items()
    }
    with pytest.raises(InvalidArgument, match="too large to index"):
        open_node(op, attributes, arrays).run(None, endless)


def assert_repeats(found, expected, tolerance):
    axis = expected.shape.index(ROWS)
    copies = found.unflatten(axis, (-1, ROWS))
    for extreme in (copies.amin(axis), copies.amax(axis)):
        assert_close(extreme, expected, tolerance)


@pytest.mark.slow
@each(PADDED)
def test_a_sequence_of_more_than_2_to_the_31_elements_matches_float64(device, case):
    few = case.arguments(STEPS, ROWS, HIDDEN, torch.float16)
    with reference_only():
        expected = as_list(case.op(**converted(few, torch.float64)))
    times = ELEMENTS // next(iter(few.values())).numel()
    many = with_rows(converted(few, device), lambda t, axis: torch.cat([t] * times, axis))
    assert next(iter(many.values()))[:-1].numel() > 2**31
    for pair in zip(as_list(case.op(**many)), expected, strict=True):
        assert_repeats(*pair, tolerance_for(few))


@pytest.mark.slow
def test_a_tiling_of_more_than_2_to_the_31_elements_and_its_gradient_are_right(device):
    x = torch.randn(STEPS, ROWS, HIDDEN, dtype=torch.bfloat16, device=device, requires_grad=True)
    times = ELEMENTS // x.numel()
    y = tile(x, (1, times, 1))
    assert_repeats(y.detach(), x, 0)
    assert_close(torch.autograd.grad(y, x, y)[0], times * x.double())
