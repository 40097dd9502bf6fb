"""Files that `onnx_ir` cannot hold whole still load, and editing them gives a clear error."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.support.commands import report
from tests.support.engine import write_model
from trtrnn.export import finalize, load, rewrite


def with_a_map(path):
    text = """<ir_version: 9, opset_import: ["" : 18, "ai.onnx.ml" : 3]>
        g (float[1, 2] x) => (seq(map(int64, float)) y) {
            y = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 8]> (x) }"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def sparse_weight():
    values = helper.make_tensor("w", TensorProto.FLOAT, [1], [10])
    indices = helper.make_tensor("i", TensorProto.INT64, [1], [1])
    return helper.make_sparse_tensor(values, indices, [2])


def with_a_sparse_weight(path):
    model = onnx.load(write_model(path, "g (float[1, 2] x) => (float[1, 2] y) { y = Add(x, w) }"))
    model.graph.sparse_initializer.append(sparse_weight())
    onnx.save(model, path)
    return path


def with_a_sparse_weight_in_a_branch(path):
    text = """g (float[1, 2] x) => (float[1, 2] y) <bool c = {1}> {
        y = If(c) <
            then_branch = a () => (float[1, 2] u) { u = Add(x, w) },
            else_branch = b () => (float[1, 2] v) { v = Neg(x) }> }"""
    model = onnx.load(write_model(path, text))
    model.graph.node[0].attribute[0].g.sparse_initializer.append(sparse_weight())
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    ("write", "expected", "reason"),
    [
        (with_a_map, {7: 1, 8: 2}, "Map types are not supported"),
        (with_a_sparse_weight, [1, 12], "sparse initializers are not supported"),
        (with_a_sparse_weight_in_a_branch, [1, 12], "sparse initializers are not supported"),
    ],
)
def test_a_file_that_cannot_be_edited_still_runs(tmp_path, write, expected, reason):
    before = (path := write(tmp_path / "m.onnx")).read_bytes()
    [row] = load(path).run({"x": np.array([[1, 2]], "f")})["y"]
    assert np.all(row == expected)
    finalize(path)
    with pytest.raises(ValueError, match=rf"m\.onnx cannot be edited.*{reason}"):
        rewrite(path, path)
    assert path.read_bytes() == before


def test_rewriting_an_invalid_graph_names_the_fault(tmp_path):
    text = "g (float[2] x) => (float[2] y) { y = Neg(x) y = Abs(x) }"
    with pytest.raises(ValueError, match="is not a valid ONNX model: Output 'y' is"):
        rewrite(write_model(tmp_path / "m.onnx", text), tmp_path / "fast.onnx")


def test_a_corrupt_attribute_name_is_refused(exported, tmp_path):
    corrupt = exported.path.read_bytes().replace(b"hidden_size", b"hidden\xffsize")
    (path := tmp_path / "m.onnx").write_bytes(corrupt)
    with pytest.raises(ValueError, match=r"m\.onnx is not a valid ONNX model"):
        load(path)


def test_an_input_that_is_not_a_tensor_is_named(tmp_path):
    text = "g (seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }"
    with pytest.raises(ValueError, match="input 'x' must be a tensor, got Sequence"):
        load(write_model(tmp_path / "m.onnx", text))


def test_inspect_finds_nodes_in_branches_and_functions(tmp_path):
    text = """g (float[3, 1, 2] x, float[1, 2, 2] w, bool c) => (y) {
        y = If(c) <
            then_branch = a () => (u) { u = RNN <hidden_size = 2> (x, w, w) },
            else_branch = b () => (v) { v = mine.Layer <sizes = [1, 2], mode = "fast"> (x, w) }> }
        <domain: "mine", opset_import: ["" : 18]>
        Layer <sizes, mode> (x, w) => (y) { y = RNN <hidden_size = 2> (x, w, w) }"""
    found = report("inspect", write_model(tmp_path / "m.onnx", text))
    assert found["stock_recurrent_nodes"] == {"RNN": 2}
    [node] = found["custom_nodes"]
    assert (node["attributes"], node["fallback"]) == ({"sizes": [1, 2], "mode": "fast"}, True)
