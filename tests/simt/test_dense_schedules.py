"""Each GPU schedule of the dense cells, forced by the pretended device."""

import pytest
import torch

from tests.simt.emulator import Emulator
from tests.support.cases import DENSE, PADDED_DENSE, each
from tests.support.compare import assert_matches_float64
from trtrnn.ops import lstm

ONE_PHASE = {name: DENSE[name] for name in ("lstm-padded", "gru-padded", "elman-padded")}
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def kernels_run(monkeypatch, case, shape, dtype, **device):
    emulator = Emulator(**device).install(monkeypatch)
    assert_matches_float64(case.op, case.arguments(*shape, dtype), "cpu")
    return {launch.kernel for launch in emulator.launches()} - {"pack"}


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
        ("gru", F32, 513, "polling"),  # an odd number of bands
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
        ({"multiprocessors": 10}, "polling"),  # each block takes several groups of rows
        ({"multiprocessors": 5}, "polling"),  # the directions go one after the other
        ({"multiprocessors": 4}, "stepwise"),
        ({"granted": 4}, "stepwise"),  # the cooperative launch is refused
        ({"major": 7}, "stepwise"),
    ],
    ids=str,
)
def test_a_small_device_matches_float64(monkeypatch, poisoned_memory, device, kernel):
    assert kernels_run(monkeypatch, DENSE["lstm-padded"], (2, 17, 70), F32, **device) == {kernel}


@each({name: case for name, case in PADDED_DENSE.items() if name not in ONE_PHASE})
def test_the_two_phase_schedule_matches_float64(monkeypatch, poisoned_memory, case):
    assert kernels_run(monkeypatch, case, (3, 10, 40), F16) == {"stepwise"}


def test_a_reader_that_would_wait_for_ever_is_caught(monkeypatch):
    Emulator("marker_sent").install(monkeypatch)
    arguments = DENSE["lstm-usual"].arguments(1, 1, 65)
    arguments["h0"].view(torch.int32).fill_(-1)
    with pytest.raises(RuntimeError, match="waits for ever"):
        lstm(**arguments)
