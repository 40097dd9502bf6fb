"""Tests that apply only to ForgetMult and to QRNN's pooling."""

import pytest
import torch

from tests.support.cases import FORGET_MULT_OPTIONS, forget_mult_arguments, qrnn_arguments
from tests.support.compare import assert_close, assert_same_bits, converted, results_and_gradients
from trtrnn.ops import forget_mult, qrnn


@pytest.mark.parametrize("options", FORGET_MULT_OPTIONS.values(), ids=FORGET_MULT_OPTIONS)
def test_it_follows_the_equation(options):
    arguments = forget_mult_arguments(6, 3, 2, torch.float64, **options)
    x, f, y = arguments["x"], arguments["f"], forget_mult(**arguments)
    for row in range(3):
        h = arguments["h0"][row] if "h0" in arguments else 0
        for t in reversed(range(6)) if arguments["reverse"] else range(6):
            at = (row, t) if arguments["batch_first"] else (t, row)
            if "pad" in arguments and arguments["pad"][t, row]:
                assert not y[at].any()
            else:
                h = f[at] * x[at] + (1 - f[at]) * h
                assert_close(y[at], h)


def test_gates_of_zero_and_one_are_exact(backend):
    x = torch.randn(300, 2, 12) * torch.logspace(-6, 6, 300)[torch.randperm(300), None, None]
    f, h0 = (torch.rand(x.shape) < 0.2).float(), torch.randn(2, 12)
    latest = (f * torch.arange(1, 301)[:, None, None]).cummax(0).values.long()
    found = results_and_gradients(forget_mult, converted({"x": x, "f": f, "h0": h0}, backend))
    assert torch.equal(found["output 0"].cpu(), torch.cat([h0[None], x]).gather(0, latest))
    assert not found["gradient of x"].cpu()[f == 0].any()


def test_a_gate_of_one_forgets_a_huge_state_exactly(backend):
    x, f = torch.randn(300, 1, 8, device=backend), torch.rand(300, 1, 8, device=backend)
    x[::2] *= 1e9
    f[1::2] = 1
    assert torch.equal(forget_mult(x, f)[1::2], x[1::2])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("slow", [slice(0), slice(None), slice(700, 1300)], ids=str)
def test_sharing_time_between_threads_changes_no_bit(any_thread_count, reverse, slow):
    # Each thread guesses the state at the start of its steps. Tiny gates make that guess wrong.
    arguments = forget_mult_arguments(2000, 2, 21, reverse=reverse)
    arguments["f"][slow, 1, 20] *= 1e-3
    found = results_and_gradients(forget_mult, arguments)
    torch.set_num_threads(1)
    assert_same_bits(found, results_and_gradients(forget_mult, arguments))


def sequential_float64(x, f):
    """Return h and the gradients of its sum, by NumPy since autograd would take minutes."""
    x, f = x.double().numpy(), f.double().numpy()
    h, d_x, d_f = (
        torch.zeros(len(x) + extra, *x.shape[1:]).double().numpy() for extra in (1, 0, 0)
    )
    for t in range(len(x)):
        h[t + 1] = f[t] * x[t] + (1 - f[t]) * h[t]
    g = 0
    for t in reversed(range(len(x))):
        g = g + 1
        d_x[t], d_f[t], g = f[t] * g, (x[t] - h[t]) * g, g - f[t] * g
    return [torch.from_numpy(array) for array in (h[1:], d_x, d_f)]


@pytest.fixture(scope="module")
def long_sequence():
    """Return x, f and the exact results for 100,000 steps.

    The columns' gates are uniform, near 1e-4, or exactly 1e-4. A constant gate is the hard case,
    since its rounding errors all have one sign.
    """
    random = torch.Generator().manual_seed(0)
    x, f = (
        torch.randn(100_000, 1, 4, generator=random) + 1,
        torch.rand(100_000, 1, 4, generator=random),
    )
    f[..., 1] *= 2e-4
    f[..., 2:] = 1e-4
    x[..., 3] = 1.3
    return x, f, sequential_float64(x, f)


def test_100_000_steps_stay_within_1e_5(backend, long_sequence):
    x, f = (tensor.detach().to(backend).requires_grad_() for tensor in long_sequence[:2])
    h = forget_mult(x, f)
    for found, expected in zip(
        [h, *torch.autograd.grad(h.sum(), [x, f])], long_sequence[2], strict=True
    ):
        error = (found.cpu() - expected).norm(dim=0) / expected.norm(dim=0)
        assert error.max() < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_16_bit_sequence_does_not_stall(backend, dtype):
    x = torch.ones(8192, 1, 4, dtype=dtype, device=backend)
    assert_close(forget_mult(x, x / 1024)[-1], torch.full((1, 4), 1 - (1 - 1 / 1024) ** 8192))


def test_batch_first_makes_no_transposed_copy():
    arguments = forget_mult_arguments(50, 4, 64, batch_first=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        h = forget_mult(**arguments)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated == h.nbytes + arguments["h0"].nbytes


def test_one_tensor_as_both_inputs_compiles():
    compiled = torch.compile(lambda x: forget_mult(x, x), fullgraph=True, backend="aot_eager")
    x = torch.rand(5, 2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(compiled, x)


def test_qrnn_is_forget_mult_with_activations():
    arguments = qrnn_arguments(9, 3, 4, torch.float64, direction="both", zoneout="mask")
    h, c = qrnn(**arguments)
    for direction, gates in enumerate((arguments["gates"] + arguments["bias"]).chunk(2, 2)):
        z, f, o = gates.chunk(3, 2)
        scale, c0 = (arguments[name].chunk(2, -1)[direction] for name in ("forget_scale", "c0"))
        cells = forget_mult(z.tanh(), scale * f.sigmoid(), c0, reverse=direction == 1)
        assert_close(h.chunk(2, 2)[direction], o.sigmoid() * cells)
        assert_close(c.chunk(2, 1)[direction], cells[direction - 1])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"f": torch.zeros(5, 3, 1)}, ValueError, r"f must be .* = \(5, 3, 4\), got \(5, 3, 1\)"),
        ({"f": torch.zeros(5, 3, 4).half()}, TypeError, r"f must be torch.float32 .*float16"),
        ({"f": torch.zeros(5, 3, 4, device="meta")}, ValueError, r"f must be on cpu, .*got meta"),
        ({"x": torch.zeros(5, 3)}, ValueError, r"x must be \(time, batch, width\), got \(5, 3\)"),
        ({"batch_first": True}, ValueError, r"h0 must be .* = \(5, 4\), got \(3, 4\)"),
        ({"pad": torch.zeros(3, 5)}, ValueError, r"pad must be .* = \(5, 3\), got \(3, 5\)"),
    ],
)
def test_a_bad_argument_of_forget_mult_is_named(change, error, message):
    with pytest.raises(error, match=message):
        forget_mult(**forget_mult_arguments(5, 3, 4) | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gates": torch.zeros(5, 3, 13)}, r"last axis of gates .* multiple of 3 .*got 13"),
        ({"bias": torch.zeros(8)}, r"bias must be .* = \(12,\), got \(8,\)"),
        ({"forget_scale": torch.zeros(3, 4)}, r"forget_scale .* = \(5, 3, 4\), got \(3, 4\)"),
    ],
)
def test_a_bad_argument_of_qrnn_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        qrnn(**qrnn_arguments(5, 3, 4) | change)
