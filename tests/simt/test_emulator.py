"""The emulator reaches every schedule, and finds planted faults."""

import subprocess
import sys

import pytest
import torch

from tests.simt.emulator import SOURCE, Emulator, sanitizer_environment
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
    # One launch serves both directions.
    assert [launch.kernel for launch in emulator.launches()] == [forward, "scan", "total", forward]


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


def run_sanitized(library, selection):
    command = [sys.executable, "-m", "pytest", "-qxs", "tests/ops", "tests/simt", "-k", selection]
    environment = sanitizer_environment(library)
    return subprocess.run(
        command, env=environment, cwd=SOURCE.parents[1], capture_output=True, text=True
    )


def test_the_kernels_are_clean_under_address_sanitizer():
    result = run_sanitized(
        "sanitized",
        "(emulated and (each_size or empty) and not 4100 and not 67) or schedule_matches",
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_out_of_bounds_write_is_caught():
    result = run_sanitized("past_the_end", "sru_schedule_matches")
    assert result.returncode != 0
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr
    assert "WRITE of size 4" in result.stderr
