"""`trtrnn verify` on files with planted faults, and the inputs that the commands make up."""

import shlex

import numpy as np
import onnx
import pytest

from tests.support.commands import refusal, report, trtrnn
from tests.support.text_models import GRU, LSTM, write


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_tells_apart(template, right, wrong, **weights):
    """Check that the file with `right` for FAULT agrees with itself, and not with `wrong`."""
    write("right.onnx", template.replace("FAULT", right), **weights)
    write("wrong.onnx", template.replace("FAULT", wrong), **weights)
    assert "agree within" in trtrnn("verify", "right.onnx", "right.onnx").stdout
    checks = report("verify", "right.onnx", "wrong.onnx", code=1)["checks"]
    assert any(not check["ok"] and check["output"] for check in checks)


def run(*arguments):
    trtrnn("run", *arguments, "-o", "out.npz")
    return dict(np.load("out.npz"))


def sizes_of(found):
    return list(dict.fromkeys(check["inputs"] for check in found["checks"]))


LAYER = 'GRU <hidden_size = 4, direction = "reverse"> (x, W, R, "", n)'
USES_OF_LENGTHS = {
    "cast": f"n = Cast <to = 6> (few)  y = {LAYER}",
    "reshaped and less one": f"""a = Unsqueeze(few, axes)  b = Reshape(a, flat)  c = Sub(b, one)
        n = Cast <to = 6> (c)  y = {LAYER}""",
    "in a branch": f"""y = If(yes) <
        then_branch = a () => (float[time, 1, batch, 4] p)
            {{ n = Cast <to = 6> (few)  p = {LAYER} }},
        else_branch = b () => (float[time, 1, batch, 4] q) {{ q = Unsqueeze(x, axes) }}>""",
    "in a function": "y = mine.Layer(x, W, R, few)",
    "as a mask": """shape = Shape(x)  steps = Gather(shape, zero)  all = Range(zero, steps, one)
        column = Unsqueeze(all, axes)  on = Less(column, few)  mask = Cast <to = 1> (on)
        wide = Unsqueeze(mask, flat)  kept = Mul(x, wide)  y = Unsqueeze(kept, axes)""",
}


@pytest.mark.parametrize("use", USES_OF_LENGTHS.values(), ids=USES_OF_LENGTHS)
def test_lengths_are_found_whatever_their_name(use):
    text = f"""g (float[time, batch, 4] x, int64[batch] counts) => (float[time, 1, batch, 4] y)
        {{ few = FAULT  {use} }}
        <domain: "mine", opset_import: ["" : 18]>
        Layer (x, W, R, wide) => (y) {{ n = Cast <to = 6> (wide)  y = {LAYER} }}"""
    constants = {"zero": 0, "one": 1, "cap": 500, "axes": [1], "flat": [-1], "yes": True}
    assert_tells_apart(text, "Identity(counts)", "Min(counts, cap)", **GRU, **constants)


def test_a_file_that_ignores_the_lengths_of_a_single_row_is_caught():
    text = "g (float[time, 1, 4] x, int32[1] n) => (float[time, 1, 1, 4] y) { y = FAULT }"
    assert_tells_apart(text, LAYER, LAYER.replace(', "", n', ""), **GRU)
    trtrnn("verify", "wrong.onnx", "right.onnx", code=1)


def test_lengths_are_found_behind_trtrnns_nodes():
    text = (
        "g (float[t, b, 4] x, int32[b] k) => (float[t, 1, b, 4] y, int32[b] n) {{ n = {}  y = {} }}"
    )
    trtrnn("rewrite", write("a.onnx", text.format("Identity(k)", LAYER), **GRU), "-o", "b.onnx")
    lengths = run("b.onnx", "-i", "x=50x4x4", "-i", "k=4")["n"]
    assert (lengths.max(), len(set(lengths)), lengths.min() > 0) == (50, 4, True)


@pytest.mark.parametrize("row", [2, 2500, 4999])
def test_ids_reach_every_row_of_their_table(row):
    text = """g (int32[time, batch] words) => (float[time, batch, 2] y)
        { wide = Cast <to = 7> (words)  y = Gather(FAULT, wide) }"""
    table = np.ones((5000, 2), "f")
    changed = np.where(np.arange(5000)[:, None] == row, 2 * table, table)
    assert_tells_apart(text, "table", "changed", table=table, changed=changed)


BRANCHED = """g (float[time, batch, 4] x, INPUT) => (float[time, 1, batch, 4] y) {
    CONDITION
    y = If(on) <
        then_branch = a () => (float[?, 1, ?, 4] p) { p = GRU <hidden_size = 4> (x, W, THEN) },
        else_branch = b () => (float[?, 1, ?, 4] q) { q = GRU <hidden_size = 4> (x, W, ELSE) }>
}"""
CONDITIONS = {
    "equal": ("int64 rate", "on = Equal(rate, k)", 16000),
    "computed": ("int32[1] n", "a = Cast <to = 7> (n)  b = Div(a, k)  on = Greater(b, k)", 50),
    "float": ("float gain", "on = Less(k, gain)", np.float32(37.5)),
    "flag": ("bool flag", "on = Not(flag)", 0),
    "two inputs": ("int64 a, int64 b", "c = Equal(a, k)  d = Less(k, b)  on = And(c, d)", 9),
    "size": ("float unused", "s = Shape <end = 1> (x)  on = Equal(s, k)", 333),
}


