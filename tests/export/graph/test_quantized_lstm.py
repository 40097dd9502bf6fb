"""ONNX Runtime's DynamicQuantizeLSTM becomes a layer in int8, with the weights that it had."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from tests.support.exporting import custom_op_types
from tests.support.stock import StockModel
from trtrnn.export import load, rewrite


def quantized(path, stock, dtype=np.int8, zero=0, *, per_channel=False, largest=127):
    """Write the stock model in bytes, and give it the float weights that those stand for."""
    model, random = stock.proto(), np.random.default_rng(0)
    [node], tensors = model.graph.node, {}
    for name in "WR":
        directions, rows, columns = stock.weights[name].shape
        steps = random.integers(-largest, largest + 1, (directions, columns, rows))
        scale = random.uniform(2e-3, 6e-3, (directions, rows)[: 1 + per_channel]).astype("f")
        stock.weights[name] = (steps.astype("f") * scale.reshape(directions, 1, -1)).swapaxes(1, 2)
        tensors[name] = (steps + zero).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
        tensors |= {f"{name}_scale": scale, f"{name}_zero": np.full(scale.shape, zero, dtype)}
        node.input.extend([f"{name}_scale", f"{name}_zero"])
    kept = [tensor for tensor in model.graph.initializer if tensor.name not in tensors]
    del model.graph.initializer[:]
    model.graph.initializer.extend(
        [*kept, *map(numpy_helper.from_array, tensors.values(), tensors)]
    )
    node.op_type, node.domain = "DynamicQuantizeLSTM", "com.microsoft"
    model.opset_import.append(helper.make_opsetid(node.domain, 1))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    ("options", "given", "tolerance"),
    [
        ({}, ("B",), 1e-5),
        ({"per_channel": True}, ("B", "lens", "h0", "c0"), 1e-5),
        ({"dtype": np.uint8, "zero": 100, "largest": 100}, ("B",), 1e-5),
        ({"dtype": np.uint8, "zero": 128, "per_channel": True}, ("B", "P"), 2e-2),
    ],
    ids=str,
)
def test_it_computes_with_the_same_bytes(tmp_path, options, given, tolerance):
    stock = StockModel("LSTM", given=given, direction="bidirectional", opset=13)
    source, inputs = quantized(tmp_path / "a.onnx", stock, **options), stock.inputs(6, 3)
    report = rewrite(source, target := tmp_path / "b.onnx")
    assert (report.replaced, report.kept, report.other_recurrences) == (("rnn",), {}, {})
    assert custom_op_types(target) == (["CellLayer"] * 2 if "P" in given else ["LstmLayer"])
    assert onnx.TensorProto.INT8 in {t.data_type for t in onnx.load(target).graph.initializer}
    # ONNX Runtime rounds the activations too, which the fallback does not.
    exact = onnxruntime.InferenceSession(stock.save(tmp_path / "c.onnx")).run(None, inputs)
    original = onnxruntime.InferenceSession(source).run(None, inputs)
    for native, expected, limit in ((False, exact, tolerance), (True, original, 3e-2)):
        for pair in zip(load(target, native=native).run(inputs).values(), expected, strict=True):
            np.testing.assert_allclose(*pair, atol=limit)


def test_bytes_that_lie_far_from_their_zero_point_are_rounded_again(tmp_path):
    stock = StockModel("LSTM")
    model = onnx.load(source := quantized(tmp_path / "a.onnx", stock, np.uint8, 128))
    zero = next(tensor for tensor in model.graph.initializer if tensor.name == "W_zero")
    zero.CopyFrom(numpy_helper.from_array(np.array([30], np.uint8), zero.name))
    onnx.save(model, source)
    [expected, *_] = onnxruntime.InferenceSession(source).run(None, inputs := stock.inputs(6, 3))
    assert rewrite(source, source).replaced
    np.testing.assert_allclose(load(source).run(inputs)["Y"], expected, atol=3e-2)


def test_one_whose_scales_do_not_fit_stays(tmp_path):
    model = onnx.load(source := quantized(tmp_path / "a.onnx", StockModel("LSTM")))
    model.graph.node[0].input[8] = "B"
    onnx.save(model, source)
    assert "do not fit" in rewrite(source, source).kept["rnn"]
