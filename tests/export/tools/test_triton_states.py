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
    "a cache with the newest first": (
        f"""({X}, float[3, 1, 4] a) => (float[4, 1, 4] y, float[3, 1, 4] b)
        {{ j = Concat <axis = 0> (x, a)  y = Neg(j)  b = Slice(j, start, end) }}""",
        {"start": [0], "end": [3]},
        {"a": "b"},
    ),
    "a delay": (
        f"""({X}, {S} a) => ({S} y, {S} b)
        {{ j = Concat <axis = 0> (a, x)  y, b = Split <num_outputs = 2> (j) }}""",
        {},
        {"a": "b"},
    ),
    "a buffer that is shifted": (
        f"""({X}, float[3, 1, 4] a) => ({S} y, float[3, 1, 4] b)
        {{ k = Slice(a, start, end)  b = Concat <axis = 0> (k, x)  y = Neg(x) }}""",
        {"start": [1], "end": [3]},
        {"a": "b"},
    ),
    "a ring and its position": (
        f"""({X}, float[3, 1, 4] a, int64[1, 1] i) => ({S} y, int64[1, 1] j, float[3, 1, 4] b)
        {{ b = ScatterND(a, i, x)  y = Neg(x)  k = Add(i, one)  j = Mod(k, three) }}""",
        {"one": 1, "three": 3},
        {"a": "b", "i": "j"},
    ),
    "a count of steps, and lengths": (
        """(float[time, 4] x, int64[1] a, int64[1] lens) => (float[time, 4] y, int64[1] b,
        int64[1] c) { y = Neg(x)  t = Shape <end = 1> (x)  b = Add(a, t)  c = Add(lens, one) }""",
        {"one": 1},
        {"a": "b"},
    ),
    "an Elman step in plain operators": (
        """(float[n, 3] x, float[n, 4] a) => (float[n, 4] y, float[n, 4] b)
        { p = MatMul(x, U)  q = MatMul(a, V)  s = Add(p, q)  b = Tanh(s)  y = MatMul(b, V) }""",
        {"U": (3, 4), "V": (4, 4)},
        {"a": "b"},
    ),
    "a running mean": (
        """(float[time, 4] x, float[1, 4] a) => (float[time, 4] y, float[1, 4] b)
        { m = ReduceMean(x, axis)  k = Mul(a, decay)  b = Add(k, m)  y = Sub(x, b) }""",
        {"axis": [0], "decay": (1,)},
        {"a": "b"},
    ),
    "a condition that is added to the result": (
        """(float[time, 4] x, float[1, 4] a) => (float[1, 4] y)
        { m = ReduceMean(x, axis)  y = Add(a, m) }""",
        {"axis": [0]},
        {},
    ),
    "beside a layer that runs both ways within a frame": (
        f"""({X}, {S} a) => (float[4, 2, 1, 1] z, {S} b) {{ y, b = {CELL("a")}
        bins = Transpose <perm = [2, 0, 1]> (b)
        z = RNN <hidden_size = 1, direction = "bidirectional"> (bins, U, U) }}""",
        {**GRU, "U": (2, 1, 1)},
        {"a": "b"},
    ),
    "with an ignored input added": (
        f"""({X}, {S} a, int64[1] rate) => ({Y}, {S} b) {{ y, h = {CELL("a")}
        n = Mul(rate, zero)  f = Cast <to = 1> (n)  b = Add(h, f) }}""",
        {**GRU, "zero": 0},
        {"a": "b"},
    ),
    "data that is named like a pair": (
        f"""({S} audio_in, {S} a) => ({S} audio_out, {S} b)
        {{ x = Neg(audio_in)  y, b = {CELL("a")}  audio_out = Mul(audio_in, b) }}""",
        GRU,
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


@pytest.mark.parametrize(
    ("text", "weights", "warning"),
    [
        (MODELS["a final state that is not returned"][0], GRU, "give --state a=b"),
        (f"({X}, {S} a) => ({Y}) {{ y = {CELL('a')} }}", GRU, "No free output has its type"),
        (f"({X}, float[4] cache) => ({S} y) {{ y = Add(x, cache) }}", {}, "'cache' looks like a"),
        (
            f"({X}, float[1, 4] a) => ({S} y, float[1, 4] b) {{ y = Mul(x, a) b = Flatten(y) }}",
            {},
            "give --state a=b",
        ),
        (
            f"({X}, float[n, 1, 4] a) => (float[m, 1, 4] b) {{ b = Concat <axis = 0> (a, x) }}",
            {},
            "'a' is a state that starts empty",
        ),
        (*MODELS["a condition that is added to the result"][:2], None),
    ],
)
def test_an_input_that_looks_like_a_state_is_named(tmp_path, text, weights, warning):
    path = write(tmp_path / "a.onnx", f"g {text}", **weights)
    result = trtrnn("triton", path, "-o", tmp_path)
    assert "carries: none" in result.stdout
    assert warning in result.stderr if warning else not result.stderr
    assert not trtrnn("triton", path, "-o", tmp_path, "--stateless").stderr


def test_a_state_with_two_different_successors_is_left_to_the_user(tmp_path):
    text = f"g ({X}, {S} a) => ({S} b, {S} c) {{ y, b = {CELL('a')}  z, c = {CELL('a')} }}"
    message = refusal("triton", write(tmp_path / "a.onnx", text, **GRU), "-o", tmp_path)
    assert "['a'] pair with the outputs ['b', 'c']. Give --state" in message
