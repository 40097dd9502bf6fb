"""The benchmarks still run, and the report says what was measured. No time is asserted."""

from functools import partial

import pytest
import torch

from tests.benchmarks import cells, columns, dense, report, rewriting, serving, stress, timing
from tests.benchmarks.implementations import BUILT_IN, checked
from tests.benchmarks.publishing import publish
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
        partial(serving.inference, "GRU", (1, 1, 8), with_openvino=False),
        partial(serving.inference, "LSTM", SHAPE, quantize="int8", with_openvino=False),
        partial(serving.runner, SHAPE),
        partial(serving.stream, SHAPE),
        partial(rewriting.keras_loop, "GRU", SHAPE),
        partial(rewriting.stock_node, "LSTM with peepholes", SHAPE),
        partial(rewriting.quantized_lstm, SHAPE),
        partial(rewriting.steps, "LSTM", SHAPE),
        partial(dense.in_training, "GRU", SHAPE),
        partial(dense.eager_call, "RNN", SHAPE),
        partial(cells.in_training, cells.Selective, SHAPE, with_compilers=False),
        partial(cells.in_onnxruntime, cells.Spiking, SHAPE),
        partial(cells.against_our_lstm, SHAPE, trains=True),
        partial(stress.denormals, "LSTM", SHAPE),
        partial(stress.length, "SRU", SHAPE),
    ],
    ids=lambda make: make.func.__name__,
)
def test_the_implementations_agree_and_each_is_timed(make, monkeypatch):
    monkeypatch.setattr(columns, "compiled", lambda step: step)
    monkeypatch.setattr(timing, "time_on_cpu", lambda function, **_: len([function()]))
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    benchmark = make()
    result = timing.run(benchmark, rounds=2)
    assert [result.ours, *result.peers.values()] == [[1, 1]] * (1 + len(benchmark.peers))


def test_a_peer_with_other_results_is_refused():
    benchmark = timing.Benchmark(
        "work", SHAPE, lambda: [torch.ones(3)], {"peer": lambda: [torch.zeros(3)]}
    )
    with pytest.raises(AssertionError, match="work against peer"):
        checked(benchmark)


def test_the_report_shows_the_fastest_peer():
    peers = {"the built-in op": [3.0, 3.0, 3.0], "torch.nn": [1.0, 2.0, 3.0]}
    results = [timing.Result("GRU, inference", (256, 1, 128), [2.0] * 3, peers, "rate", [0.5] * 3)]
    assert report.row(results[0])[3:] == [
        "torch.nn",
        "1.00 (0.50 to 1.50)",
        "rate",
        "4.00 (4.00 to 4.00)",
    ]


def test_publishing_replaces_one_cpus_results_and_keeps_the_others(tmp_path):
    def results(peer_seconds):
        return [
            timing.Result(
                f"GRU, {mode}", (256, 1, size), [2.0] * 3, {peer: [s] * 3}, None, None, threads
            )
            for mode, peer, threads in [("inference", BUILT_IN, 1), ("training", "torch.nn", 2)]
            for size, s in zip((128, 256), peer_seconds, strict=True)
        ]

    (tmp_path / "performance.json").write_text("{}")
    (tmp_path / "performance.md").write_text("before\n<!-- inference -->\n\nafter\n")
    for cpu, seconds in [("A", (9.0, 9.0)), ("B", (1.0, 2.0)), ("A", (5.0, 3.0))]:
        publish(cpu, results(seconds), tmp_path)
    page = (tmp_path / "performance.md").read_text()
    assert (
        page.count("| LSTM and GRU, batch 1 | the built-in op | 1.50 to 2.50 | 0.50 to 1.00 |") == 1
    )
    assert page.endswith("|\n\nafter\n")
    assert "GRU, inference (256, 1, 128)" in (tmp_path / "performance.svg").read_text()
