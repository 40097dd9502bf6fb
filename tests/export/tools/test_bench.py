"""`trtrnn bench` with two files, and with --profile. No test depends on a measured time."""

import itertools
from types import SimpleNamespace

import onnx
import pytest
import torch
from torch import nn

from tests.support import branching
from tests.support.commands import refusal, report, trtrnn
from tests.support.engine import install_engine
from tests.support.gpu import Gpu
from tests.support.stock import StockModel
from tests.support.text_models import GRU, write
from trtrnn.export import build_engine, rewrite, to_onnx
from trtrnn.export.runtime import profiling, timing
from trtrnn.export.runtime.onnxruntime import OnnxRunner

QUICK = "--seconds", 0, "--threads", 1


def negation(path, inputs="float[time, batch, 4] x", name="x"):
    return write(path, f"g ({inputs}) => (y) {{ y = Neg({name}) }}")


def profile_of(path, *options):
    return report("bench", path, "--profile", *QUICK, *options)["routes"][0]["profile"]


def operators_by_layer(profile):
    return {layer["layer"]: set(layer["operators"]) for layer in profile["layers"]}


@pytest.fixture
def clock(monkeypatch):
    """Make a run take the next of its file's `costs` in milliseconds, and record the runs."""
    state = SimpleNamespace(now=0, costs=[], runs=[])
    runners, run = {}, OnnxRunner.run

    def timed(self, inputs):
        index = runners.setdefault(self, len(runners))
        state.now += next(state.costs[index]) / 1e3
        state.runs.append((index, inputs))
        return run(self, inputs)

    monkeypatch.setattr(OnnxRunner, "run", timed)
    fake = SimpleNamespace(perf_counter=lambda: state.now, process_time=int, sleep=id)
    monkeypatch.setattr(timing, "time", fake)
    return state


@pytest.mark.parametrize(
    ("costs", "verdict"),
    [
        (([6], [2]), "b is 3 times as fast as a (3 to 3)."),
        (([2], [5]), "b is slower: it takes 2.5 times as long as a (2.5 to 2.5)."),
        (([40], [20, 80]), "Neither is clearly faster: b has 0.5 to 2 times the speed."),
    ],
)
def test_two_files_take_turns_on_the_same_inputs(tmp_path, monkeypatch, clock, costs, verdict):
    monkeypatch.chdir(tmp_path)
    clock.costs = list(map(itertools.cycle, costs))
    printed = trtrnn("bench", negation("a"), negation("b"), "--seconds", 0.1).stdout
    assert printed.splitlines()[-1] == verdict
    assert len(list(itertools.groupby(index for index, _ in clock.runs))) > 8
    assert len({inputs["x"].tobytes() for _, inputs in clock.runs}) == 1


def test_a_rewrite_is_compared_on_the_kernels_and_both_are_profiled(tmp_path):
    rewrite(stock := StockModel("GRU").save(tmp_path / "a"), ours := tmp_path / "b")
    found = report("bench", stock, ours, "--profile", "--shape", "time=9", *QUICK)
    assert found["inputs"] == {"X": [9, 1, 4]}
    assert [(r["file"], r["route"], operators_by_layer(r["profile"])) for r in found["routes"]] == [
        (str(stock), "stock", {"rnn": {"GRU"}}),
        (str(ours), "native", {"rnn": {"GruLayer"}}),
    ]
    assert found["speedup_quartiles"][0] <= found["speedup"] <= found["speedup_quartiles"][1]


def test_names_types_and_fixed_axes_may_differ(tmp_path):
    free, fixed = negation(tmp_path / "a"), negation(tmp_path / "b", "double[7, n, 4] z", "z")
    assert report("bench", free, fixed, "--shape", "batch=3", *QUICK)["inputs"] == {"x": [7, 3, 4]}
    assert report("bench", fixed, free, *QUICK)["inputs"] == {"z": [7, 1, 4]}
    assert f"{fixed} refuses x=8x1x4" in refusal("bench", free, fixed, "--shape", "time=8")


@pytest.mark.parametrize(
    "inputs",
    ["float[t, b, 5] x", "float[t, 4] x", "int64[t, b, 4] x", "float[t, b, 4] x, float h"],
)
def test_files_whose_inputs_differ_are_refused(tmp_path, inputs):
    line = refusal("bench", first := negation(tmp_path / "a"), negation(tmp_path / "b", inputs))
    assert f"must take the same inputs, but {first} takes x: float32 (time, batch, 4), and" in line


