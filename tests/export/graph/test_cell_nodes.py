"""The nodes of a cell compute what the reference does with their program, on every route."""

import math
import re

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.docs.node_tables import PAGE
from tests.support.cell_files import CellFile, Scan
from tests.support.commands import refusal, report
from tests.support.commands import trtrnn as command
from tests.support.exporting import SIZES, custom_op_types, edited, operators_run, set_attribute
from tests.support.parser import parsed_by_tensorrt
from tests.support.plugin import recreated
from tests.support.programs import (
    apply,
    gated_unit,
    given,
    leaky_sum,
    lstm,
    number,
    product,
    random_program,
    selective_scan,
)
from trtrnn.cell.encoding import decode, encode
from trtrnn.cell.program import Matrix, Op, Program, View, instruction
from trtrnn.export import build_engine, finalize, load, register_ops, rewrite
from trtrnn.native import core

RANGES = {"time": (1, 3, 9), "batch": (1, 2, 4)}
SEVERAL = (
    Scan(lstm(3, 5)),
    Scan(gated_unit(4, 6), reverse=True, shared=False),
    Scan(selective_scan(3, 2)),
    Scan(lstm(3, 5)),
)


def assert_matches(file, path, sizes=((4, 3), (0, 2)), tolerance=1e-5, routes=(True, False)):
    onnx.checker.check_model(path, full_check=True)
    for native in routes:
        runner = load(path, native=native, threads=1)
        for size in sizes:
            found = runner.run(file.inputs(*size)).values()
            for actual, expected in zip(found, file.expected(*size), strict=True):
                assert actual.shape == expected.shape
                np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def finalized(file, folder):
    finalize(path := file.save(folder / "model.onnx"))
    return path


def with_outputs(x, *outputs, matrices=()):
    """Return a program that gives these functions of its sequence, and keeps its state."""
    h = given(1)
    return Program((x,), (h,), (), matrices, (h,), outputs)


def products_in_loops(path):
    nodes = (node for node in onnx.load(path).graph.node if node.op_type == "CellRecurrence")
    words = (a.ints for node in nodes for a in node.attribute if a.name == "program")
    return [len(decode(each).matrices) for each in words]


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_gives_the_references_results(tmp_path, seed):
    dtype, tolerance = [(np.float32, 1e-5), (np.float64, 1e-6), (np.float16, 2e-2)][seed % 3]
    file = CellFile(Scan(random_program(seed), bool(seed & 1), bool(seed & 2)), dtype=dtype)
    assert_matches(file, path := finalized(file, tmp_path), SIZES, tolerance, [False])
    rewrite(path, path)
    assert custom_op_types(path) == ["CellLayer" if dtype == np.float32 else "CellRecurrence"]
    assert_matches(file, path, tolerance=tolerance)


@pytest.mark.parametrize(
    ("view", "operators"),
    [
        ((0, 4, 6, 6, 1), set()),
        ((5, 1, 7, 0, 2), {"Slice"}),
        ((23, 1, 24, 0, -1), {"Slice"}),
        ((2, 4, 3, 6, 1), {"Slice"}),
        ((0, 6, 4, 1, 6), {"Transpose"}),
        ((3, 5, 4, 0, 1), {"Slice", "Expand"}),
        ((0, 5, 3, 1, 1), {"Gather"}),
        ((18, 4, 6, -6, 1), {"Gather"}),
    ],
)
def test_a_view_needs_a_gather_only_if_nothing_cheaper_says_it(tmp_path, view, operators):
    x, h = given(24), given(1)
    output = instruction(Op.JOIN, View(x, *view))
    file = CellFile(Scan(Program((x,), (h,), (), (), (apply(Op.ABS, h),), (output,))))
    assert_matches(file, path := finalized(file, tmp_path), routes=[False])
    [branch] = (node for node in onnx.load(path).functions[-1].node if node.op_type == "If")
    [scan] = (node for a in branch.attribute for node in a.g.node if node.op_type == "Scan")
    [body] = (a.g for a in scan.attribute if a.name == "body")
    assert {n.op_type for n in body.node} - {"Constant", "Reshape", "Abs", "Identity"} == operators


