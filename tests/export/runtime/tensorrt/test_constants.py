"""Fixing inputs with --constant, and folding the branches that are decided before a run."""

import numpy as np
import onnx
import pytest

from tests.support.branching import (
    BRANCHED,
    BY_RATE,
    RANGES,
    SHAPES,
    assert_same_results,
    branch,
    gru,
    loop,
    parsed,  # noqa: F401
    write,
)
from tests.support.commands import refusal, report, trtrnn
from tests.support.engine import install_engine, write_model
from tests.support.gpu import Gpu
from trtrnn.export import build_engine, rewrite
from trtrnn.export.runtime.tensorrt.record import as_name, read_record

# ruff: noqa: F811
CHOICE = branch("y", "chosen", gru("y_", "A"), gru("y_", "B"))


def ops_in(path):
    return {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize(
    ("inputs", "condition", "text", "value", "layer"),
    [
        ("int64 k", "Equal(k, wide)", "16000", 16000, "gru_A"),
        ("int64 k", "Equal(k, wide)", "8e3", 8000, "gru_B"),
        ("bool[1] k", "Not(k)", "True", [True], "gru_B"),
        ("float k", "Cast <to = 7> (k)\n chosen = Less(c, one)", "0.5", np.float32(0.5), "gru_A"),
        ("int64[n] k", "Gather(k, one)\n chosen = Less(c, zero)", "1,-2", [1, -2], "gru_A"),
    ],
)
def test_the_input_goes_and_the_surviving_branch_has_the_plugin(
    tmp_path, parsed, inputs, condition, text, value, layer
):
    first = "c" if "chosen" in condition else "chosen"
    path = write(tmp_path / "m.onnx", f"{first} = {condition}\n{CHOICE}", inputs)
    summary = report("build", path, *RANGES, "--rewrite", "--constant", f"k={text}")
    assert [tensor["name"] for tensor in summary["inputs"]] == ["x"]
    assert (summary["plugin_layers"], summary["hoisted_layers"]) == ([layer], [])
    assert summary["constants"] == {"k": value}
    assert "If" not in ops_in(parsed)
    assert_same_results(path, parsed, k=value)


def test_a_constant_folds_without_rewriting_and_inside_a_loop(tmp_path, parsed):
    choice = branch("result", "is_wide", gru("result_", "A", "state"), gru("result_", "B", "state"))
    path = write(tmp_path / "m.onnx", BY_RATE + loop(choice))
    assert (
        "Constants: rate=8000\n" in trtrnn("build", path, *RANGES, "--constant", "rate=8000").stdout
    )
    assert (b"gru_A" in parsed.read_bytes(), b"gru_B" in parsed.read_bytes()) == (False, True)
    assert_same_results(path, parsed, rate=8000)


def test_a_branch_in_a_function_is_folded_and_external_weights_follow(tmp_path, parsed):
    function = f"""<domain: "mine", opset_import: ["" : 18]>
        Choose (x, rate, wide, A, B) => (y) {{ {BRANCHED} }}"""
    path = write(tmp_path / "m.onnx", "y = mine.Choose(x, rate, wide, A, B)", functions=function)
    apart = {"save_as_external_data": True, "location": "m.data", "size_threshold": 100}
    onnx.save(onnx.load(path), path, **apart)
    summary = build_engine(path, tmp_path / "e", shapes=SHAPES, constants={"rate": 1}, rewrite=True)
    assert (len(summary.plugin_layers), summary.report["hoisted_layers"]) == (1, [])
    assert_same_results(path, parsed, rate=1)


# This is how PyTorch exports `squeeze` of an axis of unknown size, followed by a test of the rank.
SQUEEZING = (
    "sizes = Shape(p)\n size = Gather(sizes, one)\n single = Equal(size, one)\n"
    + branch("q", "single", "q_ = Squeeze(p, second)", "q_ = Identity(p)")
    + "axes = Shape(q)\n rank = Size(axes)\n chosen = Equal(rank, three)\n"
    + branch("y", "chosen", gru("y_", "B", "q"), "y_ = Identity(q)")
)


@pytest.mark.parametrize("ours", [False, True], ids=["stock", "ours"])
def test_branches_on_a_static_axis_and_on_a_rank_are_folded(tmp_path, parsed, ours):
    path = original = write(tmp_path / "m.onnx", gru("raw", "A") + "p = Neg(raw)\n" + SQUEEZING)
    if ours:
        rewrite(original, path := tmp_path / "ours.onnx")
    summary = build_engine(path, tmp_path / "e", shapes=SHAPES, rewrite=not ours)
    assert (summary.plugin_layers, "If" in ops_in(parsed)) == (("gru_A", "gru_B"), False)
    assert_same_results(original, parsed, rate=0)


def test_the_shapes_of_our_nodes_decide_branches_without_their_functions(tmp_path, parsed):
    path = write(tmp_path / "m.onnx", gru("raw", "A") + "p = Neg(raw)\n" + SQUEEZING)
    rewrite(path, path)
    model = onnx.load(path)
    del model.functions[:], model.graph.value_info[:]
    onnx.save(model, path)
    summary = build_engine(path, tmp_path / "e", shapes=SHAPES)
    assert (summary.plugin_layers, "If" in ops_in(parsed)) == (("gru_A", "gru_B"), False)


@pytest.mark.filterwarnings("ignore:node .* stays a standard node")
@pytest.mark.parametrize(
    ("times", "layers"), [([2], ("gru_B",)), ([5], ("gru_A",)), ([2, 5], ()), ([(2, 2, 5)], ())]
)
def test_only_an_axis_with_one_size_in_all_profiles_decides(tmp_path, parsed, times, layers):
    test = "n = Neg(x)\n sizes = Shape(n)\n steps = Gather(sizes, zero)\n"
    path = write(tmp_path / "m.onnx", test + "chosen = Greater(steps, three)\n" + CHOICE, "")
    # The file declares the shape that it was traced with, which must not decide the branch.
    model = onnx.load(path)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("n", 1, [1, 2, 4]))
    onnx.save(model, traced := tmp_path / "traced.onnx")
    shapes = [SHAPES | {"time": time} for time in times]
    assert build_engine(traced, tmp_path / "e", shapes=shapes, rewrite=True).plugin_layers == layers
    if layers:
        assert_same_results(path, parsed, time=times[0])