def branched(inputs, condition, then="R", otherwise="R"):
    text = BRANCHED.replace("INPUT", inputs).replace("CONDITION", condition)
    return text.replace("THEN", then).replace("ELSE", otherwise)


@pytest.mark.parametrize(("inputs", "condition", "k"), CONDITIONS.values(), ids=CONDITIONS)
def test_a_fault_in_either_branch_is_caught(inputs, condition, k):
    assert_tells_apart(branched(inputs, condition, then="FAULT"), "R", "W", **GRU, k=k)
    write("wrong.onnx", branched(inputs, condition, otherwise="W"), **GRU, k=k)
    assert "DIFFERS" in trtrnn("verify", "right.onnx", "wrong.onnx", code=1).stdout


def test_a_branch_that_never_ran_is_named_and_is_no_agreement():
    condition = "a = Sin(x)  b = ReduceMax <keepdims = 0> (a)  on = Greater(b, k)"
    write("m.onnx", branched("int64 rate", condition), **GRU, k=np.float32(2))
    text = trtrnn("verify", "m.onnx", "m.onnx").stdout
    assert ("agree" in text, "Not fully checked" in text) == (False, True)
    found = report("verify", "m.onnx", "m.onnx")
    [part] = found["never_ran"]["m.onnx"]
    assert (found["complete"], "GRU that computes 'p'" in part) == (False, True)


def test_a_given_scalar_picks_its_branch():
    for name, weight in (("a.onnx", "R"), ("b.onnx", "W")):
        write(name, branched("int64 rate", "on = Equal(rate, k)", weight), **GRU, k=16000)
    found = report("verify", "a.onnx", "b.onnx", "-i", "rate=16000", code=1)
    assert all(label.endswith("rate=16000") for label in sizes_of(found))
    found = report("verify", "a.onnx", "b.onnx", "-i", "rate=8000")
    assert (found["ok"], found["complete"]) == (True, False)


def test_both_branches_of_a_rewritten_file_are_compared_with_the_fallback():
    write("a.onnx", branched("int64 rate", "on = Equal(rate, k)"), **GRU, k=16000)
    trtrnn("rewrite", "a.onnx", "-o", "b.onnx")
    found = report("verify", "b.onnx")
    assert found["complete"]
    assert len({label.split()[1] for label in sizes_of(found)}) > 1


@pytest.mark.parametrize("shape", ["time, batch, 4", "?, 2, 4"])
def test_a_fault_that_shows_only_in_a_long_sequence_is_caught(shape):
    text = f"""g (float[{shape}] x) => (float[?, ?, 4] y)
        {{ a = Slice(x, start, end)  y = FAULT(a) }}"""
    assert_tells_apart(text, "Abs", "Neg", start=[999], end=[2000])


def test_sizes_that_the_reference_refuses_are_skipped():
    text = """g (float[time, batch, 4] x, float[1, 1, 4] h) => (float[time, 1, batch, 4] y)
        { y = GRU <hidden_size = 4> (x, W, R, "", "", h) }"""
    trtrnn("rewrite", write("stock.onnx", text, **GRU), "-o", "ours.onnx")
    for files in (("ours.onnx", "stock.onnx"), ("stock.onnx", "ours.onnx")):
        found = report("verify", *files)
        assert [s.split()[0] for s in sizes_of(found)] == [f"x={n}x1x4" for n in (1, 7, 200, 1000)]
        assert found["skipped"][0]["inputs"].startswith("x=7x3x4")


def test_a_size_that_only_the_other_file_refuses_is_a_mismatch():
    text = "g (float[time, batch, 4] x) => (float[time, batch, 4] y) { y = Reshape(x, shape) }"
    write("free.onnx", text, shape=[0, 0, 4])
    write("frozen.onnx", text, shape=[0, 1, 4])
    assert "only the first runs" in trtrnn("verify", "free.onnx", "frozen.onnx", code=1).stdout


def test_a_model_with_a_least_length_is_compared_above_it():
    text = """g (float[batch, 4, time] x) => (float[n, 1, batch, 4] y) {
        a = Conv(x, K)  b = Transpose <perm = [2, 0, 1]> (a)
        y = GRU <hidden_size = 4> (b, W, FAULT) }"""
    assert_tells_apart(text, "R", "W", **GRU, K=(4, 4, 400))


def test_a_sequence_that_becomes_empty_does_not_abort_the_process():
    text = """g (float[time, batch, 4] x) => (float[n, 1, batch, 4] y)
        { a = Slice(x, start, end)  y = GRU <hidden_size = 4> (a, W, R) }"""
    write("m.onnx", text, **GRU, start=[3], end=[9999])
    assert "empty sequence" in report("verify", "m.onnx", "m.onnx")["skipped"][0]["reason"]


