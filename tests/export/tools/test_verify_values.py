"""`trtrnn verify` where the usual made-up values, or the usual measure, would hide a fault."""

import numpy as np
import pytest

from tests.support.commands import refusal, report, trtrnn
from tests.support.text_models import write

CONSTANTS = {"zero": 0, "one": 1, "cap": 500, "last": [-1], "first": [0]}
X = "float[time, batch, 4] x"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pair(template, right, wrong, **weights):
    """Write the graph once with each text in place of FAULT, and return the two files."""
    return [
        write(f"{name}.onnx", template.replace("FAULT", text), **weights)
        for name, text in (("right", right), ("wrong", wrong))
    ]


def differing(*arguments):
    """Return the inputs at which an output differs."""
    checks = report("verify", *arguments, code=1)["checks"]
    return [check["inputs"] for check in checks if check["output"] and not check["ok"]]


def notes(*arguments):
    """Return what the report of files that agree says in brackets about the inputs."""
    labels = (check["inputs"] for check in report("verify", *arguments)["checks"])
    return [label.partition("(")[2][:-1] for label in labels if "(" in label]


@pytest.mark.parametrize(
    ("output", "last"),
    [("float[?, ?, 4]", "Tanh(b)"), ("int64[?, ?]", "ArgMax <axis = 2, keepdims = 0> (b)")],
)
def test_noise_that_gives_nan_is_made_positive(output, last):
    text = f"g (float[time, batch, 32] x) => ({output} y) {{ a = Log(x)  b = FAULT  y = {last} }}"
    right, wrong = pair(text, "MatMul(a, A)", "MatMul(a, B)", A=(32, 4), B=(32, 4))
    assert "x=7x3x32 (positive)" in differing(right, wrong)
    assert report("verify", right, right)["complete"]


def test_nan_in_only_one_file_is_a_mismatch():
    text = f"g ({X}) => (float[?, ?, 4] y) {{ a = FAULT(x)  y = Sqrt(a) }}"
    assert differing(*pair(text, "Abs", "Identity"))


ALWAYS_NAN = "a = Exp(x)  b = Neg(a)  y = Log(b)"


def test_comparing_only_nan_is_an_error():
    file = write("m.onnx", f"g ({X}) => (float[?, ?, 4] y) {{ {ALWAYS_NAN} }}")
    assert "nothing was compared, since every output is NaN" in refusal("verify", file, file)


def test_an_output_that_is_always_nan_is_no_agreement():
    file = write("m.onnx", f"g ({X}) => (float[?, ?, 4] y, float[?, ?, 4] a) {{ {ALWAYS_NAN} }}")
    found = report("verify", file, file)
    assert {check["output"] for check in found["checks"]} == {"a"}
    assert (found["complete"], list(found["unchecked_outputs"])) == (False, ["y"])
    assert found["skipped"][0] == {"inputs": "x=1x1x4", "reason": "output 'y' is NaN or infinite"}


def test_nan_that_marks_some_elements_leaves_the_rest_compared():
    text = f"g ({X}) => (float[?, ?, 4] y) {{ y = Add(x, marks) }}"
    file = write("m.onnx", text, marks=np.array([0, 0, np.nan, np.nan], "f"))
    found = report("verify", file, file)
    assert (len(found["checks"]), found["complete"], notes(file, file)) == (4, True, [])


ROWS = "shape = Shape(x)  rows = Gather(shape, one)  row = Range(zero, rows, one)  i = Sub(k, one)"
USES_OF_LENGTHS = {
    "pairs of indices": f"""{ROWS}  a = Unsqueeze(i, last)  b = Unsqueeze(row, last)
        both = Concat <axis = 1> (a, b)  y = GatherND(x, both)""",
    "flat index": f"""{ROWS}  a = Mul(i, rows)  b = Add(a, row)
        flat = Flatten <axis = 2> (x)  y = Gather(flat, b)""",
    "divisor": """a = Cast <to = 1> (k)  b = Unsqueeze(a, last)
        sum = ReduceSum <keepdims = 0> (x, first)  y = Div(sum, b)""",
}