def test_nodes_out_of_order_are_folded_too(tmp_path):
    path = write(tmp_path / "m.onnx", CHOICE + "chosen = Equal(rate, wide)")
    summary = build_engine(path, tmp_path / "e", shapes=SHAPES, constants={"rate": 1}, rewrite=True)
    assert summary.plugin_layers == ("gru_B",)


def test_a_file_that_tensorrt_refuses_is_tried_again_without_its_dead_branches(tmp_path, parsed):
    nodes = "chosen = Less(one, three)\n" + branch("y", "chosen", gru("y_", "A"), "y_ = Det(x)")
    path = write(tmp_path / "m.onnx", nodes, "")
    build_engine(path, tmp_path / "e", shapes=SHAPES)
    assert "GRU" in ops_in(parsed)


def test_an_input_whose_values_are_a_shape_builds_as_a_constant_from_a_file(tmp_path):
    text = "g (float[6] x, int64[2] to) => (float[a, b] y) { y = Reshape(x, to) }"
    path = write_model(tmp_path / "m.onnx", text)
    assert "Fix it with --constant to=VALUE" in refusal("build", path)
    np.save(tmp_path / "to.npy", np.array([2, 3], ">i4"))
    [output] = report("build", path, "--constant", f"to={tmp_path}/to.npy")["outputs"]
    assert output["shape"] == [2, 3]


