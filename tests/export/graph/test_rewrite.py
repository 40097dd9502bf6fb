"""A rewritten file gives the results of the original in ONNX Runtime or ONNX's reference."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from tests.support import branching
from tests.support.exporting import custom_op_types
from tests.support.stock import StockModel
from trtrnn.export import RewriteReport, load, rewrite

ALL = ("B", "lens", "h0", "c0")


def in_onnxruntime(path, inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)


def in_the_reference(path, inputs):
    return ReferenceEvaluator(str(path)).run(None, inputs)


def assert_rewrites(source, examples, reference=in_onnxruntime, tolerance=1e-5):
    report = rewrite(source, target := source.with_name("target.onnx"))
    assert report.replaced
    assert not report.kept
    onnx.checker.check_model(target, full_check=True)
    for native in (True, False):
        runner = load(target, native=native)
        for inputs in examples:
            results = zip(runner.run(inputs).values(), reference(source, inputs), strict=True)
            for actual, expected in results:
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
                np.testing.assert_allclose(actual, expected, tolerance, tolerance)
    return target


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source.onnx"


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("LSTM", {"given": ALL}),
        ("LSTM", {"given": ("c0",), "opset": 7}),
        ("GRU", {"given": ALL[:3], "linear_before_reset": 1, "opset": 21}),
        ("GRU", {"given": ALL[:2], "fed": ("W", "R", "B"), "opset": 11}),
        ("RNN", {"given": ("B", "h0")}),
    ],
    ids=str,
)
def test_it_gives_onnx_runtimes_results(source, op, options, direction):
    stock = StockModel(op, direction=direction, **options)
    target = assert_rewrites(stock.save(source), [stock.inputs(1, 1), stock.inputs(9, 4)])
    assert len(custom_op_types(target)) == 1


def test_relu_and_half_precision(source):
    stock = StockModel("RNN", given=("B", "h0"), dtype=np.float16, activations=["Relu"])
    assert_rewrites(stock.save(source), [stock.inputs(3, 2)], tolerance=2e-2)


@pytest.mark.parametrize("options", [{"layout": 1}, {"dtype": np.float64}], ids=str)
def test_what_onnx_runtime_refuses_runs_afterwards(source, options):
    stock = StockModel("LSTM", **options)
    with pytest.raises(Exception, match=r"(?i)layout|double"):
        in_onnxruntime(stock.save(source), stock.inputs(6, 3))
    tolerance = 1e-12 if "dtype" in options else 1e-5
    assert_rewrites(source, [stock.inputs(6, 3)], in_the_reference, tolerance)


@pytest.mark.parametrize("given", [ALL, (*ALL, "P")], ids=["layer", "program"])
def test_layout_1_is_layout_0_transposed(source, tmp_path, given):
    stocks = [StockModel("LSTM", given=given, direction="bidirectional", layout=n) for n in (0, 1)]

    def transposed(_, inputs):
        swapped = {n: a.swapaxes(0, 1) if a.ndim > 1 else a for n, a in inputs.items()}
        y, h, c = in_onnxruntime(stocks[0].save(tmp_path / "time-major.onnx"), swapped)
        return y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)

    assert_rewrites(stocks[1].save(source), [stocks[1].inputs(6, 3)], transposed)


BOTH = {"direction": "bidirectional"}


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("LSTM", {"given": (*ALL, "P"), "clip": 0.7, **BOTH}),
        ("LSTM", {"given": ("P", "lens"), "input_forget": 1, "direction": "reverse", "opset": 7}),
        ("LSTM", {"given": ("B", "c0"), "input_forget": 1, "fed": ("W", "R", "B")}),
        ("GRU", {"given": ALL[:3], "clip": 0.7, **BOTH}),
        ("GRU", {"given": ("B", "h0"), "clip": 0.7, "linear_before_reset": 1}),
        ("RNN", {"given": ALL[:3], "clip": 0.7, **BOTH}),
        ("RNN", {"activations": ["Tanh", "Relu"], **BOTH}),
        ("RNN", {"activations": ["ThresholdedRelu", "Elu"], **BOTH}),
        ("GRU", {"activations": ["HardSigmoid", "LeakyRelu", "Softsign", "Sigmoid"], **BOTH}),
        (
            "LSTM",
            {
                "activations": [
                    *("HardSigmoid", "Softplus", "ScaledTanh"),
                    *("Affine", "ThresholdedRelu", "LeakyRelu"),
                ],
                "activation_alpha": [0.3, 1.5, 0.1, 0.2, 0.4],
                "activation_beta": [0.4, 0.7, 0.5],
                **BOTH,
            },
        ),
    ],
    ids=str,
)
def test_the_options_that_no_layer_has_run_as_programs(source, op, options):
    stock = StockModel(op, **options)
    target = assert_rewrites(stock.save(source), [stock.inputs(1, 1), stock.inputs(9, 4)])
    node = "CellRecurrence" if stock.fed else "CellLayer"
    assert custom_op_types(target) == [node] * stock.directions


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"clip": -1.0}, "its clip is -1.0"),
        ({"activations": ["Swish", "Tanh", "Tanh"]}, "its activations are Swish, Tanh, Tanh"),
        ({"activations": ["Tanh"]}, "its activations are Tanh"),
    ],
)
def test_a_node_whose_results_are_not_defined_stays(source, options, reason):
    stock, target = StockModel("LSTM", opset=11, **options), source.with_name("target.onnx")
    assert rewrite(stock.save(source), target) == RewriteReport((), {"rnn": reason})
    assert onnx.load(target).graph.node == stock.proto().graph.node


def test_a_cycle_is_refused(source):
    model = StockModel("LSTM", given=("P",)).proto()
    model.graph.node[0].input[7] = "Y_h"
    onnx.save(model, source)
    with pytest.raises(ValueError, match="cycle"):
        rewrite(source, source)


def test_subgraphs_with_weights_from_outside_them(source):
    stock = StockModel("GRU")
    model = stock.proto()
    graph = model.graph

    def branch(name, **attributes):
        node = helper.make_node("GRU", graph.node[0].input, ["", name], hidden_size=5, **attributes)
        output = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        return helper.make_graph([node], name, [], [output])

    branches = {"then_branch": branch("a"), "else_branch": branch("b", direction="reverse")}
    graph.node[0].CopyFrom(helper.make_node("If", ["flag"], ["Y_h"], **branches))
    graph.input.append(helper.make_tensor_value_info("flag", TensorProto.BOOL, []))
    del graph.output[0]
    onnx.save(model, source)
    assert_rewrites(source, [stock.inputs(6, 3) | {"flag": np.array(f)} for f in (True, False)])


def test_a_node_none_of_whose_tensors_states_a_type(source):
    stock = StockModel("RNN", given=(), opset=20)
    model = stock.proto()
    [node] = model.graph.node
    nodes = [helper.make_node("Neg", [name], [f"-{name}"]) for name in "XWR"]
    nodes.append(helper.make_node("RNN", ["-X", "-W", "-R"], ["-Y", "-Y_h"], hidden_size=5))
    nodes += [helper.make_node("Neg", [f"-{name}"], [name]) for name in node.output]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    onnx.save(model, source)
    assert_rewrites(source, [stock.inputs(6, 3)])


def test_inputs_of_unknown_rank(source):
    stock = StockModel("LSTM", given=ALL)
    model = stock.proto()
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    onnx.save(model, source)
    expected = in_onnxruntime(source, inputs := stock.inputs(6, 3))
    assert rewrite(source, source).replaced
    np.testing.assert_allclose(load(source, native=False).run(inputs)["Y"], expected[0], atol=1e-5)


def test_an_old_file_that_declares_a_wrong_shape(source):
    stock = StockModel("GRU", opset=12)
    model = stock.proto()
    del model.graph.output[0].type.tensor_type.shape.dim[1]
    onnx.save(model, source)
    expected = in_onnxruntime(source, inputs := stock.inputs(6, 3))
    assert rewrite(source, source).replaced
    np.testing.assert_allclose(load(source).run(inputs)["Y"], expected[0], atol=1e-5)


def test_external_data_stays_external_and_the_source_whole(source, tmp_path):
    stock = StockModel("LSTM")
    stock.save(source, save_as_external_data=True, location="target.onnx.data", size_threshold=0)
    before = (tmp_path / "target.onnx.data").read_bytes()
    assert_rewrites(source, [stock.inputs(6, 3)])
    assert (tmp_path / "target.onnx.data").read_bytes() == before
    assert (tmp_path / "target.onnx.data_").stat().st_size > 0


def test_a_file_may_be_rewritten_in_place_and_again(source):
    stock = StockModel("GRU")
    stock.save(source, save_as_external_data=True, location="source.onnx.data", size_threshold=0)
    expected = in_onnxruntime(source, inputs := stock.inputs(6, 3))
    assert [rewrite(source, source).replaced for _ in range(2)] == [("rnn",), ()]
    np.testing.assert_allclose(load(source).run(inputs)["Y"], expected[0], atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_file_from_pytorchs_torchscript_exporter(source):
    model, axes = torch.nn.LSTM(4, 5, 2, bidirectional=True), {"x": {0: "time", 1: "batch"}}
    example = (torch.randn(3, 1, 4),)
    torch.onnx.export(
        model, example, source, dynamo=False, opset_version=11, input_names=["x"], dynamic_axes=axes
    )
    target = assert_rewrites(source, [{"x": torch.randn(8, 3, 4).numpy()}])
    assert custom_op_types(target) == ["LstmLayer"] * 2


def test_a_resize_that_conversion_would_change_is_refused(source):
    def save(scale):
        model = StockModel("GRU", opset=10).proto()
        model.graph.initializer.append(helper.make_tensor("s", 1, [3], [scale, 1, 1]))
        model.graph.node[0].input[0] = "resized"
        model.graph.node.insert(0, helper.make_node("Resize", ["X", "s"], ["resized"], "resize"))
        onnx.save(model, source)
        return source

    assert_rewrites(save(1.5), [StockModel("GRU").inputs(8, 2)])
    with pytest.raises(ValueError, match="may change the results of the Resize node 'resize'"):
        rewrite(save(0.75), source)

    # A file with no plain layer is still written, as it is for a loop that must stay.
    model = onnx.load(source)
    model.graph.node[1].attribute.append(helper.make_attribute("clip", 1.0))
    onnx.save(model, source)
    [reason] = rewrite(source, source).kept.values()
    assert "may change the results of the Resize node" in reason


def test_a_squeeze_in_a_branch_stays_there(tmp_path):
    choice = branching.branch("z", "is_wide", "z_ = Squeeze(g, second)", "z_ = Identity(x)")
    nodes = branching.gru("g", "A") + branching.BY_RATE + choice + "y = Unsqueeze(z, second)"
    source = branching.write(tmp_path / "m.onnx", nodes)
    rewrite(source, tmp_path / "fast.onnx")
    onnx.checker.check_model(tmp_path / "fast.onnx")
    branching.assert_same_results(source, tmp_path / "fast.onnx", rate=16000)


@pytest.mark.parametrize("opset", [16, 18])
def test_an_inlined_value_may_have_the_name_of_one_in_a_subgraph(source, opset):
    function = f"""<domain: "mine", opset_import: ["" : {opset}]>
        Layer (x, W) => (y) {{ n = Neg(x) {branching.gru("y", "W", "n")} }}"""
    choice = branching.branch("y", "is_wide", "n = Abs(p) y_ = Neg(n)", "y_ = Neg(p)")
    nodes = "p = mine.Layer(x, A)\n" + branching.BY_RATE + choice
    model = onnx.load(branching.write(source, nodes, functions=function))
    model.opset_import[0].version = opset
    onnx.save(model, source)
    target = source.with_name("target.onnx")
    assert rewrite(source, target).replaced
    onnx.checker.check_model(target)
    branching.assert_same_results(source, target, rate=16000)


@pytest.mark.parametrize("external", [False, True], ids=["embedded", "external"])
def test_large_weights_survive_the_conversion_of_an_old_file(source, external):
    stock = StockModel("GRU", opset=13)
    model, random = stock.proto(), np.random.default_rng(1)
    for name, shape in (("up", (4, 2000)), ("down", (2000, 4))):
        array = random.standard_normal(shape, "f") / 20
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    model.graph.node[0].input[0] = "mixed"
    model.graph.node.insert(0, helper.make_node("MatMul", ["X", "up"], ["wide"]))
    model.graph.node.insert(1, helper.make_node("MatMul", ["wide", "down"], ["mixed"]))
    onnx.save(model, source, save_as_external_data=external, location="weights")
    assert_rewrites(source, [stock.inputs(6, 3)])
