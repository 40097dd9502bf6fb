"""Recurrences in branches and loops: rewriting never breaks a build, and says what it left."""

import onnx
import pytest

from tests.support.branching import (
    BRANCHED,
    BY_RATE,
    RANGES,
    SHAPES,
    X,
    assert_same_results,
    branch,
    gru,
    loop,
    parsed,  # noqa: F401
    write,
)
from tests.support.commands import report, trtrnn
from trtrnn.export import build_engine, rewrite
from trtrnn.export.runtime.tensorrt import attempts

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("ignore:node .* stays a standard node")

POSITIVE = "positive = Greater(rate, zero)\n"
LONG = "sizes = Shape(x)\n steps = Gather(sizes, zero)\n long = Greater(steps, three)\n"
STACKED = gru("p", "A") + "q = Squeeze(p, second)\n" + gru("y_", "C", "q")
SCAN = f"""xs = Unsqueeze(x, first)\n pair = Concat <axis = 0> (xs, xs)
    [frames] last = Scan (x, pair) <num_scan_inputs = 1, body = step ({X} state, {X} frame)
        => ({X} next) {{
            sum = Add(state, frame)\n {gru("result", "A", "sum")} next = Squeeze(result, second) }}>
    y = Unsqueeze(last, second)"""

# Each case has a graph's nodes, the names of those that become plugins, and the others' reasons.
CASES = {
    "branches": (BRANCHED, ["gru_A", "gru_B"], {}),
    "stacked": (
        BY_RATE + branch("y", "is_wide", STACKED, "y_ = Unsqueeze(x, second)"),
        ["gru_A", "gru_C"],
        {},
    ),
    "nested": (
        BY_RATE
        + POSITIVE
        + branch(
            "y",
            "positive",
            branch("y_", "is_wide", gru("y__", "A"), gru("y__", "B")),
            gru("y_", "C"),
        ),
        ["gru_A", "gru_B", "gru_C"],
        {},
    ),
    "after an encoder": (
        BY_RATE + branch("y", "is_wide", "e = Softmax(x)\n" + gru("y_", "A", "e"), gru("y_", "B")),
        ["gru_B"],
        {"gru_A": "inside node 'if_y' (If). Give --constant rate=16000"},
    ),
    "by length": (
        LONG + branch("y", "long", gru("y_", "A"), "y_ = Unsqueeze(x, second)"),
        [],
        {"gru_A": "inside node 'if_y' (If). A branch depends on the shape of 'x'"},
    ),
    "never taken": (branch("y", "yes", gru("y_", "A"), gru("y_", "B")), ["gru_A"], {}),
    "loop": (
        gru("p", "B")
        + "q = Squeeze(p, second)\n"
        + loop(gru("result", "A", "state")).replace("yes, x", "yes, q"),
        ["gru_B"],
        {"gru_A": "inside node 'rounds' (Loop)"},
    ),
    "branch in a loop": (
        BY_RATE
        + loop(
            branch("result", "is_wide", gru("result_", "A", "state"), gru("result_", "B", "state"))
        ),
        [],
        dict.fromkeys(["gru_A", "gru_B"], "inside node 'rounds' (Loop)"),
    ),
    "scan": (SCAN, [], {"gru_A": "inside node 'frames' (Scan)"}),
}


def assert_built_as(summary, plugins, reasons):
    assert sorted(summary.plugin_layers) == plugins
    standard = summary.report["standard_nodes"]
    assert sorted(standard) == sorted(summary.function_layers) == sorted(reasons)
    assert [name for name, reason in reasons.items() if reason not in standard[name]] == []


@pytest.mark.parametrize("case", CASES)
def test_a_recurrence_is_a_plugin_or_is_named_and_the_results_stay(case, tmp_path, parsed):
    nodes, plugins, reasons = CASES[case]
    path = write(tmp_path / "m.onnx", nodes)
    assert_built_as(
        build_engine(path, tmp_path / "e", shapes=SHAPES, rewrite=True), plugins, reasons
    )
    onnx.checker.check_model(parsed)
    for rate, time in ((16000, 5), (8000, 2), (0, 5)):
        assert_same_results(path, parsed, rate=rate, time=time)


@pytest.mark.parametrize("functions", [True, False], ids=["rewritten", "without functions"])
def test_a_file_that_already_has_our_nodes_in_branches_builds(tmp_path, parsed, functions):
    nodes, plugins, reasons = CASES["after an encoder"]
    rewrite(original := write(tmp_path / "m.onnx", nodes), path := tmp_path / "ours.onnx")
    model = onnx.load(path)
    if not functions:
        del model.functions[:]
    onnx.save(model, path, save_as_external_data=True, location="ours.data", size_threshold=100)
    with pytest.warns(UserWarning, match="'gru_A' stays a standard node: TensorRT refuses"):
        assert_built_as(build_engine(path, tmp_path / "e", shapes=SHAPES), plugins, reasons)
    for rate in (16000, 8000):
        assert_same_results(original, parsed, rate=rate)