def test_a_constant_fixes_its_named_axes(tmp_path):
    text = "g (float[batch, 3] x, float[batch, 1] k) => (float[batch, 3] y) { y = Mul(x, k) }"
    path = write_model(tmp_path / "m.onnx", text)
    [profile] = report("build", path, "--constant", "k=[[1], [2]]")["profiles"]
    assert profile == {"x": dict.fromkeys(["min", "opt", "max"], [2, 3])}  # noqa: RUF024
    line = refusal("build", path, "--constant", "k=2", "--shape", "batch=1:2:4")
    assert "axis 'batch' the range (1, 1, 1), as the constant 'k' does, got (1, 2, 4)" in line


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("sr=1", "must be one of the inputs ['x', 'rate', 'on', 'gain', 'pair'], got 'sr'"),
        ("rate", "--constant must be NAME=VALUE, as in sr=16000, got 'rate'"),
        ("=1", "--constant must be NAME=VALUE"),
        ("rate=16k", "'rate' must be a number such as 16000 or 0.5, true or false, a list"),
        ('rate="1"', "'rate' must be a number or an array of int32, got '1'"),
        ("rate=null", "'rate' must be a number or an array of int32, got None"),
        ("rate=1.5", "'rate' must be int32, whole and from -2147483648 to 2147483647, got 1.5"),
        ("rate=2147483648", "whole and from -2147483648 to 2147483647, got 2147483648"),
        (f"rate={10**30}", "'rate' is out of the range of int32"),
        ("gain=1e6", "'gain' is out of the range of float16, got 1000000.0"),
        ("gain=1e999", "'gain' must be a number such as"),
        ("on=2", "'on' must be true or false, got 2"),
        ("rate=1,2", "'rate' must have the shape (), got (2)"),
        ("pair=1", "'pair' must have the shape (2), got ()"),
        ("pair=[[1],2]", "'pair' must have rows of one length"),
        ("pair=missing.npy", "missing.npy does not exist"),
        ("pair=notes.npy", "notes.npy is not a .npy file of numbers"),
        ("rate=1 --constant rate=1", "the constant 'rate' is given twice"),
        ("pair=1,2 --optShapes=pair:2", "input 'pair' has both a constant and a range"),
    ],
)
def test_a_bad_constant_gets_one_line_and_no_engine(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.npy").write_text("my notes")
    inputs = "int32 rate, bool on, float16[1] gain, float[2] pair"
    path = write(tmp_path / "m.onnx", gru("y", "A"), inputs)
    assert message in refusal("build", path, *RANGES, "--constant", *options.split())
    assert not (tmp_path / "m.engine").exists()


def test_constants_must_be_a_dict(tmp_path):
    with pytest.raises(TypeError, match="constants must be a dict"):
        build_engine(write(tmp_path / "m.onnx", BRANCHED), tmp_path / "e", constants=["rate=1"])


def test_a_record_from_before_constants_is_still_read(tmp_path):
    engine = tmp_path / "old.engine"
    record = {
        **{"backend": "tensorrt", "version": "10.8", "compute_capabilities": [], "plugins": []},
        **{"inputs": [], "outputs": [], "profiles": []},
        **{"plugin_layers": ["gru_0"], "function_layers": ["delay"]},
    }
    engine.write_bytes(b"ftrt" + bytes(32) + as_name(record).encode())
    assert read_record(engine) == record
    text = trtrnn("inspect", engine).stdout
    assert "Plugin layers: gru_0\nBuilt from standard operators: delay\nLoading" in text


def test_verify_gives_the_file_the_constants_of_the_engine(tmp_path, parsed, monkeypatch):
    source, engine = write(tmp_path / "m.onnx", BRANCHED), tmp_path / "m.engine"
    build_engine(source, engine, shapes=SHAPES, constants={"rate": 16000}, rewrite=True)
    install_engine(monkeypatch, Gpu(monkeypatch), parsed, [SHAPES])
    assert report("verify", engine, source)["ok"]
    assert report("verify", source, engine)["ok"]
    np.save(tmp_path / "other.npy", 8000)
    trtrnn("verify", engine, source, "-i", f"rate={tmp_path / 'other.npy'}", code=1)
