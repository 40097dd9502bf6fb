"""`bench`, `run` and `build` find sizes that a model accepts, and their hints can be pasted."""

import ast
import re
import subprocess
import sys

import onnx
import pytest

from tests.support.branching import BY_RATE, RANGES, branch, write
from tests.support.commands import refusal, report, trtrnn
from tests.support.engine import install_engine, write_model
from tests.support.gpu import Gpu
from trtrnn.export import build_engine

X = "float[time, batch, 2] x"
ROWS = "t = Transpose <perm = [1, 2, 0]> (x)\n"


def ints(name, *values):
    return f"{name} = Constant <value_ints = {list(values)}> ()\n"


def weight(name, *shape):
    return f"{ints(name + '_shape', *shape)} {name} = ConstantOfShape({name}_shape)\n"


def convolution(width):
    return f"{weight('w', 1, 2, width)} {ROWS} y = Conv(t, w)"


def frames(width):
    return f"{ints('to', 0, 0, -1, width)} {ROWS} y = Reshape(t, to)"


# Each case has the inputs, the nodes, the shape that bench gives x, and build's suggestion.
CASES = {
    "any size": (X, "y = Neg(x)", [128, 1, 2], {"time": (1, 128, 1024), "batch": (1, 8, 32)}),
    "least length": (X, convolution(5), [128, 1, 2], {"time": (5, 128, 1024)}),
    "long least length": (X, convolution(1040), [1280, 1, 2], {"time": (1040, 1280, 5120)}),
    "stride": (X, frames(7), [133, 1, 2], {"time": (7, 133, 931)}),
    "long stride": (X, frames(160), [160, 1, 2], {"time": (160, 160, 960)}),
    "odd frames": ("float[N, B, 2] x", frames(441), [441, 1, 2], {"N": (441, 441, 1764)}),
    "greatest length": (
        X,
        f"""{weight("table", 100, 1, 2)} {ints("zero", 0)} n = Shape <end = 1> (x)
        positions = Slice(table, zero, n, zero)\n y = Add(x, positions)""",
        [100, 1, 2],
        {"time": (1, 100, 100)},
    ),
    "state of one row": (
        f"{X}, float[1, 1, 2] h",
        "y = Concat <axis = 0> (h, x)",
        [128, 1, 2],
        {"time": (1, 128, 1024), "batch": 1},
    ),
    "state of three rows": (
        f"{X}, float[1, 3, 2] h",
        "y = Concat <axis = 0> (h, x)",
        [128, 3, 2],
        {"batch": 3},
    ),
    "features": (
        "float[time, batch, width] x",
        f"{weight('w', 6, 2)} y = MatMul(x, w)",
        [128, 1, 6],
        {"width": None},
    ),
    "unnamed": (
        "float[?, ?, 2] x",
        f"{weight('r', 1, 2, 2)} h = RNN <hidden_size = 2> (x, r, r)\n {frames(7)}",
        [133, 1, 2],
        {"x:0": (7, 133, 931), "x:1": (1, 8, 32)},
    ),
    "expression": (
        f'{X}, float["2*time + 1", batch, 2] m',
        "both = Concat <axis = 0> (x, x)\n"
        + f"{ints('one', 1)} {ints('end', 2**30)} {ints('zero', 0)}"
        + "rest = Slice(m, one, end, zero)\n y = Concat <axis = 2> (both, rest)",
        [128, 1, 2],
        {"time": (1, 128, 1024), "2*time + 1": None},
    ),
    "odd name": (
        """float["it's (T) $x=1", batch, 2] x""",
        convolution(5),
        [128, 1, 2],
        {"it's (T) $x=1": (5, 128, 1024)},
    ),
}


def model(tmp_path, inputs, nodes):
    return write_model(tmp_path / "m.onnx", f"g ({inputs}) => (float[] y) {{ {nodes} }}")


def pasted(text):
    """Return the arguments that a shell makes of the text."""
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {text}"], capture_output=True)
    return printed.stdout.decode().split("\0")[:-1]


@pytest.mark.parametrize("case", CASES)
def test_bench_finds_sizes_that_the_model_takes(tmp_path, case):
    inputs, nodes, shape, _ = CASES[case]
    assert report("bench", model(tmp_path, inputs, nodes), "--seconds", "0")["inputs"]["x"] == shape


@pytest.mark.parametrize("case", CASES)
def test_the_ranges_that_build_suggests_can_be_pasted_and_build(tmp_path, case):
    inputs, nodes, _, expected = CASES[case]
    line = refusal("build", path := model(tmp_path, inputs, nodes))
    options, shapes = re.fullmatch(
        r".* Add (.*) \(in Python, add (.*) to shapes\)\.", line
    ).groups()
    shapes = ast.literal_eval(shapes)
    assert {axis: shapes.get(axis) for axis in expected} == expected
    built = build_engine(path, tmp_path / "e", shapes=shapes).report
    assert report("build", path, *pasted(options))["profiles"] == built["profiles"]


@pytest.mark.parametrize("case", ["long least length", "greatest length"])
def test_run_makes_up_inputs_that_the_model_takes(tmp_path, case):
    inputs, nodes, shape, _ = CASES[case]
    result = trtrnn("run", model(tmp_path, inputs, nodes), "-o", tmp_path / "y.npz")
    assert "made up, as by -i x={}x{}x{}".format(*shape) in result.stderr


