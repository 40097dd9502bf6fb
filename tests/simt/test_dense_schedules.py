"""Each GPU schedule of the dense cells is right. The emulated device decides which one runs."""

import pytest
import torch

from tests.simt.emulator import Emulator
from tests.support.cases import DENSE, PADDED_DENSE, each
from tests.support.compare import (
    assert_close,
    assert_matches_float64,
    converted,
    misaligned,
    results_and_gradients,
    tolerance_for,
)
from trtrnn.ops import launcher, lstm, record_schedules

ONE_PHASE = {name: DENSE[name] for name in ("lstm-padded", "gru-padded", "elman-padded")}
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def kernels_run(monkeypatch, case, shape, dtype, **device):
    emulator = Emulator(**device).install(monkeypatch)
    with record_schedules() as calls:
        assert_matches_float64(case.op, case.arguments(*shape, dtype), "cpu")
    launched = {launch.kernel for launch in emulator.launches()} - {"pack"}
    if "granted" not in device:  # A refused launch cannot be foreseen.
        assert {call.schedule for call in calls} == launched
    return launched


@pytest.mark.parametrize(
    ("dtype", "hidden", "kernel"),
    [
        (F32, 64, "one_block"),
        (F16, 128, "one_block"),
        (BF16, 101, "one_block"),
        (F32, 65, "polling"),
        (F16, 129, "polling"),
        (BF16, 130, "polling"),
        (torch.float64, 65, "stepwise"),
    ],
    ids=str,
)
@each(ONE_PHASE)
def test_each_dense_schedule_matches_float64(
    monkeypatch, poisoned_memory, case, dtype, hidden, kernel
):
    assert kernels_run(monkeypatch, case, (2, 9, hidden), dtype) == {kernel}


@pytest.mark.parametrize(
    ("cell", "dtype", "hidden", "kernel"),
    [
        ("lstm", F32, 129, "polling"),
        ("elman", F32, 257, "polling"),
        ("gru", F32, 513, "polling"),  # Three gates leave one panel of weights unpaired.
        ("elman", F32, 769, "stepwise"),
        ("lstm", F16, 257, "polling"),
        ("elman", F16, 513, "polling"),
        ("elman", F16, 769, "polling"),
    ],
    ids=str,
)
def test_each_depth_of_weights_matches_float64(
    monkeypatch, poisoned_memory, cell, dtype, hidden, kernel
):
    assert kernels_run(monkeypatch, DENSE[f"{cell}-usual"], (1, 1, hidden), dtype) == {kernel}


@pytest.mark.parametrize(
    ("device", "kernel"),
    [
        ({"multiprocessors": 10}, "polling"),  # A block takes 16 rows, and then one more.
        ({"multiprocessors": 10, "occupancy": 2}, "polling"),  # Blocks share a multiprocessor.
        ({"multiprocessors": 5}, "polling"),  # The directions run one after the other.
        ({"multiprocessors": 4}, "stepwise"),
        ({"granted": 4}, "stepwise"),  # The cooperative launch is refused.
        ({"target": 75}, "stepwise"),
    ],
    ids=str,
)
def test_a_small_device_matches_float64(monkeypatch, poisoned_memory, device, kernel):
    assert kernels_run(monkeypatch, DENSE["lstm-padded"], (2, 17, 70), F32, **device) == {kernel}


@each({name: case for name, case in PADDED_DENSE.items() if name not in ONE_PHASE})
def test_the_two_phase_schedule_matches_float64(monkeypatch, poisoned_memory, case):
    assert kernels_run(monkeypatch, case, (3, 10, 40), F16) == {"stepwise"}


@pytest.mark.parametrize(
    ("dtype", "hidden", "kernel"),
    [(F16, 20, "one_block"), (F16, 130, "polling"), (BF16, 20, "stepwise"), (F32, 20, "stepwise")],
    ids=str,
)
def test_kernels_compiled_for_7_5_use_tensor_cores_for_float16_alone(
    monkeypatch, poisoned_memory, dtype, hidden, kernel
):
    assert kernels_run(monkeypatch, DENSE["gru-usual"], (2, 3, hidden), dtype, target=75) == {
        kernel
    }


# These shapes make several tiles of rows and of units, with the last of each cut short. Misaligned
# weights are read in place for one step, and from a packed copy for four steps.
@pytest.mark.parametrize("shape", [(1, 41, 18), (4, 2, 18), (1, 9, 140)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "target"), [(F16, 80), (F32, 80), (BF16, 75), (F32, 75)], ids=str
)
@each({name: DENSE[name] for name in ("lstm-projected-padded", "gru-reset-first-padded")})
def test_the_stepwise_tiles_match_float64(monkeypatch, poisoned_memory, case, dtype, target, shape):
    assert kernels_run(monkeypatch, case, shape, dtype, target=target) == {"stepwise"}


@pytest.mark.parametrize(
    ("case", "dtype", "hidden", "layout", "packs"),
    [
        ("lstm-padded", F16, 24, torch.clone, False),
        ("lstm-padded", F16, 22, torch.clone, False),
        ("lstm-padded", F32, 67, misaligned, False),
        ("gru-reset-first-padded", F32, 21, torch.clone, False),
        ("lstm-padded", F16, 21, torch.clone, True),
        ("lstm-padded", F16, 24, misaligned, True),
    ],
)
def test_a_frame_reads_the_weights_in_place_unless_16_bit_rows_are_odd(
    monkeypatch, poisoned_memory, case, dtype, hidden, layout, packs
):
    op, arguments = DENSE[case].op, DENSE[case].arguments(1, 3, hidden, dtype)
    arguments["pad"][0, 0] = False
    expected = op(**converted(arguments, torch.float64))
    emulator = Emulator().install(monkeypatch)
    found = op(**arguments | {"weight_hh": layout(arguments["weight_hh"])})
    assert ("pack" in {launch.kernel for launch in emulator.launches()}) == packs
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, tolerance_for(arguments))


@pytest.mark.parametrize(("steps", "schedule"), [(2**15 - 1, "polling"), (2**15, "stepwise")])
def test_offsets_beyond_32_bits_take_the_stepwise_schedule(monkeypatch, steps, schedule):
    emulator = Emulator().install(monkeypatch)
    shapes = (("gates", (steps, 64, 1024)), ("weight_hh", (1024, 256)))
    assert launcher.gpu_schedule("LstmRecurrence", (256, 0, 0), shapes, F16, None) == schedule
    assert emulator.launches() == []


def test_a_relu_that_rounding_flips_is_compared_on_its_own_side(monkeypatch):
    op, arguments = DENSE["elman-relu"].op, DENSE["elman-relu"].arguments(12, 8, 64, BF16)
    exact = results_and_gradients(op, converted(arguments, torch.float64))["gradient of gates"]
    Emulator().install(monkeypatch)
    found = results_and_gradients(op, arguments)["gradient of gates"]
    assert (found - exact).abs().max() > tolerance_for(arguments) * exact.abs().max()
    assert_matches_float64(op, arguments, "cpu")


def test_a_reader_that_would_wait_for_ever_is_caught(monkeypatch):
    Emulator("marker_sent").install(monkeypatch)
    arguments = DENSE["lstm-usual"].arguments(1, 1, 65)
    arguments["h0"].view(torch.int32).fill_(-1)
    with pytest.raises(RuntimeError, match="waits for ever"):
        lstm(**arguments)