@pytest.mark.parametrize("use", USES_OF_LENGTHS.values(), ids=USES_OF_LENGTHS)
def test_lengths_with_an_unknown_use_reach_the_number_of_steps(use):
    text = f"g ({X}, int64[batch] n) => (float[batch, 4] y) {{ k = FAULT  {use} }}"
    right, wrong = pair(text, "Identity(n)", "Min(n, cap)", **CONSTANTS)
    assert notes(right, right) == ["n up to 7", "n up to 1000"]
    assert differing(right, wrong) == ["x=1000x2x4 n=2 (n up to 1000)"]


def test_each_column_of_ids_reaches_the_end_of_its_own_table():
    text = """g (int64[time, batch, 2] w) => (float[time, batch, 4] y) {
        a = Gather <axis = 2> (w, zero)  b = Gather <axis = 2> (w, one)
        p = Gather(FAULT, a)  q = Gather(tags, b)  y = Add(p, q) }"""
    words = np.ones((50, 4), "f")
    tables = {"words": words, "changed": np.vstack([words[1:], -words[:1]]), "tags": (3, 4)}
    right, wrong = pair(text, "words", "changed", **tables, **CONSTANTS)
    assert set(notes(right, right)) == {"w[:, :, 0] up to 7", "w[:, :, 0] up to 49"}
    assert "w=7x3x2 (w[:, :, 0] up to 49)" in differing(right, wrong)


def test_ids_are_followed_into_gather_nd():
    text = """g (int64[time, batch] w) => (float[time, batch, 1] y)
        { a = Unsqueeze(w, last)  y = GatherND(table, a) }"""
    file = write("m.onnx", text, table=np.arange(50, dtype="f")[:, None], last=[-1])
    trtrnn("run", file, "-o", "out.npz")
    assert set(np.load("out.npz")["y"].flat) == set(range(50))


def test_a_mask_of_integers_stays_a_mask():
    text = f"""g ({X}, int64[time, batch] keep) => (float[time, batch, 4] y)
        {{ a = Cast <to = FAULT> (keep)  b = Cast <to = 1> (a)  c = Unsqueeze(b, last)
        y = Mul(x, c) }}"""
    assert notes(*pair(text, "7", "9", last=[-1])) == []


def test_an_integer_without_a_bound_stays_small_in_low_precision():
    text = f"g ({X}, int64 n) => (float[?, ?, 4] y) {{ a = Cast <to = 1> (n)  y = Add(x, a) }}"
    file = write("m.onnx", text)
    assert set(notes(file, file, "--tolerance", 0.03)) == {"n up to 7"}
    assert notes(file, file, "-i", "n=3") == []


def test_an_integer_that_sets_a_size_stays_small():
    text = f"g ({X}, int64[2] n) => (float[?, ?] y) {{ y = ConstantOfShape(n) }}"
    file = write("m.onnx", text)
    assert notes(file, file) == ["n up to 7", "n up to 64"]


def test_a_few_integers_may_differ_and_are_counted():
    text = "g (float[2000] x) => (bool[2000] y) { y = Less(x, FAULT) }"
    limits = np.full(2000, 9, "f")
    files = pair(text, "a", "b", a=limits, b=np.append(limits[1:], np.float32(-9)))
    assert "1 of 2000 differ" in trtrnn("verify", *files).stdout
    assert differing(*files, "--tolerance", 0)


def test_a_difference_in_a_tiny_output_is_no_agreement():
    text = f"g ({X}) => (float[?, ?, 4] y) {{ y = Mul(x, FAULT) }}"
    factors = {"a": np.float32(1e-6), "b": np.float32(-1e-6), "c": np.float32(1.00001e-6)}
    assert "agree within" in trtrnn("verify", *pair(text, "a", "c", **factors)).stdout
    text = trtrnn("verify", *pair(text, "a", "b", **factors)).stdout
    assert ("too small to tell" in text, "Not fully checked" in text) == (True, True)