def test_verify_compares_whole_frames(tmp_path):
    path = model(tmp_path, *CASES["odd frames"][:2])
    found = report("verify", path, path)
    assert (found["ok"], found["skipped"]) == (True, [])


def test_bench_prints_a_scalar_by_its_value(tmp_path):
    path = model(tmp_path, f"{X}, int64 rate", "y = Neg(x)")
    printed = trtrnn("bench", path, "-i", "rate=16000", "--seconds", "0").stdout
    assert printed.startswith("x=128x1x2 rate=16000\n")


def test_a_suggested_range_follows_a_given_one_that_it_must_equal(tmp_path):
    path = model(tmp_path, f"{X}, float[steps, batch, 2] m", "y = Concat <axis = 2> (x, m)")
    assert "Add --shape steps=1:5:9 (" in refusal("build", path, *RANGES)


def test_a_range_that_the_model_refuses_gets_a_better_one(tmp_path):
    line = refusal("build", model(tmp_path, X, frames(7)), *RANGES)
    assert "refuses time=1 batch=1, and takes --shape time=7:133:931 --shape batch=1:8:32 " in line


def test_a_search_survives_sizes_at_which_a_stock_gru_aborts(tmp_path):
    nodes = f"""{ints("three", 3)} {ints("end", 2**30)} {ints("zero", 0)} {weight("w", 1, 6, 2)}
        rest = Slice(x, three, end, zero)\n y = GRU <hidden_size = 2> (rest, w, w)"""
    path = model(tmp_path, X, nodes)
    assert "Add --shape time=4:128:1024 " in refusal("build", path)
    line = refusal("bench", path, "--shape", "time=3")
    assert line.endswith("a GRU would get an empty sequence. It takes: --shape time=4")


def test_without_onnx_runtime_the_ranges_are_called_examples(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    line = refusal("build", model(tmp_path, X, frames(7)))
    assert re.search("Add --shape time=1:128:1024 --shape batch=1:8:32 .* only examples", line)


def test_the_constant_that_build_suggests_can_be_pasted(tmp_path):
    nodes = BY_RATE + branch("y", "is_wide", "y_ = Unsqueeze(x, second)", "y_ = Neg(x)")
    proto = onnx.load(path := write(tmp_path / "m.onnx", nodes))
    proto.graph.input[1].name = proto.graph.node[0].input[0] = "rate (Hz)"
    onnx.save(proto, path)
    options = pasted(re.search("Give (.*) or another", refusal("build", path, *RANGES))[1])
    assert report("build", path, *RANGES, *options)["constants"] == {"rate (Hz)": 16000}


def test_bench_keeps_a_given_size_and_says_which_would_do(tmp_path):
    inputs, nodes, *_ = CASES["odd name"]
    bench = "bench", model(tmp_path, inputs, nodes), "--seconds", "0"
    line = refusal(*bench, "--shape", "it's (T) $x=1=3")
    assert line.startswith("error: the model refuses x=3x1x2: ")
    assert report(*bench, *pasted(line.partition("It takes: ")[2]))["inputs"] == {"x": [5, 1, 2]}
    assert refusal(*bench, "-i", "x=3x1x2").endswith("by changing these: -i x=3x1x2")


def test_bench_keeps_to_an_engines_profiles(tmp_path, monkeypatch):
    ranges = [{"time": (1, 5, 9), "batch": (2, 3, 4)}, {"time": (10, 20, 30), "batch": (5, 6, 7)}]
    path = write_model(
        tmp_path / "m.onnx", f"g ({X}) => (float[time, batch, 2] y) {{ y = Neg(x) }}"
    )
    build_engine(path, engine := tmp_path / "e", shapes=ranges)
    install_engine(monkeypatch, Gpu(monkeypatch), path, ranges)
    bench = "bench", engine, "--seconds", "0"
    assert report(*bench, "--shape", "time=15")["inputs"] == {"x": [15, 6, 2]}
    assert report(*bench, "--shape", "batch=2")["inputs"] == {"x": [5, 2, 2]}
    assert refusal(*bench, "--shape", "batch=1").endswith("It takes: --shape batch=2")


@pytest.mark.parametrize("time", [5, (1, 5, 9)])
def test_an_engine_with_a_pinned_axis_is_timed_and_verified(tmp_path, monkeypatch, time):
    path, engine = model(tmp_path, X, "y = Neg(x)"), tmp_path / "e"
    build_engine(path, engine, shapes={"time": time, "batch": 2})
    inputs = f"float[{5 if time == 5 else 'time'}, 2, 2]"
    static = write_model(tmp_path / "s.onnx", f"g ({inputs} x) => ({inputs} y) {{ y = Neg(x) }}")
    install_engine(monkeypatch, Gpu(monkeypatch), static, [{"time": (1, 5, 9)}])
    bench = "bench", engine, "--seconds", "0"
    assert report(*bench, "--shape", "batch=2")["inputs"] == {"x": [5, 2, 2]}
    assert refusal(*bench, "--shape", "batch=3").endswith("It takes: --shape batch=2")
    assert report("verify", engine, path)["ok"]
    assert report("verify", path, engine)["ok"]