def test_the_fallbacks_numbers_are_exact_in_float64(tmp_path):
    numbers = [0.1, math.pi, -1e-30, 1e300, 5e-324, -math.inf, math.nan]
    file = CellFile(Scan(with_outputs(given(1), *map(number, numbers))), dtype=np.float64)
    y = load(finalized(file, tmp_path), native=False).run(file.inputs(1, 1))["y_0"]
    np.testing.assert_array_equal(y.ravel(), numbers)


def test_the_fallbacks_maximum_propagates_nan(tmp_path):
    x = given(20)
    file = CellFile(Scan(with_outputs(x, instruction(Op.MAX, x.whole()))))
    frames = np.where(np.eye(21, 20), np.nan, -np.inf).astype(np.float32)[None]
    y = load(finalized(file, tmp_path), native=False).run({"x_0": frames})["y_0"]
    np.testing.assert_array_equal(y.ravel(), [np.nan] * 20 + [-np.inf])


@pytest.mark.parametrize("axes", [("time", "batch"), (4, 3)], ids=str)
def test_several_cells_share_a_file(tmp_path, axes):
    file, sizes = CellFile(*SEVERAL), [(4, 3)] if axes == (4, 3) else [(4, 3), (0, 2)]
    finalize(path := file.save(tmp_path / "model.onnx", axes))
    assert_matches(file, path, sizes)
    rewrite(path, path)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["CellLayer"] * 4
    assert_matches(file, path, sizes)
    kinds = {"CellLayer", "CellRecurrence", "MatMul", "Transpose", "Slice", "Scan", "If"}
    assert operators_run(path, file.inputs(4, 3), native=True) & kinds == {"CellLayer"}
    on_a_gpu = operators_run(path, file.inputs(4, 3), native=True, device="cuda")
    assert on_a_gpu & kinds == {"CellRecurrence", "MatMul"}


def test_a_lower_precision_takes_the_products_out_of_the_loop(tmp_path):
    file = CellFile(Scan(gated_unit(4, 6)))
    rewrite(file.save(path := tmp_path / "model.onnx"), path, precision="fp16")
    assert products_in_loops(path) == [2]
    weights = [w for w in onnx.load(path).graph.initializer if math.prod(w.dims) > 6]
    assert [w.data_type for w in weights] == [onnx.TensorProto.FLOAT16] * 3
    assert_matches(file, path, tolerance=1e-2)


@pytest.mark.parametrize(("kind", "tolerance"), [("fp16", 1e-3), ("int8", 3e-2)])
def test_quantizing_narrows_each_cell_that_has_a_matrix(tmp_path, kind, tolerance):
    file = CellFile(Scan(gated_unit(4, 100)), Scan(leaky_sum(3)))
    done = rewrite(file.save(path := tmp_path / "model.onnx"), path, quantize=kind).quantization
    assert (done.layers, done.skipped) == (("cell_0",), {"cell_1": "its cell has no matrix"})
    weights, outputs = 4 * 200 + 2 * 100 * 100 + 100 * 4, 200 + 100 + 100 + 4
    assert done.bytes_after == (weights + 4 * outputs if kind == "int8" else 2 * weights + 4)
    assert_matches(file, path, tolerance=tolerance)


