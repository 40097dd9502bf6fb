"""The contests still run, and the report says what was measured. No time is asserted."""

from functools import partial

import pytest
import torch

from tests.benchmarks import columns, dense, report, stress, timing
from tests.benchmarks.layers import checked
from tests.support.sru_package import IGNORE_ITS_WARNINGS

SHAPE = (6, 2, 8)


@pytest.mark.filterwarnings(IGNORE_ITS_WARNINGS)
@pytest.mark.parametrize(
    "make",
    [
        partial(columns.inference, "SRU", SHAPE, with_package=False),
        partial(columns.in_training, "SRU", SHAPE),
        partial(columns.in_training, "QRNN", SHAPE),
        partial(columns.forget_mult, SHAPE, "backward"),
        partial(columns.tile, (3, 4), (2, 5), "backward"),
        partial(columns.sru_kernel, SHAPE, "backward", "cpu"),
        partial(dense.inference, "LSTM", SHAPE),
        partial(dense.in_training, "GRU", SHAPE),
        partial(dense.eager_call, "RNN", SHAPE),
        partial(stress.denormals, "LSTM", SHAPE),
        partial(stress.length, "SRU", SHAPE),
    ],
    ids=lambda make: make.func.__name__,
)
def test_a_contests_contenders_agree_and_each_is_timed(make, monkeypatch):
    monkeypatch.setattr(columns, "compiled", lambda step: step)
    monkeypatch.setattr(timing, "turn_on_cpu", lambda function: len([function()]))
    contest = make()
    result = timing.run(contest, rounds=2)
    assert [result.ours, *result.peers.values()] == [[1, 1]] * (1 + len(contest.peers))


def test_a_peer_with_other_results_is_refused():
    contest = timing.Contest(
        "work", SHAPE, lambda: [torch.ones(3)], {"peer": lambda: [torch.zeros(3)]}
    )
    with pytest.raises(AssertionError, match="work against peer"):
        checked(contest)


def test_the_report_shows_the_fastest_peer_and_a_missed_target(tmp_path):
    peers = {"the built-in op": [3.0, 3.0, 3.0], "torch.nn": [1.0, 2.0, 3.0]}
    results = [timing.Result("GRU, inference", (256, 1, 128), [2.0] * 3, peers, "rate", [0.5] * 3)]
    assert report.row(results[0])[3:] == [
        "torch.nn",
        "1.00 (0.50 to 1.50)",
        "rate",
        "4.00 (4.00 to 4.00)",
    ]
    assert "| at least 2 | 1.50, **missed** |" in report.targets_table(results)
    report.plot(results, tmp_path / "plot.svg")
    assert "GRU, inference (256, 1, 128)" in (tmp_path / "plot.svg").read_text()