def test_comparing_nothing_is_an_error_whose_hint_can_be_pasted():
    text = "g (float[time] x, int64 rate) => (float[977] y) { y = Reshape(x, shape) }"
    write("m.onnx", text, shape=[977])
    output = trtrnn("verify", "m.onnx", "m.onnx", code=2).output
    assert "refuses all inputs that were made up" in output
    hint = shlex.split(output.rpartition(": ")[2].replace("x=7", "x=977"))
    assert sizes_of(report("verify", "m.onnx", "m.onnx", *hint))[0].startswith("x=977 ")
    assert "the given inputs" in trtrnn("verify", "m.onnx", "m.onnx", "-i", "x=5", code=2).output


SCALARS = """g (int64 i, float f, bool b, int32[1] one, float[n] v)
    => (int64 i2, float f2, bool b2, int32[1] one2, float[n] v2)
    { i2 = Neg(i)  f2 = Neg(f)  b2 = Not(b)  one2 = Neg(one)  v2 = Neg(v) }"""


def options(**changes):
    values = {"i": "16000", "f": "0.5", "b": "true", "one": "7", "v": "3"} | changes
    return [f"--input={name}={value}" for name, value in values.items()]


def test_a_number_is_the_value_of_a_scalar_and_the_shape_of_a_vector():
    write("m.onnx", SCALARS)
    *scalars, vector = run("m.onnx", *options()).values()
    assert ([a.tolist() for a in scalars], vector.shape) == ([-16000, -0.5, False, [-7]], (3,))
    *scalars, _ = run("m.onnx", *options(i="-3", f="2", b="0", one="0")).values()
    assert [a.tolist() for a in scalars] == [3, -2, True, [0]]
    assert report("bench", "m.onnx", *options(), "--seconds", 0)["inputs"]["i"] == []


@pytest.mark.parametrize("change", [{"i": "1.5"}, {"b": "2"}, {"one": str(2**31)}, {"f": "1e99"}])
def test_a_scalar_that_does_not_fit_is_refused(change):
    message = refusal("run", write("m.onnx", SCALARS), *options(**change), "-o", "out.npz")
    assert f"input {next(iter(change))!r} must be" in message


def test_an_axis_that_is_neither_time_nor_batch_has_its_recorded_size():
    text = """g (float[time, batch, width] x) => (float[time, batch, 2, 3] y)
        { y = Reshape(x, shape) }"""
    write("m.onnx", text, {"trtrnn.example_sizes": '{"width": 6}'}, shape=[0, 0, 2, 3])
    found = report("verify", "m.onnx", "m.onnx")
    assert sizes_of(found) == ["x=1x1x6", "x=7x3x6", "x=200x2x6", "x=1000x2x6"]
    assert run("m.onnx")["y"].shape == (128, 1, 2, 3)


def test_axes_without_names_are_told_by_the_layer():
    text = """g (float[?, ?, ?] x, float[?, ?, ?] h) => (float[?, ?, ?, ?] y) {
        a = Transpose <perm = [1, 0, 2]> (x)  y = LSTM <hidden_size = 4> (a, W, R, "", "", h) }"""
    found = report("verify", write("m.onnx", text, **LSTM), "m.onnx")
    assert (sizes_of(found)[1], found["skipped"]) == ("x=3x7x4 h=1x3x4", [])


def test_axes_with_generated_names_are_told_by_their_places():
    text = f"""g (float[s0, s1, 4] x, float[s2, s3] mask, int32[lens_dynamic_axes_1] k)
        => (float[?, ?, ?, ?] y, float[?, ?, ?] z) {{ n = Min(k, k)  y = {LAYER}
        wide = Unsqueeze(mask, last)  z = Mul(x, wide) }}"""
    found = report("verify", write("m.onnx", text, **GRU, last=[2]), "m.onnx")
    assert (sizes_of(found)[1], found["skipped"]) == ("x=7x3x4 mask=7x3 k=3", [])


@pytest.mark.parametrize("command", ["inspect", "verify", "run -o o", "rewrite -o o", "build -o o"])
def test_a_weight_that_does_not_fit_its_shape_is_named(command):
    text = "g (float[1, 1, 4] x) => (float[1, 1, 1, 4] y) { y = GRU <hidden_size = 4> (x, W, R) }"
    model = onnx.load(write("m.onnx", text, **GRU))
    model.graph.initializer[1].raw_data = bytes(12)
    onnx.save(model, "m.onnx")
    message = refusal(*command.split(), "m.onnx")
    assert (
        "m.onnx is damaged: its tensor 'R' has 12 bytes, and float (1, 12, 4) needs 192" in message
    )


def test_an_array_that_does_not_fit_its_shape_is_named(tmp_path):
    np.save("v.npy", np.ones(9, "f"))
    (tmp_path / "v.npy").write_bytes((tmp_path / "v.npy").read_bytes()[:-4])
    message = refusal("run", write("m.onnx", SCALARS), *options(v="v.npy"), "-o", "out.npz")
    assert (
        "v.npy is not a .npy or .npz file of numbers, or is cut short: cannot read 'v'" in message
    )
