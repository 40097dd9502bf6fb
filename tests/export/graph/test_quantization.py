"""`quantize` and `precision` narrow a file, say by how much, and verify it."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, numpy_helper

import trtrnn
from tests.support import branching
from tests.support.commands import refusal, report
from tests.support.commands import trtrnn as command
from tests.support.exporting import (
    assert_file_matches,
    custom_op_types,
    edited,
    module_of,
    set_attribute,
)
from tests.support.stock import StockModel
from tests.support.text_models import write
from trtrnn.export import MismatchError, build_engine, load, rewrite, to_onnx
from trtrnn.export.graph.layers import layer_nodes
from trtrnn.export.graph.storage import read_model

# Each type has the most that its weights may take, and the range of its error.
LIMITS = {"int8": (0.27, 1e-3, 3e-2), "fp16": (0.51, 1e-5, 1e-3)}
each_type = pytest.mark.parametrize("quantize", LIMITS)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    torch.manual_seed(0)
    path, axes = tmp_path_factory.mktemp("stock") / "lstm.onnx", {"x": {0: "time", 1: "batch"}}
    with pytest.warns(Warning):  # noqa: PT030 (PyTorch warns that this exporter is old)
        torch.onnx.export(
            torch.nn.LSTM(128, 128),
            (torch.randn(3, 1, 128),),
            path,
            dynamo=False,
            input_names=["x"],
            dynamic_axes=axes,
        )
    return path


def weights_of(path, dtype):
    tensors = onnx.load(path).graph.initializer
    return [numpy_helper.to_array(t) for t in tensors if t.data_type == dtype and len(t.dims) == 2]


def error_against(source, target, inputs, **options):
    expected = onnxruntime.InferenceSession(source).run(None, inputs)
    pairs = zip(load(target, **options).run(inputs).values(), expected, strict=True)
    return max(np.abs(a - b).max() / np.abs(b).max() for a, b in pairs)


@each_type
def test_rewrite_reports_the_size_and_the_error_that_the_file_has(stock, tmp_path, quantize):
    most, least_error, most_error = LIMITS[quantize]
    x = {"x": np.random.default_rng(0).standard_normal((60, 2, 128), "f")}
    done = rewrite(stock, target := tmp_path / "m.onnx", quantize=quantize, verify=x)
    sizes = done.quantization
    assert (sizes.weights, sizes.layers, sizes.skipped) == (quantize, done.replaced, {})
    assert sizes.bytes_before == pytest.approx(stock.stat().st_size, rel=0.01)
    assert sizes.bytes_after <= most * sizes.bytes_before
    assert onnx.load(target).graph.ByteSize() == pytest.approx(sizes.bytes_after, abs=4000)
    errors = [error_against(stock, target, x, native=native) for native in (True, False)]
    assert done.error == pytest.approx(max(errors), rel=0.01)
    assert least_error < done.error < most_error <= done.tolerance
    onnx.checker.check_model(target, full_check=True)


def test_int8_is_as_accurate_as_onnx_runtimes(stock, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    x = {"x": np.random.default_rng(0).standard_normal((256, 1, 128), "f")}
    rewrite(stock, ours := tmp_path / "ours.onnx", quantize="int8")
    quantize_dynamic(stock, theirs := tmp_path / "theirs.onnx")
    exact, *found = (next(iter(load(path).run(x).values())) for path in (stock, ours, theirs))
    assert np.linalg.norm(found[0] - exact) <= np.linalg.norm(found[1] - exact)


@each_type
@pytest.mark.parametrize("layer", ["LSTM", "GRU", "RNN", "SRU", "QRNN"])
def test_to_onnx_narrows_every_kind_of_layer(tmp_path, layer, quantize):
    model = getattr(trtrnn.nn, layer)(70, 40, 2, **({"proj_size": 9} if layer == "LSTM" else {}))
    done = to_onnx(model, torch.randn(5, 2, 70), path := tmp_path / "m.onnx", quantize=quantize)
    assert (len(done.quantization.layers), done.quantization.skipped) == (2, {})
    assert LIMITS[quantize][1] < done.error < done.tolerance
    assert max(w.size for w in weights_of(path, TensorProto.FLOAT) or [np.zeros(1)]) <= 40
    assert_file_matches(path, model, [(torch.randn(30, 3, 70),)], 2 * LIMITS[quantize][2])
    shapes = {"time": (1, 4, 8), "batch": (1, 2, 4)}
    assert len(build_engine(path, tmp_path / "engine", shapes=shapes).plugin_layers) == 2


def test_too_large_an_error_leaves_the_target_as_it_was(stock, tmp_path):
    (target := tmp_path / "m.onnx").write_text("before")
    with pytest.raises(MismatchError, match=r"differs from the float32 one by .* limit is 0.0001"):
        rewrite(stock, target, quantize="int8", tolerance=1e-4)
    with pytest.raises(MismatchError, match=r"in int8.* limit is 0.0001"):
        to_onnx(
            torch.nn.GRU(70, 40), torch.randn(5, 2, 70), target, quantize="int8", tolerance=1e-4
        )
    assert ([p.name for p in tmp_path.iterdir()], target.read_text()) == (["m.onnx"], "before")
    assert rewrite(stock, target, quantize="int8", tolerance=1e-4, verify=False).error is None


def test_a_row_of_zeros_or_with_an_outlier_costs_no_other_row_a_bit(tmp_path):
    def quantized(stock):
        rewrite(stock.save(path := tmp_path / "m.onnx"), path, quantize="int8", verify=False)
        arrays = {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
        weight, scale = map(arrays.get, onnx.load(path).graph.node[0].input[1:3])
        return weight * scale[:, None]

    plain, odd = StockModel("RNN"), StockModel("RNN")
    odd.weights["W"][0, 0], odd.weights["W"][0, 1, 0] = 0, 1e30
    found = quantized(odd)
    np.testing.assert_array_equal(found[2:], quantized(plain)[2:])
    np.testing.assert_allclose(found[:2], [[0, 0, 0, 0], [1e30, 0, 0, 0]], rtol=1e-6)


@pytest.mark.parametrize(
    ("value", "quantize", "message"),
    [
        (np.nan, "int8", "weight_hh of 'rnn' has NaN or infinite values"),
        (np.inf, "int8", "weight_hh of 'rnn' has NaN or infinite values"),
        (1e5, "fp16", r"weight_hh of 'rnn' reaches 1e\+05, beyond the range of float16"),
    ],
)
def test_a_weight_that_the_type_cannot_hold_is_named(tmp_path, value, quantize, message):
    stock = StockModel("GRU")
    stock.weights["R"][0, 0, 0] = value
    with pytest.raises(ValueError, match=message):
        rewrite(stock.save(path := tmp_path / "m.onnx"), path, quantize=quantize)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"fed": ("W",)}, "its weights are inputs of the graph"),
        ({"dtype": np.float64}, "it computes in float64"),
    ],
)
def test_a_file_in_which_nothing_can_be_quantized_is_refused_with_the_reason(
    tmp_path, options, reason
):
    with pytest.raises(ValueError, match=f"'rnn' cannot be quantized, since {reason}"):
        rewrite(
            StockModel("GRU", **options).save(path := tmp_path / "m.onnx"), path, quantize="int8"
        )


def test_weights_that_an_old_exporter_listed_as_inputs_are_quantized(tmp_path):
    model = (stock := StockModel("GRU")).proto()
    for weight in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(weight.name, 1, weight.dims))
    onnx.save(model, source := tmp_path / "a.onnx")
    assert rewrite(source, target := tmp_path / "b.onnx", quantize="int8").quantization.layers == (
        "rnn",
    )
    assert error_against(source, target, stock.inputs(5, 2)) < 3e-2


def test_a_layer_that_stays_wide_is_reported(tmp_path):
    nodes = "a = GRU<hidden_size=4>(x, A, A)  y = GRU<hidden_size=4>(x, B, A)"
    graph = f"g (float[T, N, 4] x, float[1, 12, 4] B) => (float[] a, float[] y) {{ {nodes} }}"
    path = write(tmp_path / "m.onnx", graph, A=(1, 12, 4))
    lines = command("rewrite", path, "-o", path, "--quantize", "int8").stdout.splitlines()
    # Equal arrays count once before: the matrices and the biases. Then int8 adds twelve scales.
    before, after = 4 * (48 + 12 + 1), 48 + 4 * (24 + 12)
    assert f"Stored the weights of 1 layer in int8: {before} bytes became {after} (79%)." in lines
    assert any(line.startswith("Did not quantize") and "inputs" in line for line in lines)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantize": "int4"}, ValueError, r"quantize must be one of \['int8', 'fp16'\] or None"),
        ({"quantize": True}, ValueError, "quantize must be one of"),
        ({"tolerance": 0.1}, ValueError, "serve only a file that is quantized or in fp16"),
        ({"precision": "bf16", "quantize": "int8", "verify": {"x": 1}}, ValueError, "serve only"),
        ({"precision": "int8"}, ValueError, "precision must be one of"),
        ({"quantize": "int8", "tolerance": -1}, ValueError, "tolerance must be a finite number"),
        (
            {"quantize": "int8", "verify": np.ones(3)},
            TypeError,
            "verify must be True, False, a dict",
        ),
        ({"quantize": "int8", "verify": {"y": 1}}, ValueError, r"the inputs must be \['x'\]"),
    ],
)
def test_a_bad_option_is_named(stock, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        rewrite(stock, tmp_path / "m.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_to_onnx_refuses_what_it_cannot_quantize(tmp_path):
    path, x = tmp_path / "m.onnx", torch.randn(3, 2, 4)
    with pytest.raises(ValueError, match="cannot go with standard=True"):
        to_onnx(torch.nn.GRU(4, 4), x, path, quantize="int8", standard=True)
    with pytest.raises(ValueError, match="The model has no LSTM, GRU, RNN, SRU or QRNN layer"):
        to_onnx(torch.nn.Linear(4, 4), x, path, quantize="int8")


def test_a_file_can_be_narrowed_again_but_never_widened(stock, tmp_path):
    rewrite(stock, path := tmp_path / "m.onnx")
    for quantize in ("fp16", "int8", "int8"):
        assert rewrite(path, path, quantize=quantize).quantization.weights == quantize
    assert not weights_of(path, TensorProto.FLOAT16)
    with pytest.raises(ValueError, match="its weights are in int8 already"):
        rewrite(path, path, quantize="fp16")


def test_a_weight_type_that_contradicts_the_weights_is_refused_on_every_route(stock, tmp_path):
    rewrite(stock, path := tmp_path / "m.onnx", quantize="fp16")
    edited(path, path, set_attribute("weight_type", 0))
    for native in (True, False):
        with pytest.raises(ValueError, match="weight_ih must be FLOAT, got FLOAT16"):
            load(path, native=native)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_rewrite_casts_the_recurrences_and_products_for_a_gpu(stock, tmp_path, precision):
    done = rewrite(stock, path := tmp_path / "m.onnx", precision=precision)
    kind = TensorProto.FLOAT16 if precision == "fp16" else TensorProto.BFLOAT16
    assert custom_op_types(path) == ["LstmRecurrence"]
    assert sum(weight.size for weight in weights_of(path, kind)) > 2 * 4 * 128 * 128
    assert done.error is None if precision == "bf16" else 0 < done.error < 3e-3
    shapes = {"time": (1, 4, 8), "batch": (1, 2, 4)}
    assert build_engine(path, tmp_path / "engine", shapes=shapes).plugin_layers == done.replaced


@pytest.mark.parametrize("route", ["to_onnx", "rewrite", "half"])
def test_a_batch_first_layer_before_a_linear_one_runs_in_fp16(tmp_path, route):
    """A Transpose in 16 bits between the two would crash ONNX Runtime."""
    rnn, head = torch.nn.LSTM(6, 8, batch_first=True), torch.nn.Linear(8, 5)
    model = module_of(lambda self, x: self.head(self.rnn(x)[0]), rnn=rnn, head=head)
    x, path = torch.randn(2, 5, 6), tmp_path / "m.onnx"
    if route == "half":
        to_onnx(model.half(), x := x.half(), path)
    else:
        to_onnx(model, x, path, precision="fp16" if route == "to_onnx" else "fp32")
    if route == "rewrite":
        rewrite(path, path, precision="fp16")
    assert {(6, 32), (32, 8), (8, 5)} <= {w.shape for w in weights_of(path, TensorProto.FLOAT16)}
    assert_file_matches(path, model, [(x,)], 5e-3)


def test_precision_leaves_a_quantized_layer_as_it_is(stock, tmp_path):
    rewrite(stock, path := tmp_path / "m.onnx", quantize="int8")
    rewrite(path, path, precision="fp16")
    assert (custom_op_types(path), len(weights_of(path, TensorProto.INT8))) == (["LstmLayer"], 3)


@pytest.mark.parametrize("quantize", [None, "fp16", "int8"])
def test_a_weight_that_two_branches_share_is_stored_once(tmp_path, quantize):
    def branch(side, nodes):
        return f"{side}_branch = {side} () => (float[] {nodes.split()[0]}) {{ {nodes} }}"

    forward, reverse = (
        f'{way} = GRU<hidden_size=64, direction="{way}">(x, W, R)' for way in ("forward", "reverse")
    )
    inner = f"z = If<{branch('then', forward)}, {branch('else', reverse)}>(on)"
    outer = f"y = If<{branch('then', inner)}, {branch('else', 'w = Unsqueeze(x, one)')}>(any)"
    graph = f"g (float[T, N, 64] x, bool on, bool any) => (float[T, 1, N, 64] y) {{ {outer} }}"
    source = write(tmp_path / "a.onnx", graph, W=(1, 192, 64), R=(1, 192, 64), one=np.array([1]))
    rewrite(source, target := tmp_path / "b.onnx", quantize=quantize, verify=False)

    model = read_model(target)
    first, second = layer_nodes(model)
    assert first.inputs[1:4:2] == second.inputs[1:4:2]
    assert first.inputs[1].graph not in (model.graph, first.graph, second.graph)
    assert [node.attributes["constant_weights"].value for node in (first, second)] == [1, 1]
    onnx.checker.check_model(target, full_check=True)
    x = np.random.default_rng(0).standard_normal((2, 3, 64), "f") / 20
    for on, native in itertools.product([True, False], repeat=2):
        inputs = {"x": x, "on": np.array(on), "any": np.array(True)}
        assert error_against(source, target, inputs, native=native) < (0.1 if quantize else 1e-5)


def test_precision_reaches_the_layers_in_branches(tmp_path):
    source = branching.write(tmp_path / "a.onnx", branching.BRANCHED)
    done = rewrite(source, target := tmp_path / "b.onnx", precision="fp16")
    assert 0 < done.error < 3e-3
    onnx.checker.check_model(target, full_check=True)
    [choice] = (node for node in onnx.load(target).graph.node if node.op_type == "If")
    for branch in choice.attribute:
        assert TensorProto.FLOAT16 in {weight.data_type for weight in branch.g.initializer}


def test_the_commands_quantize_and_verify(stock, tmp_path):
    path = tmp_path / "m.onnx"
    done = report("rewrite", stock, "-o", path, "--quantize", "int8", "-i", "x=9x2x128")
    assert (done["quantization"]["weights"], done["tolerance"]) == ("int8", 0.1)
    assert report("verify", path)["tolerance"] == report("verify", stock, path)["tolerance"] == 0.1
    assert "--input serves only" in refusal("rewrite", stock, "-o", path, "-i", "x=9x2x128")
    command("rewrite", stock, "-o", path, "--quantize", "int8", "--tolerance", "1e-5", code=1)

    (tmp_path / "net.py").write_text("import torch\nnet = torch.nn.GRU(70, 40)\n")
    arguments = "export", f"{tmp_path / 'net.py'}:net", "-i", "input=5x2x70", "-o", path
    text = command(*arguments, "--quantize", "fp16").stdout
    assert "Stored the weights of 1 layer in fp16" in text
    assert "The results differ from PyTorch's by at most" in text
