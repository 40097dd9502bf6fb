"""A layer is one node, with nothing around it that its attributes can say, on every route."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import trtrnn
from tests.support.commands import report
from tests.support.exporting import (
    assert_file_matches,
    custom_op_types,
    edited,
    module_of,
    operators_run,
    set_attribute,
)
from tests.support.op_table import usual_value
from tests.support.parser import parsed_by_tensorrt
from tests.support.stock import StockModel
from tests.support.text_models import write
from trtrnn.export import build_engine, load, rewrite, to_onnx
from trtrnn.export.graph.layer_splitting import split_layers
from trtrnn.export.graph.storage import read_model
from trtrnn.export.runtime.onnxruntime import OnnxRunner
from trtrnn.export.runtime.tensorrt.backend import errors
from trtrnn.export.tools.doctor.cases import as_model, make_case
from trtrnn.native import DType, core

ALL = ("B", "lens", "h0", "c0")


def op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def assert_same_on_every_route(source, target, inputs):
    """Compare with the source on the kernels, on the functions, and split as for an engine."""
    expected = onnxruntime.InferenceSession(source).run(None, inputs)
    split_layers(split := read_model(target))
    runners = [load(target), load(target, native=False)]
    for runner in (*runners, OnnxRunner(target, native=True, threads=1, edited=split)):
        for actual, wanted in zip(runner.run(inputs).values(), expected, strict=True):
            assert actual.shape == wanted.shape
            np.testing.assert_allclose(actual, wanted, atol=1e-5)


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_a_stock_node_with_every_input_becomes_one_node(tmp_path, direction):
    stock = StockModel("LSTM", given=ALL, direction=direction)
    rewrite(source := stock.save(tmp_path / "a.onnx"), target := tmp_path / "b.onnx")
    assert op_types(target) == ["LstmLayer"]
    assert_same_on_every_route(source, target, stock.inputs(7, 4))


ONE, BOTH = (
    "GRU<hidden_size=4>({}, A, A)",
    'GRU<hidden_size=4, direction="bidirectional">({}, B, B)',
)
SWAPPED = "t = Transpose<perm=[1,0,2]>(x)"
NEIGHBOURS = {
    "squeezed": (f"g = {ONE.format('x')} y = Squeeze(g, one)", []),
    "batch first": (
        f"{SWAPPED} g = {ONE.format('t')} s = Squeeze(g, one) y = Transpose<perm=[1,0,2]>(s)",
        [],
    ),
    "merged directions": (
        f"g = {BOTH.format('x')} t = Transpose<perm=[0,2,1,3]>(g) y = Reshape(t, merge)",
        [],
    ),
    "merged, batch first": (
        f"{SWAPPED} g = {BOTH.format('t')} u = Transpose<perm=[2,0,1,3]>(g) y = Reshape(u, merge)",
        [],
    ),
    "summed directions": (
        f"g = {BOTH.format('x')} t = Transpose<perm=[0,2,1,3]>(g) y = ReduceSum(t, two)",
        ["Reshape", "ReduceSum"],
    ),
    "directions last": (
        f"g = {BOTH.format('x')} t = Transpose<perm=[0,2,3,1]>(g) y = Reshape(t, merge)",
        ["Transpose", "Reshape"],
    ),
    "merged with the batch": (f"g = {BOTH.format('x')} y = Reshape(g, merge)", ["Reshape"]),
    "used twice": (
        f"g = {ONE.format('x')} s = Squeeze(g, one) t = Transpose<perm=[1,0,2]>(s) "
        "u = Transpose<perm=[1,0,2]>(t) y = Add(s, u)",
        ["Transpose", "Transpose", "Add"],
    ),
    "zero state": (
        "s = Shape<start=1, end=2>(x) all = Concat<axis=0>(one, s, four) h = ConstantOfShape(all) "
        'y = GRU<hidden_size=4>(x, A, A, "", "", h)',
        [],
    ),
    "state of ones": (
        "s = Shape<start=1, end=2>(x) all = Concat<axis=0>(one, s, four) "
        'h = ConstantOfShape<value=float[1] {1}>(all) y = GRU<hidden_size=4>(x, A, A, "", "", h)',
        ["Shape", "Concat", "ConstantOfShape"],
    ),
}


@pytest.mark.parametrize(("nodes", "left"), NEIGHBOURS.values(), ids=NEIGHBOURS)
def test_only_the_neighbours_that_no_attribute_can_say_remain(tmp_path, nodes, left):
    numbers = {"one": [1], "two": [2], "four": [4], "merge": [0, 0, -1]}
    source = write(
        tmp_path / "a.onnx",
        f"g (float[T, N, 4] x) => (float[] y) {{ {nodes} }}",
        A=(1, 12, 4),
        B=(2, 12, 4),
        **{name: np.array(values) for name, values in numbers.items()},
    )
    rewrite(source, target := tmp_path / "b.onnx")
    assert [op for op in op_types(target) if op != "GruLayer"] == left
    x = np.random.default_rng(0).standard_normal((5, 3, 4), "f")
    assert_same_on_every_route(source, target, {"x": x})


@pytest.mark.parametrize("layer", ["LSTM", "GRU", "RNN", "QRNN"])
def test_an_exported_layer_takes_its_layout_and_lengths_inside(tmp_path, layer):
    rnn = getattr(trtrnn.nn, layer)(4, 6, bidirectional=True, batch_first=True)
    model = module_of(lambda self, x, n: self.rnn(x, lengths=n)[0], rnn=rnn)
    to_onnx(model, (torch.randn(3, 5, 4), torch.tensor([5, 2, 3])), path := tmp_path / "m.onnx")
    assert op_types(path) == ["Clip", "Cast", *custom_op_types(path)]
    x = torch.randn(4, 9, 4)
    x[1, 3:] = torch.nan
    assert_file_matches(path, model, [(x, torch.tensor([9, 3, 0, 1]))])
    beyond = [(x, torch.tensor([2**63 - 1, 3, -(2**32) + 2, 2**32 + 2]))]
    assert_file_matches(path, lambda x, _: model(x, torch.tensor([9, 3, 0, 9])), beyond)


def test_an_sru_between_transposes_is_one_node(tmp_path):
    model = module_of(
        lambda self, x: self.rnn(x.transpose(0, 1))[0].transpose(0, 1), rnn=trtrnn.nn.SRU(6, 6, 1)
    )
    to_onnx(model, torch.randn(3, 5, 6), path := tmp_path / "m.onnx")
    assert op_types(path) == ["SruLayer"]
    assert_file_matches(path, model, [(torch.randn(2, 7, 6),)])
    shapes = {"time": (1, 4, 8), "batch": (1, 2, 4)}
    assert len(build_engine(path, tmp_path / "engine", shapes=shapes).plugin_layers) == 1


def test_the_steps_of_an_unrolled_cell_share_their_weights(tmp_path):
    def forward(self, x):
        return self.cell(x[2], self.cell(x[1], self.cell(x[0])))

    model = module_of(forward, cell=torch.nn.GRUCell(40, 50))
    report = to_onnx(model, torch.randn(3, 2, 40), path := tmp_path / "m.onnx", quantize="int8")
    assert custom_op_types(path) == ["GruLayer"] * 3
    assert report.quantization.bytes_before == sum(p.nbytes for p in model.parameters()) + 4
    assert sum(w.data_type == onnx.TensorProto.INT8 for w in onnx.load(path).graph.initializer) == 2


@pytest.mark.parametrize("options", [{"fed": ("R",)}, {"dtype": np.float16}], ids=str)
def test_what_a_layer_node_cannot_hold_gets_a_product_and_a_recurrence(tmp_path, options):
    rewrite(StockModel("GRU", **options).save(path := tmp_path / "m.onnx"), path)
    assert (custom_op_types(path), op_types(path).count("MatMul")) == (["GruRecurrence"], 1)


def test_a_layer_in_a_branch_has_its_weights_in_that_branch(tmp_path):
    """ONNX Runtime would not tell the kernel that outer weights are constant, and so packable."""
    branches = (
        f"{name}_branch = {name} () => (float[] {name}_y) {{ {name}_y = {body} }}"
        for name, body in (("then", ONE.format("x")), ("else", "Unsqueeze(x, one)"))
    )
    graph = f"g (float[T, N, 4] x, bool on) => (float[] y) {{ y = If<{', '.join(branches)}>(on) }}"
    rewrite(write(path := tmp_path / "m.onnx", graph, A=(1, 12, 4), one=np.array([1])), path)
    [layer] = (node for node in read_model(path).graph.all_nodes() if node.op_type == "GruLayer")
    assert {value.graph for value in layer.inputs[1:7]} == {layer.graph}


@pytest.mark.parametrize("quantize", [None, "fp16", "int8"])
def test_a_session_for_a_gpu_runs_a_product_and_a_recurrence(tmp_path, quantize):
    stock = StockModel("LSTM", given=ALL, direction="bidirectional")
    rewrite(stock.save(path := tmp_path / "m.onnx"), path, quantize=quantize)
    inputs, kinds = stock.inputs(7, 4), {"LstmLayer", "LstmRecurrence", "MatMul", "Scan", "If"}
    assert operators_run(path, inputs, native=True) & kinds == {"LstmLayer"}
    on_a_gpu = operators_run(path, inputs, native=True, device="cuda")
    assert on_a_gpu & kinds == {"LstmRecurrence", "MatMul"}


def test_an_unknown_device_is_refused():
    with pytest.raises(ValueError, match="device must be 'cpu', 'cuda' or None, got 'tpu'"):
        trtrnn.export.register_ops(options := onnxruntime.SessionOptions(), device="tpu")
    options.add_session_config_entry("trtrnn.device", "tpu")
    with pytest.raises(Exception, match="must be cpu or cuda, got 'tpu'"):
        trtrnn.export.register_ops(options)


@pytest.mark.parametrize(
    ("layer", "quantize"),
    [("stock", None), ("stock", "fp16"), ("LSTM", "int8"), ("SRU", "int8"), ("QRNN", None)],
)
def test_tensorrts_own_parser_builds_the_plugin_inside_the_function(tmp_path, layer, quantize):
    path = tmp_path / "m.onnx"
    if layer == "stock":
        stock = StockModel("GRU", given=ALL[:3], direction="bidirectional")
        rewrite(stock.save(path), path, quantize=quantize)
    else:
        options = {} if layer == "SRU" else {"batch_first": True}
        model = getattr(trtrnn.nn, layer)(4, 5, 3, bidirectional=True, **options)
        to_onnx(model, torch.randn(7, 3, 4), path, quantize=quantize, verify=False)
    runner = load(path)
    specs = [spec.with_sizes({"time": 7, "batch": 3}) for spec in runner.inputs]
    outputs = runner.run({spec.name: np.ones(spec.shape, spec.dtype) for spec in specs})

    trt, builder, network, parser = parsed_by_tensorrt(path)
    assert parser.num_errors == 0, parser.get_error(0)
    kinds = [network.get_layer(i).type for i in range(network.num_layers)]
    assert kinds.count(trt.LayerType.PLUGIN_V3) == len(custom_op_types(path))
    assert trt.LayerType.RECURRENCE not in kinds
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for dynamic, spec in zip(runner.inputs, specs, strict=True):
        least = dynamic.with_sizes({"time": 1, "batch": 1}).shape
        profile.set_shape(spec.name, least, spec.shape, spec.shape)
    config.add_optimization_profile(profile)
    assert builder.build_serialized_network(network, config), errors(trt).take()
    for index, spec in enumerate(specs):
        network.get_input(index).shape = spec.shape
    for index, array in enumerate(outputs.values()):
        assert tuple(network.get_output(index).shape) == array.shape


def test_layers_of_many_variants_share_one_function(tmp_path):
    kinds = [
        (4, "forward", 0),
        (4, "reverse", 0),
        (4, "forward", 1),
        (2, "reverse", 1),
        (4, "forward", 0),
    ]
    nodes = (
        f'y{i} = GRU<hidden_size={size}, direction="{way}", linear_before_reset={form}>'
        f"(x, W{size}, R{size})"
        for i, (size, way, form) in enumerate(kinds)
    )
    outputs = ", ".join(f"float[] y{i}" for i in range(len(kinds)))
    weights = {"W4": (1, 12, 4), "R4": (1, 12, 4), "W2": (1, 6, 4), "R2": (1, 6, 2)}
    source = write(
        tmp_path / "a.onnx",
        f"g (float[T, N, 4] x) => ({outputs}) {{ {' '.join(nodes)} }}",
        **weights,
    )
    rewrite(source, target := tmp_path / "b.onnx")
    assert_same_on_every_route(
        source, target, {"x": np.random.default_rng(0).standard_normal((5, 3, 4), "f")}
    )
    assert report("inspect", target)["custom_nodes"][3]["attributes"]["hidden_size"] == 2
    trt, _, network, _ = parsed_by_tensorrt(target)
    layers = [network.get_layer(i) for i in range(network.num_layers)]
    sizes = [
        layer.get_output(1).shape[2] for layer in layers if layer.type == trt.LayerType.PLUGIN_V3
    ]
    assert sorted(sizes) == [2, 4, 4, 4, 4]


def test_tensorrts_parser_refuses_an_edited_node_until_it_is_finalized(tmp_path):
    stock = StockModel("GRU")
    rewrite(stock.save(path := tmp_path / "m.onnx"), path)
    edited(path, path, set_attribute("direction", 1))
    stock.attributes["direction"] = "reverse"
    assert_same_on_every_route(stock.save(tmp_path / "reverse.onnx"), path, stock.inputs(5, 2))
    assert "call_trtrnn_export_finalize" in str(parsed_by_tensorrt(path)[-1].get_error(0))
    trtrnn.export.finalize(path)
    assert parsed_by_tensorrt(path)[-1].num_errors == 0


@pytest.mark.parametrize("name", core().nodes)
def test_no_function_reads_an_attribute_in_a_subgraph(name):
    """TensorRT-RTX would read 0 there, and build a forward loop for a reverse layer."""
    op = core().nodes[name]
    case = make_case(
        "case",
        op,
        tuple(map(usual_value, op.attributes)),
        DType.FLOAT32,
        np.random.default_rng(0),
        5,
    )
    for function in as_model([case]).functions.values():
        inner = set(function.all_nodes()) - set(function)
        assert not [a for node in inner for a in node.attributes.values() if a.is_ref()]
