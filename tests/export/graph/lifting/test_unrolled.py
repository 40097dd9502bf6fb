"""LSTM and GRU steps in plain operators become a cell where that is faster."""

import re

import numpy as np
import pytest

from tests.export.graph.lifting.checks import assert_lifts, assert_stays, op_types
from tests.support.text_models import write
from tests.support.written_models import step, unrolled, weights
from trtrnn.export import rewrite
from trtrnn.export.graph.state_flow import find_successors

ROW = "float[batch, 4]"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


@pytest.mark.parametrize(("steps", "batch"), [(1, "batch"), (1, 1), (4, "batch"), (3, 2)])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_step_or_a_chain_becomes_one_node(path, kind, steps, batch):
    target = assert_lifts(unrolled(path, kind, steps, 4, batch))
    assert {"MatMul", "Gemm", "Sigmoid"}.isdisjoint(op_types(target))


@pytest.mark.parametrize(("kind", "states"), [("LSTM", "hc"), ("GRU", "h")])
def test_a_streams_states_are_still_paired(path, kind, states):
    starts, ends = (", ".join(f"{ROW} {s}{tag}" for s in states) for tag in "01")
    nodes = f"x = MatMul(frame, P)  {step(kind, '1', 'x', 0)}"
    write(
        path,
        f"g (float[batch, 3] frame, {starts}) => ({ends}) {{ {nodes} }}",
        **weights(kind, 4),
        P=(3, 4),
    )
    assert find_successors(assert_lifts(path)) == {f"{s}0": [[f"{s}1"]] for s in states}


def test_a_large_step_is_replaced_only_to_be_quantized(path):
    assert_stays(unrolled(path, "LSTM", 1, 128), "no faster as a node, unless its weights were")
    assert len(rewrite(path, path, quantize="int8").quantization.layers) == 1


def test_stacked_layers_that_start_from_one_tensor(path):
    nodes = ""
    for t, (lower, upper) in enumerate([("0", "0"), ("a0", "b0"), ("a1", "b1")]):
        nodes += step("LSTM", f"a{t}", f"x{t}", lower)
        nodes += step("LSTM", f"b{t}", f"ha{t}", upper).replace(", R)", ", Q)")
    ports = ", ".join(f"{ROW} {name}" for name in ("x0", "x1", "x2", "h0"))
    text = f"g ({ports}) => ({ROW} hb2, {ROW} ca1) {{ {nodes.replace(' c0)', ' h0)')} }}"
    assert_lifts(write(path, text, **weights("LSTM", 4), Q=(4, 16)), cells=2)


def test_a_chain_from_zeros_whose_products_an_optimizer_has_fused(path):
    nodes = "shape = Shape(x0)  h0 = Expand(zero, shape)  c0 = Identity(h0)"
    for t in range(3):
        nodes += f" {step('LSTM', str(t + 1), f'x{t}', t)}"
    nodes = re.sub(r"hr(.) = MatMul\((..), R\) .*? Add\(.*?\)", r"s\1 = Gemm(\2, R, xw\1)", nodes)
    text = f"g ({ROW} x0, {ROW} x1, {ROW} x2) => ({ROW} h3) {{ {nodes} }}"
    assert op_types(write(path, text, **weights("LSTM", 4), zero=np.float32(0))).count("Gemm") == 3
    assert {"MatMul", "Gemm"}.isdisjoint(op_types(assert_lifts(path)))


def test_a_chain_that_reads_a_scalar_input(path):
    nodes = step("GRU", "1", "x0", 0) + step("GRU", "2", "x1", 1)
    nodes = re.sub(r"(\w+) = Tanh\((\w+)\)", r"\2k = Mul(\2, k)  \1 = Tanh(\2k)", nodes)
    text = f"g ({ROW} x0, {ROW} x1, {ROW} h0, float k) => ({ROW} h2) {{ {nodes} }}"
    source = write(path, text, **weights("GRU", 4))
    assert_lifts(source, given={"k": np.array(0.5, "f")})


def test_a_quantized_chain_is_reported(path):
    nodes = "".join(
        f"""q{t}, s{t}, z{t} = DynamicQuantizeLinear(h{t})  p{t} = MatMulInteger(q{t}, R, z{t})
        f{t} = Cast <to = 1> (p{t})  h{t + 1} = Mul(f{t}, s{t}) """
        for t in range(2)
    )
    source = write(path, f"g ({ROW} h0) => ({ROW} h2) {{ {nodes} }}", R=np.eye(4, dtype=np.int8))
    assert_stays(source, "already quantized")


def test_a_step_in_a_function(path):
    text = f"""g ({ROW} x, {ROW} h) => ({ROW} y) {{ y = mine.Cell(x, h, W, R, B) }}
        <domain: "mine", opset_import: ["": 18]>
        Cell (x, h0, W, R, B) => (h1) {{ {step("GRU", "1", "x", 0)} }}"""
    assert_lifts(write(path, text, **weights("GRU", 4)))


def test_a_step_with_another_operator_in_its_middle_stays(path):
    nodes = step("LSTM", "1", "x", 0).replace("o1 = Sigmoid(zo1)", "")
    nodes = nodes.replace(
        "tc1 =", "peep = Cos(c1)  seen = Add(zo1, peep)  o1 = Sigmoid(seen)  tc1 ="
    )
    text = f"g ({ROW} x, {ROW} h0, {ROW} c0) => ({ROW} h1) {{ {nodes} }}"
    assert_stays(write(path, text, **weights("LSTM", 4)), "other operators between")


def test_steps_that_feed_their_outputs_back_form_no_chain(path):
    nodes = "".join(f"x{t} = Cos(h{t})  {step('GRU', str(t + 1), f'x{t}', t)}" for t in range(3))
    text = f"g ({ROW} h0) => ({ROW} h3) {{ {nodes} }}"
    assert_lifts(write(path, text, **weights("GRU", 4)), cells=3)
    large = text.replace(ROW, "float[batch, 160]")
    assert_stays(write(path, large, **weights("GRU", 160)), "no faster")


@pytest.mark.parametrize(
    ("inputs", "outputs", "reason"),
    [
        (", float[4, 12] R", "", "a run may change its weights"),
        ("", f", {ROW} r1", "read its gates"),
    ],
)
def test_a_step_that_would_be_no_faster_stays(path, inputs, outputs, reason):
    text = f"g ({ROW} x, {ROW} h0{inputs}) => ({ROW} h1{outputs}) {{ {step('GRU', '1', 'x', 0)} }}"
    assert_stays(write(path, text, **weights("GRU", 4)), reason)
