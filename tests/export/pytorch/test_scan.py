"""A model's scans are exported as one node each, which gives the results of a Python loop."""

import onnx
import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from tests.support.commands import refusal, report, trtrnn
from tests.support.exporting import (
    SIZES,
    Function,
    assert_file_matches,
    custom_op_types,
    declared_shapes,
    module_of,
)
from tests.support.steps import NormLstm, Scanning, TwoCells
from trtrnn.export import build_engine, finalize, register_module, to_onnx
from trtrnn.nn import LSTM, Recurrent
from trtrnn.ops import scan

NAMES = {"input_names": ["x", "a", "b"], "output_names": ["y", "p", "q"]}
PAIRS = {"a": "p", "b": "q"}
RANGES = {"time": (1, 8, 64), "batch": (1, 2, 4)}


def with_states(steps, batch, hidden=5, dtype=torch.float32):
    return torch.randn(steps, batch, 3, dtype=dtype), *torch.randn(2, batch, hidden, dtype=dtype)


def with_lengths(steps, batch):
    return torch.randn(steps, batch, 3), (steps - torch.arange(batch)).clamp(min=0)


def op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, path = NormLstm(), tmp_path_factory.mktemp("scan") / "model.onnx"
    weight_norm(model.wh)
    to_onnx(model, with_states(4, 2), path, **NAMES)
    return model, path


def test_a_scan_is_one_layer_node_with_dynamic_time_and_batch(exported):
    model, path = exported
    assert sorted(op_types(path)) == ["CellLayer", "Concat", "Split"]
    shapes = declared_shapes(path)
    assert (shapes["x"], shapes["q"]) == (["time", "batch", 3], ["batch", 5])
    assert_file_matches(path, model.looped, [with_states(*size) for size in SIZES])


def test_the_commands_take_the_file(exported, tmp_path):
    path = exported[1]
    assert report("verify", path)["complete"]
    trtrnn("run", path, "-o", tmp_path / "outputs.npz")
    trtrnn("bench", path, "--seconds", 0.01)
    ranges = "--shape", "time=1:8:64", "--shape", "batch=1:2:4"
    built = report("build", path, "-o", tmp_path / "engine", *ranges)
    assert built["plugin_layers"] == ["CellLayer"]
    assert "--programs needs an ONNX file" in refusal("inspect", tmp_path / "engine", "--programs")
    assert report("triton", tmp_path / "engine", "-o", tmp_path / "models")["states"] == PAIRS


def test_triton_pairs_each_state_through_the_nodes_that_join_and_part_them(exported, tmp_path):
    assert report("triton", exported[1], "-o", tmp_path)["states"] == PAIRS


def test_triton_pairs_the_one_state_that_is_an_input(tmp_path):
    class KeepsOne(NormLstm):
        def over(self, scan, x, h):
            return super().over(scan, x, h, torch.zeros_like(h))

    names = NAMES | {"input_names": ["x", "a"]}
    to_onnx(KeepsOne(), with_states(4, 2)[:2], path := tmp_path / "m.onnx", verify=False, **names)
    assert report("triton", path, "-o", tmp_path / "models")["states"] == {"a": "p"}


@pytest.mark.parametrize(
    ("options", "nodes", "tolerance"),
    [
        ({}, ["CellLayer"] * 2, None),
        ({"precision": "fp16"}, ["CellRecurrence"] * 2, 1e-2),
        ({"standard": True}, [], None),
    ],
    ids=["fp32", "fp16", "standard"],
)
def test_two_cells_share_a_file(tmp_path, options, nodes, tolerance):
    model, path = TwoCells(), tmp_path / "model.onnx"
    to_onnx(model, with_lengths(4, 2), path, verify=False, **options)
    assert custom_op_types(path) == nodes
    assert bool(onnx.load(path).functions) == bool(nodes)
    assert_file_matches(path, model.looped, [with_lengths(*size) for size in SIZES], tolerance)
    assert len(build_engine(path, tmp_path / "engine", shapes=RANGES).plugin_layers) == len(nodes)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_another_type_gets_a_product_and_a_recurrence(tmp_path, dtype):
    model, path = NormLstm().to(dtype), tmp_path / "model.onnx"
    to_onnx(model, with_states(4, 2, dtype=dtype), path, verify=False)
    assert (custom_op_types(path), op_types(path).count("MatMul")) == (["CellRecurrence"], 1)
    examples = [with_states(6, 3, dtype=dtype)]
    assert_file_matches(path, model.looped, examples, 1e-2 if dtype == torch.float16 else 1e-12)


