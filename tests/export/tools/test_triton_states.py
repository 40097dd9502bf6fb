"""Pairing a stream's states by the data flow, where the names say nothing or mislead."""

import pytest

from tests.support.commands import refusal, report, trtrnn
from tests.support.text_models import GRU, LSTM, write
from trtrnn.export import build_engine

S, X, Y = "float[1, 1, 4]", "float[1, 1, 4] x", "float[1, 1, 1, 4] y"
CELL = 'GRU <hidden_size = 4> (x, W, R, "", "", {})'.format
MODELS = {
    "any names": (f"({X}, {S} a) => ({Y}, {S} b) {{ y, b = {CELL('a')} }}", GRU, {"a": "b"}),
    "misleading names": (
        f"""({X}, {S} h, {S} c) => ({Y}, {S} next_h, {S} next_c)
        {{ y, next_c, next_h = LSTM <hidden_size = 4> (x, W, R, "", "", h, c) }}""",
        LSTM,
        {"h": "next_c", "c": "next_h"},
    ),
    "stacked, with unnamed axes": (
        f"""({X}, float[2, ?, 4] a) => ({Y}, float[?, ?, ?] b) {{
        h, c = Split <num_outputs = 2> (a)
        y, p, q = LSTM <hidden_size = 4> (x, W, R, "", "", h, c)
        b = Concat <axis = 0> (p, q) }}""",
        LSTM,
        {"a": "b"},
    ),
    "returned twice": (
        f"({X}, {S} a) => ({S} y, {S} b) {{ z, b = {CELL('a')}  y = Identity(b) }}",
        GRU,
        {"a": "b"},
    ),
    "reset before each of two steps": (
        f"""({X}, {S} a, float[1] on) => ({Y}, {S} b)
        {{ p = Mul(a, on)  z, q = {CELL("p")}  r = Mul(on, q)  y, b = {CELL("r")} }}""",
        GRU,
        {"a": "b"},
    ),
    "in branches": (
        f"""({X}, {S} a, bool[1] on) => ({S} b) {{ b = If(on) <
        then_branch = t () => ({S} p) {{ z, p = {CELL("a")} }},
        else_branch = e () => ({S} q) {{ q = Identity(a) }}> }}""",
        GRU,
        {"a": "b"},
    ),
    "a scan": (
        """(float[time, 4] x, float[4] a) => (float[4] b) { b = Scan <num_scan_inputs = 1,
        body = step (float[4] p, float[4] q) => (float[4] r) { r = Add(p, q) }> (a, x) }""",
        {},
        {"a": "b"},
    ),
    "a cache": (
        f"""({X}, {S} a) => (float[2, 1, 4] y, {S} b)
        {{ j = Concat <axis = 0> (a, x)  y = Neg(j)  b = Slice(j, start, end) }}""",
        {"start": [1], "end": [2]},
        {"a": "b"},
    ),
    "an LSTM step in plain operators": (
        """(float[n, 3] x, float[n, 4] a, float[n, 4] b) => (float[n, 4] c, float[n, 4] d) {
        p = MatMul(x, U)  q = MatMul(a, V)  s = Add(p, q)  t = Sigmoid(s)  g = Tanh(b0)
        i, f, o = Split <axis = 1, num_outputs = 3> (t)
        kept = Mul(f, b)  new = Mul(i, g)  c = Add(kept, new)  e = Tanh(c)  d = Mul(o, e) }""",
        {"U": (3, 12), "V": (4, 12), "b0": (4,)},
        {"a": "d", "b": "c"},
    ),
    "a GRU step in plain operators": (
        f"""({X}, {S} a) => ({S} b) {{ p = MatMul(x, U)  q = MatMul(a, V)  s = Add(p, q)
        z = Sigmoid(s)  n = Tanh(s)  w = Sub(one, z)  u = Mul(w, n)  v = Mul(z, a)  b = Add(u, v) }}
        """,
        {"U": (4, 4), "V": (4, 4), "one": (1,)},
        {"a": "b"},
    ),
    "a highway": (
        f"""({X}, {S} a) => ({S} b, {S} y) {{ s = MatMul(a, V)  z = Sigmoid(s)  n = Tanh(s)
        w = Sub(one, z)  u = Mul(w, n)  v = Mul(z, a)  b = Add(u, v)  y = Add(x, b) }}""",
        {"V": (4, 4), "one": (1,)},
        {},
    ),
    "a final state that is not returned": (
        f"({X}, {S} a) => ({Y}, {S} b) {{ y, h = {CELL('a')}  b = Softmax(h) }}",
        GRU,
        {},
    ),
}


@pytest.mark.parametrize(("text", "weights", "states"), MODELS.values(), ids=MODELS)
def test_states_are_paired_in_stock_and_rewritten_files(tmp_path, text, weights, states):
    stock, ours = write(tmp_path / "a.onnx", f"g {text}", **weights), tmp_path / "b.onnx"
    trtrnn("rewrite", stock, "-o", ours)
    for path in (stock, ours):
        assert report("triton", path, "-o", tmp_path)["states"] == states


def test_an_engine_keeps_the_pairs_of_its_file(tmp_path):
    text, weights, states = MODELS["misleading names"]
    path = write(tmp_path / "a.onnx", f"g {text}", **weights)
    build_engine(path, tmp_path / "a.plan", rewrite=True)
    assert report("triton", tmp_path / "a.plan", "-o", tmp_path)["states"] == states


def test_a_state_with_two_different_successors_is_left_to_the_user(tmp_path):
    text = f"g ({X}, {S} a) => ({S} b, {S} c) {{ y, b = {CELL('a')}  z, c = {CELL('a')} }}"
    message = refusal("triton", write(tmp_path / "a.onnx", text, **GRU), "-o", tmp_path)
    assert "['a'] pair with the outputs ['b', 'c']. Give --state" in message
