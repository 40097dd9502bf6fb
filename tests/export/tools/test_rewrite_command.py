"""What `trtrnn rewrite` says about the recurrences that it leaves."""

import pytest

from tests.support.commands import report, trtrnn
from tests.support.stock import StockModel
from tests.support.text_models import write

PORTS = "g (float[time, 4] x, float[4] h) => (float[4] y)"
SCAN = """Scan <num_scan_inputs = 1, body = step (float[4] a, float[4] b) => (float[4] c)
    { p = MatMul(a, R)  c = Add(p, b) }> (h, x)"""
LEFT = {
    "scan": (f"{{ y = {SCAN} }}", "the Scan that computes 'y'", "over a cell in plain operators"),
    "loop": (
        """{ y = Loop(n, "", h) <body = step (int64 i, bool on, float[4] a) => (bool go, float[4] c)
            { go = Identity(on)  c = MatMul(a, R) }> }""",
        "the Loop that computes 'y'",
        "over a cell in plain operators",
    ),
    "in a function": (
        f"""{{ y = mine.Cell(x, h, R) }}
        <domain: "mine", opset_import: ["" : 18]> Cell (x, h, R) => (z) {{ z = {SCAN} }}""",
        "the Scan that computes 'z' in the function Cell",
        "over a cell in plain operators",
    ),
    "quantized": (
        "{ y = com.microsoft.DynamicQuantizeLSTM(x, R, R) }",
        "the DynamicQuantizeLSTM that computes 'y'",
        "quantized LSTM",
    ),
    "one step": (
        """{ a = MatMul(x, R)  b = MatMul(h, Q)  s = Add(a, b)  z = Sigmoid(s)  t = Tanh(s)
        d = Sub(h, t)  e = Mul(d, z)  y = Add(e, t) }""",
        "the Add that computes 'y'",
        "one GRU step",
    ),
    "unrolled": (
        "{ a = MatMul(h, R)  b = Tanh(a)  c = MatMul(b, R)  d = Tanh(c)  y = MatMul(d, R) }",
        "the MatMul that computes 'a'",
        "3 products with 'R'",
    ),
}


@pytest.mark.parametrize(("body", "name", "reason"), LEFT.values(), ids=LEFT)
def test_a_recurrence_that_stays_is_named_with_the_reason(tmp_path, body, name, reason):
    path = write(tmp_path / "a", PORTS + body, R=(4, 4), Q=(4, 4), n=3)
    command = "rewrite", path, "-o", tmp_path / "b"
    looked, line = trtrnn(*command).stdout.splitlines()
    assert "Looked for ONNX's LSTM, GRU and RNN nodes" in looked
    assert (line.startswith(f"Kept {name}, since"), reason in line) == (True, True)
    assert list(report(*command)["other_recurrences"]) == [name]


def test_a_weight_that_two_independent_products_share_is_no_recurrence(tmp_path):
    body = "{ a = MatMul(h, R)  b = Neg(h)  c = MatMul(b, R)  y = Add(a, c) }"
    path = write(tmp_path / "a", PORTS + body, R=(4, 4))
    assert "Nor was a Scan" in trtrnn("rewrite", path, "-o", path).stdout


def test_the_loops_of_a_rewritten_file_are_not_reported(tmp_path):
    path = StockModel("GRU").save(tmp_path / "a.onnx")
    assert report("rewrite", path, "-o", path)["other_recurrences"] == {}
    _, line = trtrnn("rewrite", path, "-o", path).stdout.splitlines()
    assert line == "The file already has 1 of trtrnn's nodes."