def test_an_engine_is_compared_with_its_file_and_is_not_profiled(tmp_path, monkeypatch):
    text = "g (float[time, 4] x) => (float[time, 4] y) { y = Neg(x) }"
    path, ranges = write(tmp_path / "m.onnx", text), {"time": (1, 5, 9)}
    build_engine(path, engine := tmp_path / "e", shapes=ranges)
    install_engine(monkeypatch, Gpu(monkeypatch), path, [ranges])
    found = report("bench", path, engine, *QUICK)
    assert (found["inputs"], found["routes"][1]["route"]) == ({"x": [5, 4]}, "engine")
    assert f"{engine} is an engine" in refusal("bench", path, engine, "--profile")
    assert "needs --device cpu" in refusal("bench", path, "--profile", "--device", "cuda")


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.LSTM(4, 64), nn.GRU(64, 64)])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)[0]
        return x


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", ["trtrnn", "standard", "torchscript", "dynamo"])
def test_the_profile_names_modules_whoever_exported_them(tmp_path, exporter):
    model, x = nn.Sequential(Encoder(), nn.Linear(64, 512)).eval(), torch.randn(9, 2, 4)
    path, ours = tmp_path / "m.onnx", exporter in ("trtrnn", "dynamo")
    if exporter in ("trtrnn", "standard"):
        to_onnx(model, x, path, standard=not ours, verify=False, dynamic_shapes=[{}])
    else:
        torch.onnx.export(model, (x,), path, dynamo=ours, verbose=False)
    if exporter == "dynamo":
        rewrite(path, path)
    layers = operators_by_layer(found := profile_of(path))
    assert ("LstmLayer" if ours else "LSTM") in layers["0.layers.0"]
    assert ("GruLayer" if ours else "GRU") in layers["0.layers.1"]
    assert layers["1"] & {"Gemm", "MatMul"}
    assert sum(layer["share"] for layer in found["layers"]) == pytest.approx(1)
    assert {layer["recurrence_ms"] for layer in found["layers"] if layer["layer"] == "1"} == {0}


def test_a_loop_counts_once_and_a_branch_gives_way_to_its_nodes(tmp_path):
    looped = branching.write(tmp_path / "a", branching.loop(branching.gru("result", "A", "state")))
    layers = operators_by_layer(profile_of(looped))
    assert (layers["rounds"], "gru_A" in layers) == ({"Loop"}, False)
    branched = branching.write(tmp_path / "b", branching.BRANCHED)
    for rate, layer in (16000, "gru_A"), (8000, "gru_B"):
        found = operators_by_layer(profile_of(branched, "-i", f"rate={rate}"))
        assert found == {"Equal": {"Equal"}, layer: {"GRU"}}


def test_a_functions_nodes_belong_to_its_call_whatever_its_name(tmp_path):
    text = """g (float[time, 1, 4] x) => (float[time, 1, 1, 4] y) { y = mine.Block(x, W, R) }
        <domain: "mine", opset_import: ["" : 18]>
        Block (x, W, R) => (y) { a = GRU <hidden_size = 4> (x, W, R)  y = Sin(a) }"""
    model = onnx.load(path := write(tmp_path / "m.onnx", text, **GRU))
    model.graph.node[0].name = 'a "b"\\c/Block'
    onnx.save(model, path)
    assert operators_by_layer(profile_of(path)) == {'a "b"\\c': {"GRU", "Sin"}}
    assert "The recurrences take" in trtrnn("bench", path, "--profile", *QUICK).stdout


def test_a_file_that_cannot_be_edited_is_profiled_by_its_names(tmp_path):
    model = StockModel("LSTM").proto()
    model.graph.node[0].name = "/encoder/lstm/LSTM"
    values = onnx.helper.make_tensor("unused", onnx.TensorProto.FLOAT, [1], [1])
    indices = onnx.helper.make_tensor("", onnx.TensorProto.INT64, [1], [0])
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [3]))
    onnx.save(model, path := tmp_path / "m.onnx")
    assert operators_by_layer(profile_of(path)) == {"encoder.lstm": {"LSTM"}}


def test_the_profilers_own_time_is_taken_out_of_a_loop(tmp_path, monkeypatch):
    """A run of 1 ms has a product of 0.6 and a loop of 0.4, to which 100 events add 5 µs each."""

    def event(operator, start, time):
        return f"{operator}_kernel_time", operator, start, time

    steps = [event("Add", 610 + 9 * step, 4) for step in range(100)]
    run = [event("MatMul", 0, 600), *steps, event("Scan", 605, 900)]
    run.append(("model_run", "", 0, 1510))
    monkeypatch.setattr(profiling._ProfilingRunner, "events_of", lambda _, x, count: run * count)
    found = profiling.profile(negation(tmp_path / "m"), {}, threads=1, run_ms=1, seconds=0)
    assert [(layer.layer, layer.ms) for layer in found.layers] == [("MatMul", 0.6), ("Scan", 0.4)]
    assert found.recurrence_share == 0.4