def test_int8_keeps_a_scan_close_to_its_loop(tmp_path):
    model, path = NormLstm(hidden=64), tmp_path / "model.onnx"
    done = to_onnx(model, with_states(4, 2, 64), path, quantize="int8", verify=False).quantization
    assert done.bytes_after < 0.3 * done.bytes_before
    assert_file_matches(path, model.looped, [with_states(20, 3, 64)], 5e-2)


def test_plain_torch_export_writes_the_node_and_finalize_its_function(tmp_path):
    model, path = NormLstm().eval(), tmp_path / "model.onnx"
    axes = ({0: "time", 1: "batch"}, {0: "batch"}, {0: "batch"})
    torch.onnx.export(model, with_states(4, 2), path, dynamic_shapes=(axes,), verbose=False)
    finalize(path)
    assert custom_op_types(path) == ["CellRecurrence"]
    assert_file_matches(path, model.looped, [with_states(7, 3)])


class Joined(nn.Module):
    """A cell that refuses None as its state, which `Recurrent` tries first."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.linear = nn.Linear(inputs + hidden, hidden)

    def forward(self, x, h):
        return self.linear(torch.cat([x, h], -1)).tanh()


def test_layers_with_lengths_and_resets_get_a_node_for_each_direction(path):
    def forward(self, x, lengths, resets):
        y, h = self.any(x, lengths=lengths, resets=resets)
        return self.lstm(y, resets=resets), h

    def example(steps, batch):
        x, lengths = with_lengths(steps, batch)
        return x.transpose(0, 1), lengths, torch.rand(batch, steps) < 0.3

    layer = Recurrent(Joined, 3, 4, batch_first=True, bidirectional=True)
    model = module_of(forward, any=layer, lstm=LSTM(8, 2, batch_first=True))
    to_onnx(model, example(1, 1), path, verify=False)
    nodes = [node.name for node in onnx.load(path).graph.node if node.domain]
    assert nodes == ["any/CellLayer", "any/CellLayer_1", "lstm/CellLayer"]
    assert_file_matches(path, model, [example(*size) for size in SIZES])


class Shift(nn.Module):
    def forward(self, x, by):
        return x + by


class Conditioned(Scanning):
    """Its step calls a cell of torch's and a module, and closes over a vector for each row."""

    def __init__(self):
        super().__init__()
        self.cell, self.shift = nn.GRUCell(3, 5), Shift()

    def over(self, scan, x, context):
        def step(state, x):
            h = self.cell(x, self.shift(state["h"], context))
            return {"h": h, "sum": state["sum"] + x[:, 0]}, h

        return scan(step, {"h": torch.zeros_like(context), "sum": x.new_zeros(x.shape[1])}, x)


@pytest.mark.parametrize("standard", [False, True])
def test_the_modules_in_a_step_join_its_program_and_get_no_nodes(path, standard):
    register_module(Shift, "Shift", domain="com.example")
    model = Conditioned()
    to_onnx(model, with_states(4, 2)[:2], path, standard=standard, verify=False)
    found = [op for op in op_types(path) if op in ("CellLayer", "GRU", "GruLayer", "Shift")]
    assert found == ([] if standard else ["CellLayer"])
    assert_file_matches(path, model.looped, [with_states(7, 3)[:2]])


def test_a_step_that_closes_over_the_whole_sequence_fixes_its_length(path):
    def attend(x):
        memory = x.transpose(0, 1)
        return scan(lambda h, x: (h + x, (memory * h[:, None]).sum(1)), x[0], x)

    with pytest.warns(UserWarning, match="time became fixed at 4.*tensor that it closes over"):
        to_onnx(Function(attend), torch.randn(4, 2, 3), path, verify=False)
    assert declared_shapes(path)["tensors_0"] == [4, "batch", 3]


def test_a_step_that_cannot_be_compiled_is_reported_with_its_op_and_line(path):
    def step(h, x):
        return (h + x).sort().values, h

    line = f"{__file__}:{step.__code__.co_firstlineno + 1}"
    with pytest.raises(ValueError, match=rf"^scan: the step cannot .*\(aten.sort at {line}\)$"):
        to_onnx(Function(lambda x: scan(step, x[0], x)), torch.randn(4, 2, 3), path)


@pytest.mark.filterwarnings("ignore")
def test_the_older_exporter_is_refused_with_a_way_out(path):
    with pytest.raises(RuntimeError, match=r"dynamo=False.*to_onnx"):
        torch.onnx.export(NormLstm(), with_states(4, 2), path, dynamo=False)
