"""`rewrite(standard=True)` gives files that ONNX Runtime, its .ort format and OpenVINO all run."""

import collections
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import trtrnn
from tests.support import branching
from tests.support.cases import ALL_CASES, each, random_pad
from tests.support.cell_files import UNLIKE_SCANS, CellFile
from tests.support.commands import refusal, report
from tests.support.commands import trtrnn as command
from tests.support.compare import as_list, assert_close, converted, reference_only
from tests.support.nodes import node_model, node_of
from tests.support.other_runtimes import in_onnxruntime, in_openvino, in_ort_format
from tests.support.stock import StockModel
from tests.support.text_models import write
from trtrnn.export import MismatchError, load, register_module, rewrite, to_onnx
from trtrnn.export.graph import standard

STORED = Path(__file__).parents[2] / "stored"
RUNTIMES = in_onnxruntime, in_ort_format, in_openvino
SIZES = [(1, 1), (13, 3), (30, 2)]


def operators(path):
    """Check that the file is standard, and count its recurrent operators."""
    onnx.checker.check_model(path, full_check=True)
    model = ir.load(path)
    assert (list(model.opset_imports), len(model.functions)) == ([""], 0)
    kinds = collections.Counter(node.op_type for node in model.graph.all_nodes())
    return {kind: kinds[kind] for kind in ("LSTM", "GRU", "RNN", "Scan") if kinds[kind]}


def assert_runs_anywhere(path, trials, tolerance=2e-5, runtimes=RUNTIMES):
    """Each trial is a pair of the inputs by name and a list of the expected first outputs."""
    for runtime in runtimes:
        run = runtime(path)
        for inputs, expected in trials:
            for pair in zip(run(inputs)[: len(expected)], expected, strict=True):
                assert_close(*pair, tolerance, runtime.__name__)


@pytest.mark.parametrize(
    "source", sorted(STORED.glob("v*/*.onnx")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_a_stored_file_gives_its_stored_results(source, tmp_path):
    done = rewrite(source, path := tmp_path / "m.onnx", standard=True)
    assert operators(path).keys() == set(done.operators.values()) - {"Tile"}
    x, *expected = np.load(source.with_suffix(".npz")).values()
    trials = [({"x": x}, expected)]
    if (pickle := source.with_suffix(".pt")).exists():
        module, x = torch.load(pickle, weights_only=False)["module"], torch.randn(17, 3, 3)
        with reference_only():
            trials.append(({"x": x.numpy()}, tree_leaves(module(x))))
    tolerance = {"fp16": 1e-3, "int8": 3e-2, "split": 3e-3}.get(source.stem, 2e-5)
    assert_runs_anywhere(path, trials, tolerance)


@each(ALL_CASES)
def test_each_option_of_a_node_whose_weights_are_inputs_matches_the_reference(case, tmp_path):
    trials = []
    for size in (2, 3), (1, 1), (11, 2), (0, 2):
        op, attributes, arrays = node_of(case.op, arguments := case.arguments(*size, 5))
        with reference_only():
            trials.append((arrays, as_list(case.op(**converted(arguments, torch.float64)))))
    onnx.save(node_model(op, attributes, arrays), path := tmp_path / "m.onnx")
    rewrite(path, path, standard=True, verify=trials[0][0])
    assert_runs_anywhere(path, trials, runtimes=[in_onnxruntime])
    assert_runs_anywhere(path, trials[:-1], runtimes=[in_openvino])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float16, 2e-3)])
def test_cells_match_their_programs(tmp_path, dtype, tolerance):
    cells = CellFile(*UNLIKE_SCANS, dtype=dtype)
    rewrite(path := cells.save(tmp_path / "m.onnx"), path, standard=True)
    assert operators(path) == {"Scan": 4}
    assert_runs_anywhere(path, [(cells.inputs(*s), cells.expected(*s)) for s in SIZES], tolerance)


FULL = "B", "lens", "h0"
STOCK = {
    "both": StockModel("LSTM", given=(*FULL, "c0"), direction="bidirectional"),
    "fed": StockModel("LSTM", given=FULL, fed=("W", "R", "B"), direction="reverse"),
    "half": StockModel("GRU", given=FULL, dtype=np.float16, linear_before_reset=1),
    "old": StockModel("GRU", given=("lens",), direction="reverse", opset=9),
    "relu": StockModel("RNN", given=FULL, direction="bidirectional", activations=["Relu"] * 2),
}