@pytest.mark.parametrize("transposed", [False, True])
def test_each_output_of_each_block_has_its_own_scale(tmp_path, transposed):
    x, matrix = given(6), Matrix(2, 3, 4, transposed)
    file = CellFile(Scan(with_outputs(x, product(x, matrix), matrices=(matrix,))))
    model = onnx.load(file.save(path := tmp_path / "model.onnx"))
    weight = np.logspace(-7, 0, 8, dtype=np.float32).reshape(2, 4, 1) * np.float32([1, -0.5, 0.25])
    stored = weight.swapaxes(1, 2) if transposed else weight
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(stored.ravel(), "weight_0"))
    onnx.save(model, path)
    rewrite(path, path, quantize="int8")
    for native in (True, False):
        y = load(path, native=native).run({"x_0": np.ones((1, 1, 6), np.float32)})["y_0"]
        np.testing.assert_allclose(y.ravel(), weight.sum(2).ravel(), rtol=2e-2)


@pytest.mark.parametrize(
    ("dtype", "native"), [(np.float32, True), (np.float32, False), (np.float16, True)]
)
def test_an_engine_has_a_plugin_or_a_loop_for_each_cell(tmp_path, dtype, native):
    h = given(2)
    reads_no_sequence = Program((given(1),), (h,), (), (), (apply(Op.TANH, h),), (h,))
    path = finalized(CellFile(*SEVERAL, Scan(reads_no_sequence), dtype=dtype), tmp_path)
    engine = build_engine(path, tmp_path / "engine", shapes=RANGES, native=native)
    layers = engine.plugin_layers if native else engine.function_layers
    assert sorted(layers) == [f"cell_{i}" for i in range(5)]


@pytest.mark.parametrize("form", ["int8", "without plugins"])
def test_tensorrts_own_parser_gives_each_node_its_own_cell(tmp_path, form):
    file, path = CellFile(*SEVERAL), tmp_path / "model.onnx"
    finalize(file.save(path, (4, 3)))
    if form == "int8":
        rewrite(path, path, quantize="int8", verify=False)
    else:
        model = onnx.load(path)
        for node in model.graph.node:
            set_attribute("plugin_namespace", None)(node)
        onnx.save(model, path)
    trt, builder, network, parser = parsed_by_tensorrt(path)
    assert parser.num_errors == 0, parser.get_error(0)
    kinds = [network.get_layer(i).type for i in range(network.num_layers)]
    assert kinds.count(trt.LayerType.PLUGIN_V3) == (4 if form == "int8" else 0)
    assert (trt.LayerType.RECURRENCE in kinds) == (form != "int8")
    shapes = [tuple(network.get_output(i).shape) for i in range(network.num_outputs)]
    assert shapes == [array.shape for array in file.expected(4, 3)]
    assert builder.build_serialized_network(network, builder.create_builder_config())


def running(op, count=1):
    """Return a program that applies an op to its state and its sequence, `count` times."""
    x, h = given(3), given(3)
    result = h
    for _ in range(count):
        result = apply(op, result, x)
    return Program((x,), (h,), (), (), (result,), (result,))


