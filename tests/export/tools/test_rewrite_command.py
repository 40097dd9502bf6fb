"""What `trtrnn rewrite` says about the recurrences that it leaves."""

import pytest

from tests.support.commands import report, trtrnn
from tests.support.stock import StockModel
from tests.support.text_models import write

PORTS = "g (float[time, 4] x, float[4] h) => (float[4] y)"
SCAN = """Scan <num_scan_inputs = 1, body = step (float[4] a, float[4] b) => (float[4] c)
    { p = Hardmax(a)  c = Add(p, b) }> (h, x)"""
LEFT = {
    "scan": (f"{{ y = {SCAN} }}", "the Scan that computes 'y'", "uses Hardmax"),
    "for a plugin": (
        f"""{{ y = mine.Cell <plugin_namespace = "mine"> (x, h) }}
        <domain: "mine", opset_import: ["" : 18]>
        Cell <plugin_namespace> (x, h) => (z) {{ z = {SCAN} }}""",
        "the Scan that computes 'z'",
        "in the function Cell",
    ),
    "foreign": (
        "{ y = com.microsoft.AttnLSTM(x, R, R) }",
        "the AttnLSTM that computes 'y'",
        "not one of ONNX's own",
    ),
    "unrolled": (
        "{ a = MatMul(h, R)  b = Tanh(a)  c = MatMul(b, R)  d = Tanh(c)  y = MatMul(d, R) }",
        "the MatMul that computes 'a'",
        "3 products with 'R'",
    ),
}


@pytest.mark.parametrize(("body", "name", "reason"), LEFT.values(), ids=LEFT)
def test_a_recurrence_that_stays_is_named_with_the_reason(tmp_path, body, name, reason):
    path = write(tmp_path / "a", PORTS + body, R=(4, 4))
    command = "rewrite", path, "-o", tmp_path / "b"
    count, line = trtrnn(*command).stdout.splitlines()
    assert count.endswith("with 0 of 1 recurrences replaced.")
    assert (line.startswith(f"Kept {name}, since"), reason in line) == (True, True)
    assert list(report(*command)["other_recurrences"]) == [name]


def test_a_weight_that_two_independent_products_share_is_no_recurrence(tmp_path):
    body = "{ a = MatMul(h, R)  b = Neg(h)  c = MatMul(b, R)  y = Add(a, c) }"
    path = write(tmp_path / "a", PORTS + body, R=(4, 4))
    assert "and found none" in trtrnn("rewrite", path, "-o", path).stdout


def test_the_loops_of_a_rewritten_file_are_not_reported(tmp_path):
    path = StockModel("GRU").save(tmp_path / "a.onnx")
    assert report("rewrite", path, "-o", path)["other_recurrences"] == {}
    _, line = trtrnn("rewrite", path, "-o", path).stdout.splitlines()
    assert line == "The file already has 1 of trtrnn's nodes."
