"""Tests that every recurrence must pass, on every CPU level, the emulator and a GPU."""

import math

import pytest
import torch

from tests.support.cases import COLUMNS, DENSE, PADDED, PADDED_COLUMNS, RECURRENCES, each
from tests.support.compare import (
    DTYPES,
    as_list,
    assert_matches_float64,
    assert_same_bits,
    converted,
    misaligned,
    results_and_gradients,
    transposed,
)


def initial_states(arguments):
    return [arguments[name] for name in ("h0", "c0") if name in arguments]


# On a GPU, SRU takes the prefetch schedule at the first shape and the pipeline at the second. The
# other cells load one unit at a time at the first shape, and several at once at the second.
@pytest.mark.parametrize("shape", [(19, 3, 21), (37, 2, 20)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each(COLUMNS)
def test_each_column_option_matches_float64(backend, case, dtype, shape):
    assert_matches_float64(case.op, case.arguments(*shape, dtype), backend)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each(DENSE)
def test_each_dense_option_matches_float64(backend, case, dtype):
    assert_matches_float64(case.op, case.arguments(9, 3, 21, dtype), backend)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1),
        (32, 1, 16),
        (64, 2, 32),
        (263, 2, 20),  # The GPU's scan, with several units a thread, needs more than one tile.
        (300, 1, 3),
        (3, 700, 2),  # One CPU task takes many rows.
        (9, 1, 4100),  # Many CPU tasks share one row.
    ],
    ids=str,
)
@each(PADDED_COLUMNS)
def test_each_size_matches_float64(backend, case, shape):
    assert_matches_float64(case.op, case.arguments(*shape), backend)


@each(PADDED_COLUMNS)
def test_a_batch_that_fills_a_large_gpu_matches_float64(device, case):
    assert_matches_float64(case.op, case.arguments(35, 33, 260), device)


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0), (0, 0)])
@each(PADDED)
def test_an_empty_input_matches_float64(backend, case, steps, batch):
    arguments = case.arguments(steps, batch, 5)
    assert_matches_float64(case.op, arguments, backend)
    h, *states = as_list(case.op(**converted(arguments, backend)))
    assert h.shape[:2] == (steps, batch)
    for state, initial in zip(states, initial_states(arguments), strict=False):
        assert torch.equal(state.cpu(), initial)


@pytest.mark.parametrize("steps", [7, 70])
@each(PADDED | {"sru-per-step-v": RECURRENCES["sru-per-step-v"]})
def test_nan_in_padding_has_no_effect(backend, case, steps):
    clean = converted(case.arguments(steps, 4, 12), backend)
    pad = clean["pad"][..., None]
    sequences = [
        name
        for name, value in clean.items()
        if getattr(value, "shape", ())[:2] == (steps, 4) and name != "pad"
    ]
    dirty = clean | {name: clean[name].masked_fill(pad, math.nan) for name in sequences}
    found = results_and_gradients(case.op, dirty)
    assert_same_bits(found, results_and_gradients(case.op, clean))
    assert not any(
        value.masked_select(pad).any() for value in found.values() if value.shape[:2] == (steps, 4)
    )


@pytest.mark.parametrize("steps", [7, 70])
@each({name: case for name, case in PADDED.items() if "forget_mult" not in name})
def test_a_row_of_length_zero_returns_its_initial_state(backend, case, steps):
    arguments = converted(case.arguments(steps, 3, 9), backend)
    assert arguments["pad"][:, -1].all()
    for state, initial in zip(case.op(**arguments)[1:], initial_states(arguments), strict=True):
        assert torch.equal(state[..., -1, :], initial[..., -1, :])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", [misaligned, transposed])
@each(PADDED)
def test_any_layout_and_alignment_matches_float64(backend, case, layout, dtype):
    def with_odd_tensors(**arguments):
        odd = {
            name: layout(v) if isinstance(v, torch.Tensor) else v for name, v in arguments.items()
        }
        outputs = as_list(case.op(**odd))
        for output in outputs:
            if output.requires_grad:
                output.register_hook(layout)
        return outputs

    assert_matches_float64(with_odd_tensors, case.arguments(40, 3, 16, dtype), backend)


@pytest.mark.parametrize("used", [0, -1], ids=["sequence", "state"])
@each(PADDED)
def test_the_sum_of_one_output_matches_float64(backend, case, used):
    # The gradient of the sum is an expanded tensor, and the other output gets no gradient.
    assert_matches_float64(
        lambda **a: as_list(case.op(**a))[used].sum(0), case.arguments(9, 2, 8), backend
    )


@each(PADDED)
def test_runs_repeat_bit_for_bit(backend, case):
    arguments = converted(case.arguments(40, 5, 24), backend)
    assert_same_bits(*(results_and_gradients(case.op, arguments) for _ in range(2)))


@pytest.mark.parametrize("batch", [1, 2, 7, 50])
@each(PADDED_COLUMNS)
def test_any_thread_count_matches_float64(case, batch, any_thread_count, poisoned_memory):
    assert_matches_float64(case.op, case.arguments(1 + 400 // batch, batch, 171), "cpu")