@pytest.mark.parametrize("ours", [False, True], ids=["stock", "ours"])
def test_a_function_called_in_both_branches_gives_two_plugins(tmp_path, parsed, ours):
    function = f"""<domain: "mine", opset_import: ["" : 18]>
        Layer (x, W) => (y) {{ {gru("y", "W")} }}"""
    calls = branch("y", "is_wide", "y_ = mine.Layer(x, A)", "y_ = mine.Layer(x, B)")
    path = original = write(tmp_path / "m.onnx", BY_RATE + calls, functions=function)
    if ours:  # The function's body is replaced with a rewritten graph.
        rewrite(
            write(tmp_path / "body.onnx", gru("y", "W"), "float[1, 12, 4] W"),
            tmp_path / "body.onnx",
        )
        body, model = onnx.load(tmp_path / "body.onnx"), onnx.load(original)
        weights = [
            onnx.helper.make_node("Constant", [], [t.name], value=t) for t in body.graph.initializer
        ]
        nodes = [*weights, *body.graph.node]
        layer = onnx.helper.make_function(
            "mine", "Layer", ["x", "W"], ["y"], nodes, body.opset_import
        )
        model.functions[0].CopyFrom(layer)
        model.functions.extend(body.functions)
        model.opset_import.add(domain="ai.trtrnn", version=1)
        onnx.save(model, path := tmp_path / "ours.onnx")
    summary = build_engine(path, tmp_path / "e", shapes=SHAPES, rewrite=not ours)
    assert len(set(summary.plugin_layers)) == 2
    for rate in (16000, 8000):
        assert_same_results(original, parsed, rate=rate)


def test_an_index_that_is_valid_only_in_its_branch_stays_there(tmp_path, parsed):
    lookup = "row = Gather <axis = 1> (C, rate)\n shifted = Add(x, row)\n" + gru(
        "y_", "A", "shifted"
    )
    nodes = "small = Less(rate, three)\n" + branch("y", "small", lookup, gru("y_", "B"))
    path = write(tmp_path / "m.onnx", nodes)
    assert build_engine(path, tmp_path / "e", shapes=SHAPES, rewrite=True).plugin_layers == (
        "gru_B",
    )
    assert_same_results(path, parsed, rate=16000)


def test_the_summary_names_what_moved_and_what_is_no_plugin(tmp_path):
    path = write(tmp_path / "m.onnx", CASES["after an encoder"][0])
    text = trtrnn("build", path, *RANGES, "--rewrite").stdout
    assert (
        "Plugin layers: gru_B\n"
        "Moved out of their branches, and so run on every call: gru_B\n"
        "Built from standard operators: gru_A\n"
        "  gru_A: TensorRT refuses a plugin inside node 'if_y' (If). Give --constant rate=16000"
    ) in text
    stored = report("inspect", tmp_path / "m.engine")
    assert (stored["hoisted_layers"], list(stored["standard_nodes"])) == (["gru_B"], ["gru_A"])


def test_a_node_that_the_rewriter_keeps_is_in_the_summary(tmp_path):
    path = write(tmp_path / "m.onnx", gru("y", "A").replace("4>", "4, clip = 0.0>"))
    summary = report("build", path, *RANGES, "--rewrite")
    assert summary["standard_nodes"] == {"gru_A": "its clip is 0.0"}


def test_a_file_that_tensorrt_takes_only_with_stock_nodes_is_built_with_them(tmp_path, parsed):
    """TensorRT-RTX 1.7 fails on these nested branches once no loop feeds them."""
    inner = branch("y_", "is_wide", "y__ = Abs(p)", "y__ = Abs(q)")
    nodes = gru("p", "A") + gru("q", "B") + branch("y", "positive", inner, "y_ = Neg(p)")
    path = write(tmp_path / "m.onnx", BY_RATE + POSITIVE + nodes)
    summary = build_engine(path, tmp_path / "e", shapes=SHAPES, rewrite=True)
    assert (summary.plugin_layers, parsed.read_bytes()) == ((), path.read_bytes())
    assert sorted(reasons := summary.report["standard_nodes"]) == ["gru_A", "gru_B"]
    assert "cannot build the rewritten file" in reasons["gru_A"]


def test_a_file_that_cannot_be_rewritten_is_built_as_it_is(tmp_path, monkeypatch):
    def refuse(model):
        raise ValueError("ONNX cannot convert the file")

    monkeypatch.setattr(attempts, "rewrite_model", refuse)
    path = write(tmp_path / "m.onnx", gru("y", "A"))
    with pytest.warns(
        UserWarning, match="'gru_A' stays .* rewritten: ONNX cannot convert the file"
    ):
        assert build_engine(path, tmp_path / "e", shapes=SHAPES, rewrite=True).plugin_layers == ()


@pytest.mark.parametrize("case", ["after an encoder", "loop"])
def test_a_fallback_builds_for_one_row_of_any_length(case, tmp_path):
    nodes, plugins, reasons = CASES[case]
    rewrite(path := write(tmp_path / "m.onnx", nodes), path)
    summary = build_engine(path, tmp_path / "e", shapes={"time": (1, 8, 64), "batch": 1})
    assert_built_as(summary, plugins, reasons)