@pytest.mark.parametrize("stock", STOCK.values(), ids=STOCK)
def test_a_stock_node_comes_back_and_heeds_its_lengths(stock, tmp_path):
    original = in_onnxruntime(path := stock.save(tmp_path / "m.onnx"))
    rewrite(path, path)
    assert rewrite(path, path, standard=True).operators == {"rnn": stock.op}
    assert operators(path) == {stock.op: 1}
    trials = [(inputs := stock.inputs(*size), original(inputs)) for size in SIZES]
    assert_runs_anywhere(path, trials, 2e-3 if stock.dtype == np.float16 else 2e-5)
    rewrite(path, path)
    assert not any(node.op_type.startswith("Cell") for node in ir.load(path).graph)


class Power(nn.Module):
    def __init__(self, copies):
        super().__init__()
        self.copies, self.weight = copies, nn.Parameter(torch.rand(4))

    def forward(self, x):
        return torch.cat([x * self.weight**self.copies] * self.copies, -1)


register_module(Power, "Power", domain="test.standard")


class Mixed(nn.Module):
    """Has registered modules, lengths, a mask with holes, and layers that ONNX lacks."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Sequential(Power(1), Power(2))
        self.gru = trtrnn.nn.GRU(8, 34, bidirectional=True)
        self.sru = trtrnn.nn.SRU(68, 3, 1, bidirectional=True)
        self.ih, self.hh = (nn.Parameter(torch.randn(24, n) / 2) for n in (6, 3))

    def forward(self, x, lengths, pad):
        y, h = self.gru(self.scale(x), lengths=lengths)
        y = self.sru(y, mask_pad=pad)[0]
        return h, trtrnn.ops.lstm(y @ self.ih.T, self.hh, pad=pad, direction="both")

    def trial(self, steps, batch):
        lengths = torch.linspace(steps, 0, batch).long()
        inputs = torch.randn(steps, batch, 4), lengths, random_pad(steps, batch)
        with reference_only():
            expected = tree_leaves(self(*inputs))
        return dict(zip(("x", "lengths", "pad"), map(np.asarray, inputs), strict=True)), expected


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Mixed().eval(), tmp_path_factory.mktemp("mixed") / "m.onnx"
    sequence = {0: "time", 1: "batch"}
    axes = {"x": sequence, "lengths": {0: "batch"}, "pad": sequence}
    example = tuple(map(torch.tensor, model.trial(5, 2)[0].values()))
    to_onnx(model, example, path, dynamic_shapes=axes, verify=False)
    return model, path


@pytest.mark.parametrize(
    ("first", "second", "tolerance"),
    [
        ({}, {}, 2e-5),
        ({"quantize": "int8"}, {}, 5e-2),
        ({"precision": "fp16"}, {}, 1e-2),
        ({}, {"precision": "fp16"}, 1e-2),
    ],
    ids=["fp32", "from int8", "from fp16", "to fp16"],
)
def test_a_model_matches_pytorch(mixed, tmp_path, first, second, tolerance):
    model, source = mixed
    rewrite(source, path := tmp_path / "m.onnx", verify=False, **first)
    done = rewrite(path, path, standard=True, **second)
    assert operators(path) == {"LSTM": 1, "GRU": 1, "Scan": 2}
    assert "If" not in {node.op_type for node in ir.load(path).graph.all_nodes()}
    assert 0 < done.error < done.tolerance
    assert_runs_anywhere(path, [model.trial(*size) for size in SIZES], tolerance)


def test_a_file_in_bf16_is_written_and_not_verified(mixed, tmp_path):
    rewrite(mixed[1], path := tmp_path / "m.onnx", precision="bf16")
    assert "was not verified" in command("rewrite", path, "--standard", "-o", path).stdout
    assert operators(path) == {"LSTM": 1, "GRU": 1, "Scan": 2}


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_nodes_in_a_branch_and_in_a_loop_come_back(tmp_path, in_a_loop):
    inner = branching.BY_RATE + branching.branch(
        "result", "is_wide", *(branching.gru("result_", weight, "state") for weight in "AB")
    )
    nodes = branching.loop(inner) if in_a_loop else branching.BRANCHED
    original = in_onnxruntime(path := branching.write(tmp_path / "m.onnx", nodes))
    assert len(rewrite(path, path).replaced) == 2
    rewrite(path, path, standard=True)
    assert operators(path) == {"GRU": 2}
    x = torch.randn(9, 3, 4).numpy() / 4
    inputs = [{"x": x, "rate": np.array(rate)} for rate in (8000, 16000)]
    assert_runs_anywhere(path, [(each, original(each)) for each in inputs], 1e-4)


def test_external_weights_stay_external_and_the_original_stays_whole(tmp_path):
    stock = StockModel("LSTM", size=32)
    original = in_onnxruntime(stock.save(tmp_path / "a.onnx", save_as_external_data=True))
    rewrite(tmp_path / "a.onnx", source := tmp_path / "b.onnx")
    rewrite(source, path := tmp_path / "out" / "c.onnx", standard=True)
    assert path.stat().st_size < 4000 < path.with_name("c.onnx.data").stat().st_size
    expected = original(inputs := stock.inputs(9, 2))
    assert_runs_anywhere(path, [(inputs, expected)])
    assert_close(load(source).run(inputs)["Y"], expected[0])


def test_a_streaming_file_still_streams(tmp_path):
    model, path = trtrnn.nn.QRNN(4, 5, window=2).eval(), tmp_path / "m.onnx"
    first = nn.Sequential(model)
    first.register_forward_hook(lambda module, inputs, outputs: outputs[0])
    to_onnx(first, torch.randn(6, 2, 4), path, streaming=True, verify=False, input_names=["x"])
    before = ir.load(path).metadata_props
    rewrite(path, path, standard=True)
    assert (operators(path), ir.load(path).metadata_props) == ({"Scan": 1}, before)
    stream, x = load(path, native=False).stateful(), torch.randn(12, 3, 4)
    parts = [y for chunk in x.split([1, 7, 4]) for y in stream.run({"x": chunk.numpy()}).values()]
    assert_close(np.concatenate(parts), first(x))


def test_a_wrong_result_in_either_branch_is_refused(tmp_path, monkeypatch):
    rewrite(branching.write(source := tmp_path / "m.onnx", branching.BRANCHED), source)
    replace = standard.replace_node
    for wrong in "gru_A", "gru_B":

        def reversing(g, node, write, operator, wrong=wrong):
            write.keywords["attributes"]["direction"] = int(node.name == wrong)
            replace(g, node, write, operator)

        monkeypatch.setattr(standard, "replace_node", reversing)
        with pytest.raises(MismatchError, match="output 'y' differs from the original's"):
            rewrite(source, tmp_path / "out.onnx", standard=True)
        assert list(tmp_path.iterdir()) == [source]


def test_the_command_says_what_each_node_became(tmp_path):
    arguments = "rewrite", STORED / "v2/fp32.onnx", "--standard", "-o", tmp_path / "m.onnx"
    wrote, loops, error = command(*arguments, "-i", "x=9x2x3").stdout.splitlines()
    assert wrote.endswith("trtrnn's nodes became: 2 RNN, 1 Scan.")
    assert (loops.endswith("QrnnLayer"), error.endswith("The limit is 0.001.")) == (True, True)
    assert report(*arguments, "--no-verify")["error"] is None
    assert "cannot go with standard" in refusal(*arguments, "--quantize", "int8")
    assert "(the limit is 0)" in command(*arguments, "--tolerance", 0, code=1).output


def test_a_foreign_operator_with_no_function_stays_and_is_named(tmp_path):
    text = """g (float[n] x) => (float[n] y) { a = mine.Twice(x)  [odd] y = mine.Unknown(a) }
        <domain: "mine", opset_import: ["" : 18]> Twice (x) => (y) { y = Add(x, x) }"""
    arguments = "rewrite", write(tmp_path / "a", text), "--standard", "-o", tmp_path / "b"
    assert "--no-verify" in command(*arguments, code=2).output
    assert "Kept odd, since it is mine::Unknown" in command(*arguments, "--no-verify").stdout
    assert [node.op_type for node in ir.load(tmp_path / "b", "protobuf").graph] == [
        "Add",
        "Unknown",
    ]


def test_openvino_is_imported_without_its_telemetry(tmp_path):
    in_openvino(StockModel("RNN").save(tmp_path / "m.onnx"))
    assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__.endswith("telemetry_stub")
