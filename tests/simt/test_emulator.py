"""The emulator reaches every schedule, and finds planted faults."""

import pytest
import torch

from tests.simt.emulator import Emulator
from tests.support.cases import RECURRENCES, SRU_OPTIONS, each, sru_arguments
from tests.support.compare import DTYPES, assert_matches_float64, misaligned
from trtrnn.ops import sru, tile


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", ["padded", "per-step-v"])
@pytest.mark.parametrize(("multiprocessors", "forward"), [(132, "pipeline"), (1, "prefetch")])
def test_each_sru_schedule_matches_float64(
    monkeypatch, poisoned_memory, multiprocessors, forward, options, dtype
):
    emulator = Emulator(multiprocessors=multiprocessors).install(monkeypatch)
    assert_matches_float64(sru, sru_arguments(70, 3, 23, dtype, **SRU_OPTIONS[options]), "cpu")
    forward = "prefetch" if dtype == torch.float64 else forward
    # One launch serves both directions.
    assert [launch.kernel for launch in emulator.launches()] == [
        forward,
        "scan",
        "sum_rows",
        forward,
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each({name: RECURRENCES[name] for name in ("forget_mult-batch-first", "qrnn-padded")})
def test_the_wide_scan_schedule_matches_float64(monkeypatch, poisoned_memory, case, dtype):
    emulator = Emulator(multiprocessors=1).install(monkeypatch)
    assert_matches_float64(case.op, case.arguments(150, 3, 20, dtype), "cpu")
    assert emulator.launches()[0].kernel == "scan"


def test_a_misaligned_load_is_caught(monkeypatch):
    Emulator("unchecked_alignment").install(monkeypatch)
    with pytest.raises(RuntimeError, match="misaligned address"):
        tile(misaligned(torch.zeros(16)), (2,))


def test_a_removed_barrier_is_caught(monkeypatch):
    Emulator("no_barrier").install(monkeypatch)
    with pytest.raises(AssertionError, match="output 0"):
        assert_matches_float64(sru, sru_arguments(70, 3, 23), "cpu")


def test_a_barrier_that_some_threads_skip_is_caught(monkeypatch):
    Emulator("skipped_barrier").install(monkeypatch)
    with pytest.raises(RuntimeError, match="not every thread reached the barrier"):
        sru(**sru_arguments(70, 3, 23))
