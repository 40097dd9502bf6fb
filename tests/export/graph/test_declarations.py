"""The types and shapes that files state for the outputs of trtrnn's nodes are those of a run."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support.engine import write_model
from tests.support.stock import StockModel
from trtrnn.export import finalize, load, rewrite


def declarations(graph):
    """Return the declared type and shape of each output of trtrnn's nodes.

    Each axis must have a size or a name, as ONNX Runtime's TensorRT provider requires.
    """
    stated = {v.name: v.type.tensor_type for v in (*graph.value_info, *graph.output)}
    found = {}
    for node in graph.node:
        for name in node.output if node.domain == "ai.trtrnn" else ():
            dims = stated[name].shape.dim
            assert dims
            assert all(dim.HasField("dim_value") or dim.dim_param for dim in dims)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(stated[name].elem_type)
            found[name] = dtype, [dim.dim_param or dim.dim_value for dim in dims]
        for attribute in node.attribute:
            found |= declarations(attribute.g)
    return found


def assert_a_run_agrees(path, inputs):
    """Check the declarations against a run, in which each axis name must stand for one size."""
    model, sizes = onnx.load(path), {}
    declared = declarations(model.graph)
    ports = {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in declared.keys() - ports)
    del model.graph.value_info[:]
    results = onnxruntime.InferenceSession(model.SerializeToString()).run(list(declared), inputs)
    given = [((spec.dtype, spec.shape), inputs[spec.name]) for spec in load(path).inputs]
    for (dtype, shape), array in (*given, *zip(declared.values(), results, strict=True)):
        assert dtype == array.dtype
        for axis, size in zip(shape, array.shape, strict=True):
            assert size == (axis if isinstance(axis, int) else sizes.setdefault(axis, size))
    return list(declared.values())


@pytest.mark.parametrize(
    ("op", "options", "axes"),
    [
        (
            "LSTM",
            {"direction": "bidirectional", "given": ("lens", "h0"), "opset": 11},
            ["time", 2, "batch", 5],
        ),
        ("GRU", {"layout": 1, "opset": 21}, ["batch", "time", 5]),
        ("RNN", {"dtype": np.float16, "fed": ("R",)}, ["time", "batch", 5]),
    ],
    ids=str,
)
def test_a_rewritten_node_has_the_axes_of_its_input(tmp_path, op, options, axes):
    stock = StockModel(op, **options)
    rewrite(stock.save(tmp_path / "m.onnx"), tmp_path / "fast.onnx")
    (_, y), *states = assert_a_run_agrees(tmp_path / "fast.onnx", stock.inputs(7, 3))
    assert (y, len(states)) == (axes, 1 + (op == "LSTM"))


def test_a_shape_that_the_file_states_wrongly_is_not_passed_on(tmp_path):
    text = """g (float[time, 2, 4] x, float[1, 12, 4] w) => (float[1, 2, 4] out)
        <float[time, 2, 4] twice, float[?, ?, ?] h> {
        twice = Concat <axis = 0> (x, x)
        y, h = GRU <hidden_size = 4> (twice, w, w)  out = Neg(h) }"""
    rewrite(write_model(tmp_path / "m.onnx", text), tmp_path / "fast.onnx")
    inputs = {"x": np.ones((3, 2, 4), "f"), "w": np.ones((1, 12, 4), "f")}
    assert len(assert_a_run_agrees(tmp_path / "fast.onnx", inputs)) == 2


def test_nodes_in_subgraphs_are_declared_there(tmp_path):
    text = """g (float[time, 2, 4] x, float[1, 12, 4] w, bool c, int64 n) => (float[?, ?, ?, ?] y) {
        y = If(c) <
            then_branch = a () => (float[?, ?, ?, ?] u) { u = GRU <hidden_size = 4> (x, w, w) },
            else_branch = b () => (float[?, ?, ?, ?] v) {
                v = Loop(n, "") <body = step (int64 i, bool go) => (bool on, float[1, 2, 4] h) {
                    on = Identity(go)  all, h = GRU <hidden_size = 4> (x, w, w) }> }> }"""
    rewrite(write_model(tmp_path / "m.onnx", text), tmp_path / "fast.onnx")
    declared = declarations(onnx.load(tmp_path / "fast.onnx").graph)
    assert list(declared.values()) == 2 * [(np.float32, ["time", 2, 4]), (np.float32, [1, 2, 4])]


def test_an_exported_file_declares_them(exported):
    assert len(assert_a_run_agrees(exported.path, exported.inputs(7, 3))) == 4


@pytest.mark.parametrize(
    "complete", [finalize, lambda path: rewrite(path, path)], ids=["finalize", "rewrite"]
)
def test_a_file_that_lacks_them_is_completed(exported, tmp_path, complete):
    model = onnx.load(exported.path)
    del model.graph.value_info[:]
    onnx.save(model, path := tmp_path / "m.onnx")
    complete(path)
    assert len(assert_a_run_agrees(path, exported.inputs(7, 3))) == 4
