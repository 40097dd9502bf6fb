"""Tests that apply only to the SRU kernels, on every CPU level, the emulator and a GPU."""

import itertools
import math

import pytest
import torch

from tests.support.cases import SRU_OPTIONS, sru_arguments
from tests.support.compare import (
    DTYPES,
    assert_close,
    assert_matches_float64,
    converted,
    misaligned,
    reference_only,
    transposed,
)
from trtrnn.ops import sru

each_option = pytest.mark.parametrize("options", SRU_OPTIONS.values(), ids=SRU_OPTIONS)


def by_the_equations(u, v, bias, direction, activation, **given):
    """Compute h and the final c one number at a time, in Python floats."""
    steps, batch, _ = u.shape
    width = len(v) // 2
    u = u.view(steps, batch, width, -1)
    h, final = u.new_zeros(steps, batch, width), u.new_zeros(batch, width)
    g = {"identity": float, "tanh": math.tanh, "relu": lambda c: max(c, 0)}[activation]

    def get(name, index, default):
        return given[name][index].item() if name in given else default

    for b, j in itertools.product(range(batch), range(width)):
        reverse = direction == "reverse" or (direction == "both" and j >= width // 2)
        c = get("c0", (b, j), 0)
        for t in reversed(range(steps)) if reverse else range(steps):
            if get("pad", (t, b), False):
                continue
            u0, u1, u2, *u3 = u[t, b, j].tolist()
            v_f = v[j].item() + get("v_step", (t, b, 2 * j), 0)
            v_r = v[width + j].item() + get("v_step", (t, b, 2 * j + 1), 0)
            f = 1 / (1 + math.exp(-(u1 + v_f * c + bias[j].item())))
            r = 1 / (1 + math.exp(-(u2 + v_r * c + bias[width + j].item())))
            c = f * c + (1 - f) * u0
            s = u3[0] if u3 else get("scale", 0, 1) * get("x", (t, b, j), 0)
            h[t, b, j] = s + get("dropout_mask", (b, j), 1) * r * (g(c) - s)
        final[b, j] = c
    return h, final


@each_option
def test_the_reference_follows_the_equations(options):
    arguments = sru_arguments(5, 3, 2, torch.float64, **options)
    with reference_only():
        actual = sru(**arguments)
    for result, expected in zip(actual, by_the_equations(**arguments), strict=True):
        assert_close(result, expected)


def test_nan_in_a_live_step_stays_in_its_column(backend):
    arguments = converted(sru_arguments(40, 2, 9, activation="relu"), backend)
    arguments["u"][5, 1, 3 * 4 + 1] = math.nan
    expected = torch.zeros(40, 2, 9, dtype=torch.bool)
    expected[5:, 1, 4] = True
    assert torch.equal(sru(**arguments)[0].isnan().cpu(), expected)


def test_an_expanded_state_and_odd_gradients_equal_contiguous_ones(backend):
    arguments = converted(sru_arguments(6, 3, 8), backend)
    u = arguments["u"].requires_grad_()
    state = arguments["c0"][:1].expand(3, 8)
    h, c = sru(**arguments | {"c0": state.contiguous()})
    [expected] = torch.autograd.grad([h, c], u, [torch.ones_like(h), torch.ones_like(c)])
    h, c = sru(**arguments | {"c0": state})
    assert torch.equal(torch.autograd.grad(h.sum() + c.sum(), u, retain_graph=True)[0], expected)
    odd = [misaligned(torch.ones_like(h)), transposed(torch.ones_like(c))]
    assert torch.equal(torch.autograd.grad([h, c], u, odd)[0], expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_chunks_equal_the_whole(backend, dtype):
    arguments = converted(sru_arguments(90, 2, 7, dtype), backend)
    whole, final = sru(**arguments)
    c, pieces = arguments["c0"], []
    for u, x in zip(*(arguments[name].split([1, 0, 50, 39]) for name in "ux"), strict=True):
        h, c = sru(**arguments | {"u": u, "x": x, "c0": c})
        pieces.append(h)
    assert_close(torch.cat(pieces), whole)
    assert_close(c, final)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_16_bit_sequence_does_not_stall(backend, dtype):
    u = torch.tensor([1.0, 7.0, 0.0], dtype=dtype, device=backend).repeat(4000, 1, 1)
    zero = torch.zeros(2, device=backend)
    forget = 1 / (1 + math.exp(-7))
    assert sru(u, zero, zero)[1].item() == pytest.approx(1 - forget**4000, rel=1e-4)


def test_saturated_gates_match_float64(backend):
    arguments = sru_arguments(40, 2, 9, activation="tanh")
    gates = arguments["u"].view(40, 2, 9, 3)[..., 1:]
    gates[::2] = 1e4 * gates[::2].sign()
    assert_matches_float64(sru, arguments, backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_tanh_is_accurate_at_every_magnitude(backend, dtype):
    c = torch.logspace(-12, 2, 3000, dtype=dtype) * torch.tensor([1, -1]).repeat(1500)
    gates = torch.full_like(c, 1e4)  # These make f = 0 and r = 1, so that h = tanh(c).
    u = torch.stack([c, -gates, gates], dim=-1).view(1, 1, -1).to(backend)
    zero = u.new_zeros(2 * len(c))
    h, _ = sru(u, zero, zero, activation="tanh")
    rtol = 2e-6 if dtype == torch.float32 else 1e-13
    torch.testing.assert_close(h.flatten().cpu(), c.tanh(), rtol=rtol, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_converts_as_torch_does(backend, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1, 1, -1)
    x = x[..., (x.float().abs() > 1e-30)[0, 0] & (x.float().abs() < 1e30)[0, 0]].to(backend)
    u = torch.zeros(1, 1, 3 * x.shape[2], dtype=dtype, device=backend)
    zero = torch.zeros(2 * x.shape[2], device=backend)
    # The products are exact at 1.0, rounded at 0.3, and include ties and overflow at 1.5.
    for scale in (1.0, 0.3, 1.5):
        h, _ = sru(u, zero, zero, x=x, scale=scale, dropout_mask=torch.zeros_like(x[0]))
        assert torch.equal(h, (x.float() * scale).to(dtype))