EDITS = {
    "an instruction": (Scan(running(Op.MUL)), "program", encode(running(Op.MUL))),
    "the length": (Scan(running(Op.ADD, 2)), "program", encode(running(Op.ADD, 2))),
    "the direction": (Scan(running(Op.ADD), reverse=True), "direction", 1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_node_never_runs_its_old_function(tmp_path, edit):
    scan, name, value = EDITS[edit]
    other = Scan(running(Op.MUL))
    rewrite(CellFile(Scan(running(Op.ADD)), other).save(path := tmp_path / "model.onnx"), path)
    edited(path, path, set_attribute(name, value))
    file = CellFile(scan, other)
    assert_matches(file, path, routes=[True])
    with pytest.raises((ValueError, RuntimeError), match="call_trtrnn_export_finalize"):
        load(path, native=False).run(file.inputs(4, 3))
    if edit == "an instruction":
        # No engine can run here, so ONNX Runtime runs the function that TensorRT would take.
        model = onnx.load(path)
        for function in [f for f in model.functions if f.name == "CellLayer"]:
            function.domain = "ai.trtrnn" if "tensorrt" in function.domain else "ai.trtrnn.tensorrt"
        onnx.save(model, swapped := tmp_path / "swapped.onnx")
        outputs = load(swapped, native=False).run(file.inputs(4, 3))
        assert np.isnan(outputs["h_0"]).all()
        assert np.isfinite(outputs["h_1"]).all()
    else:
        assert "call_trtrnn_export_finalize" in str(parsed_by_tensorrt(path)[-1].get_error(0))
    finalize(path)
    assert_matches(file, path, routes=[False])


@pytest.mark.parametrize(
    "use",
    [
        finalize,
        load,
        lambda path: rewrite(path, path),
        lambda path: build_engine(path, f"{path}.e"),
    ],
    ids=["finalize", "load", "rewrite", "build_engine"],
)
def test_a_damaged_program_is_refused_with_the_cores_message(tmp_path, use):
    path = CellFile(Scan(lstm(3, 5))).save(tmp_path / "model.onnx")
    edited(path, path, set_attribute("program", encode(lstm(3, 5))[:-1]))
    with pytest.raises(ValueError, match=r"node 'cell_0': CellRecurrence: .*program"):
        use(path)


def test_inspect_lists_a_programs_words_only_in_json(tmp_path):
    path, words = finalized(CellFile(Scan(lstm(3, 5))), tmp_path), encode(lstm(3, 5))
    [node] = report("inspect", path)["custom_nodes"]
    assert (node["attributes"], node["fallback"]) == ({"program": [*words], "direction": 0}, True)
    assert f"program=[{len(words)} numbers]" in command("inspect", path).output


def test_the_documented_program_computes_its_equation_and_inspect_lists_it(tmp_path):
    block = PAGE.read_text().partition("```text\n")[2].partition("```")[0]
    words = [
        int(word) for line in block.splitlines() for word in re.match("[0-9 ]*", line)[0].split()
    ]
    path = CellFile(Scan(decode(words), shared=False)).save(tmp_path / "model.onnx")
    edited(path, path, set_attribute("program", words))
    x, h = np.float32(np.random.default_rng(0).normal(size=(2, 1, 4)))
    y = load(path).run({"x_0": x[None], "h0_0": h})["y_0"]
    np.testing.assert_allclose(y[0], np.tanh(x + 0.5 * h), rtol=1e-5)

    lines = ["v0 = mul_add(state0, 0.5, x0): 4", "v1 = tanh(v0): 4", "next state0 = v1"]
    listing = "\n    ".join(["  inside the loop:", *lines])
    assert listing in command("inspect", path, "--programs").output
    assert lines[0] in report("inspect", path, "--programs")["custom_nodes"][0]["listing"]


@pytest.mark.parametrize(
    ("position", "word", "message"),
    [(0, 2, "its version is 2.*Upgrade trtrnn"), (-1, 999, "invalid at word .*got 999")],
    ids=["too new", "corrupt"],
)
def test_every_host_and_command_says_what_is_wrong_with_a_program(
    tmp_path, position, word, message
):
    path, words = finalized(CellFile(Scan(lstm(3, 5))), tmp_path), list(encode(lstm(3, 5)))
    words[position] = word
    edited(path, path, set_attribute("program", words))
    for name in ("inspect", "verify", "bench"):
        assert re.search(message, refusal(name, path)), name
    for name in ("run", "rewrite", "build", "triton"):
        assert re.search(message, refusal(name, path, "-o", tmp_path / "result")), name
    register_ops(options := onnxruntime.SessionOptions())
    with pytest.raises(Exception, match=message):
        onnxruntime.InferenceSession(path, options)
    with pytest.raises(ValueError, match=message):
        recreated(core().ops["CellRecurrence"], (tuple(words), 0))
    with pytest.raises(Exception, match="call_trtrnn_export_finalize"):
        onnxruntime.InferenceSession(path).run(None, {"x_0": np.ones((2, 1, 3), np.float32)})
