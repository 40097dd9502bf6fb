"""A stage ends and reports whatever its tests do, and only a GPU's results reach the docs."""

import json
import re

import pytest
import torch

from tests.benchmarks.dense import Replayed
from tests.gpu import __main__ as command
from tests.gpu import stages, tables
from tests.support.backends import pretending_a_gpu

TESTS = """
import os, time, pytest, torch
pytestmark = pytest.mark.gpu
def test_hangs(): time.sleep(100)
def test_crashes(): os.abort()
def fault(): raise RuntimeError("an illegal memory access")
def test_faults():
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, fault
    fault()
def test_passes(record_property):
    assert torch.cuda.synchronize is not fault
    record_property("figure", [1.5])
def test_skips(): pytest.skip()
"""
A_GPU = stages.Machine("a GPU", False, 100)


@pytest.fixture
def checked(monkeypatch, tmp_path):
    """Return a function that runs the command on TESTS, with a stage for each -k expression."""
    (tmp_path / "test_it.py").write_text(TESTS)
    monkeypatch.setenv("TRTRNN_GPU_RESULTS", str(tmp_path / "results"))

    def check(machine, test_seconds, **selections):
        made = {
            name: stages.Stage((str(tmp_path / "test_it.py"), "-k", selection), 1, test_seconds)
            for name, selection in selections.items()
        }
        monkeypatch.setattr(stages, "STAGES", made)
        monkeypatch.setattr(stages, "this_machine", lambda: machine)
        failed = command.main([])
        return failed, [
            json.loads((tmp_path / f"results/{name}.json").read_text()) for name in made
        ]

    return check


def outcomes(record):
    return sorted((test["test"].split("::")[1], test["outcome"]) for test in record["tests"])


def test_a_hang_or_a_crash_stops_neither_its_stage_nor_the_next(checked):
    failed, (first, second) = checked(A_GPU, 1, first="hangs or crashes or passes", second="passes")
    assert (failed, first["outcome"], second["outcome"]) == (True, "failed", "passed")
    assert outcomes(first) == [
        ("test_crashes", "failed"),
        ("test_hangs", "failed"),
        ("test_passes", "passed"),
    ]


def test_a_stage_whose_tests_all_skip_says_so_and_does_not_fail(checked):
    failed, [record] = checked(A_GPU, 10, only="skips")
    assert (failed, record["outcome"]) == (False, "skipped")


def test_a_kernels_fault_does_not_spoil_the_next_test(checked):
    _, [record] = checked(A_GPU, 10, only="faults or passes")
    assert outcomes(record) == [("test_faults", "failed"), ("test_passes", "passed")]
    assert "an illegal memory access" in record["tests"][0]["reason"]
    assert record["tests"][1]["figure"] == [1.5]


def test_a_stage_that_runs_out_of_time_is_ended(checked):
    failed, [record] = checked(A_GPU._replace(stage_seconds=1), 200, only="hangs")
    assert (failed, record["outcome"]) == (True, "out of time")


def record_of(emulated):
    times = {"ours": [1.0], "peers": {"cuDNN": [0.5]}, "limit_name": None, "limit": None}
    timing = {"work": "GRU, one layer, float16, graph, on polling", "shape": [9, 1, 8]} | times
    tests = [{"outcome": "passed", "timing": timing}]
    return {
        "stage": "inference",
        "machine": "M",
        "emulated": emulated,
        "outcome": "passed",
        "seconds": 3,
        "tests": tests,
    }


def test_publishing_takes_a_gpus_results_and_refuses_the_emulators(tmp_path):
    (page := tmp_path / "gpu.md").write_text(
        old := f"above\n{tables.START}\nold\n{tables.END}\nbelow"
    )
    with pytest.raises(SystemExit, match="these are the emulator's"):
        tables.publish([record_of(emulated=True)], page)
    assert page.read_text() == old
    tables.publish([record_of(emulated=False)], page)
    text = page.read_text()
    assert (text.split()[0], text.split()[-1], "old" in text) == ("above", "below", False)
    assert "| inference | M | passed | 1 passed | 3 |" in text
    assert "on polling | (9, 1, 8) | 1e+03 | cuDNN | 0.50" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["dmo"], "the stages are demo, .*got dmo"), (["--publish"], "holds no results")],
)
def test_a_wrong_command_is_named(monkeypatch, tmp_path, capsys, arguments, message):
    monkeypatch.setenv("TRTRNN_GPU_RESULTS", str(tmp_path))
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert re.search(message, capsys.readouterr().err)


def test_a_replayed_call_keeps_its_inputs_alive():
    with pretending_a_gpu():
        replayed = Replayed(torch.ones(3).neg)
        assert replayed().tolist() == [-1, -1, -1]
        del replayed.function
        with pytest.raises(RuntimeError, match="memory that has been freed"):
            replayed()
