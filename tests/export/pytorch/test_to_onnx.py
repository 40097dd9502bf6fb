"""The graph, the axes and the results of the file that `to_onnx` writes."""

import math

import onnx
import pytest
import torch
from torch import nn

from tests.support.exporting import (
    SIZES,
    Function,
    assert_file_matches,
    custom_op_types,
    declared_shapes,
)
from trtrnn.export import to_onnx
from trtrnn.nn import SRU, SRUCell


def test_each_layer_is_one_node_beside_its_function_and_its_recurrences(exported):
    functions = onnx.load(exported.path).functions
    assert custom_op_types(exported.path) == ["SruLayer"] * 2
    assert [(f.domain, f.name, f.overload) for f in functions] == [
        ("ai.trtrnn", "SruRecurrence", ""),
        ("ai.trtrnn.tensorrt", "SruLayer", ""),
        ("ai.trtrnn", "SruLayer", ""),
    ]


def test_time_and_batch_are_dynamic_from_an_example_of_size_one(exported):
    assert declared_shapes(exported.path) == {
        "x": ["time", "batch", 5],
        "c0": [2, "batch", 14],
        "pad": ["time", "batch"],
        "h": ["time", "batch", 14],
        "c": [2, "batch", 14],
    }
    assert_file_matches(exported.path, exported.model, [exported.example(*size) for size in SIZES])


def test_nan_in_padding_has_no_effect(exported):
    x, c0, pad = exported.example(9, 4)
    dirty = x.masked_fill(pad[..., None], math.nan)
    assert_file_matches(exported.path, lambda *_: exported.model(x, c0, pad), [(dirty, c0, pad)])


def test_real_axes_of_size_one_stay_fixed(tmp_path):
    model, path = SRU(1, 1, num_layers=1), tmp_path / "model.onnx"
    to_onnx(model, (torch.randn(1, 1, 1), torch.randn(1, 1, 1)), path, input_names=["x", "c0"])
    assert list(declared_shapes(path).values())[:2] == [["time", "batch", 1], [1, "batch", 1]]
    assert_file_matches(path, model, [(torch.randn(6, 4, 1), torch.randn(1, 4, 1))])


def test_an_axis_that_the_model_fixes_is_written_as_a_constant(tmp_path):
    path = tmp_path / "model.onnx"
    to_onnx(Function(lambda x: sum(x[t] for t in range(len(x)))), torch.randn(4, 3), path)
    assert next(iter(declared_shapes(path).values()))[0] == 4


def test_the_graph_does_not_depend_on_the_examples_length(tmp_path):
    model, graphs = SRU(4, 4), []
    for steps in (2, 200):
        to_onnx(model, torch.randn(steps, 2, 4), tmp_path / "model.onnx")
        graphs.append([node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node])
    assert graphs[0] == graphs[1]
    assert len(graphs[0]) < 10


def test_a_half_model_streams_its_state_in_float32(tmp_path):
    model, path = SRU(4, 4).half(), tmp_path / "model.onnx"
    example = (torch.randn(5, 2, 4).half(), torch.randn(2, 2, 4))
    to_onnx(model, example, path)
    types = [output.type.tensor_type.elem_type for output in onnx.load(path).graph.output]
    assert types == [onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT]
    assert_file_matches(path, model, [example], 5e-3)


def test_a_training_model_exports_as_in_eval_and_is_left_as_it_was(tmp_path):
    model = SRU(
        6, 4, dropout=0.5, layer_norm=True, projection_size=2, nn_rnn_compatible_return=True
    )
    model.rnn_lst[1].eval()
    to_onnx(model, torch.randn(1, 1, 6), tmp_path / "new folder" / "model.onnx")
    assert [m.training for m in (model, *model.rnn_lst)] == [True, True, False]
    assert_file_matches(
        tmp_path / "new folder" / "model.onnx", model.eval(), [(torch.randn(7, 3, 6),)]
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": len}, TypeError, "model must be a torch.nn.Module, got builtin"),
        ({"args": torch.zeros(5, 2, 3)}, ValueError, r"SRU: input must be .*got \(5, 2, 3\)"),
        ({"input_names": ["a", "b"]}, ValueError, "input_names must be a list of at most 1 names"),
        ({"output_names": "h"}, ValueError, "output_names must be a list"),
        ({"input_names": ["a"], "output_names": ["a"]}, ValueError, "must be distinct"),
    ],
)
def test_a_failed_export_leaves_the_old_file(tmp_path, change, error, message):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")
    with pytest.raises(error, match=message):
        to_onnx(**{"model": SRU(4, 4), "args": torch.zeros(5, 2, 4), "path": path} | change)
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"old")]


def test_a_port_may_take_the_name_of_a_value_inside_the_graph(tmp_path):
    model, path = SRUCell(4, 4), tmp_path / "model.onnx"
    to_onnx(
        model, torch.randn(5, 2, 4), path, input_names=["bias"], output_names=["matmul", "input"]
    )
    assert list(declared_shapes(path)) == ["bias", "matmul", "input"]
    assert_file_matches(path, model, [(torch.randn(7, 3, 4),)])


def test_the_last_argument_may_be_a_dict(tmp_path):
    model, path = Function(lambda batch: batch["x"] * 2), tmp_path / "model.onnx"
    to_onnx(model, ({"x": torch.randn(5, 2)},), path)
    assert_file_matches(path, model, [({"x": torch.randn(7, 3)},)])


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(IsADirectoryError, match="is a folder"):
        to_onnx(nn.Identity(), torch.zeros(2), tmp_path)
