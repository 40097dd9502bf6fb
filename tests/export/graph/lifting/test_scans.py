"""A Scan becomes a cell that gives ONNX Runtime's results, or stays with the reason."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.export.graph.lifting.checks import (
    SIZES,
    assert_lifts,
    assert_stays,
    inputs_for,
    op_types,
)
from tests.support.text_models import write
from trtrnn.export import rewrite
from trtrnn.export.graph.lifting.rules import RULES

PORTS = "float[time, batch, 4] x, float[batch, 4] h0"
ELMAN = "p = MatMul(h, R)  s = Add(p, frame)  next = Tanh(s)"
CONSTANTS = {
    **{"R": (4, 4), "V": (4,), "wide": (8, 4), "heads": (2, 2, 2)},
    **{"first": [0], "second": [1], "last": [-1], "pairs": [0, 2, 2], "flat": [0, 4]},
    **{"half": np.float32(0.5), "three": np.float32(3), "positive": np.ones(4, "f") + 1},
}


def scan(body=ELMAN, attributes="", inputs="h0, x"):
    return f"""Scan <num_scan_inputs = 1, {attributes} body = step (h, frame) => (next, out)
        {{ {body}  out = Identity(next) }}> ({inputs})"""


@pytest.fixture
def model(tmp_path):
    def make(nodes, ports=PORTS, results="float[?, ?] end, float[?, ?, ?] y", more="", **weights):
        text = f"g ({ports}) => ({results}) {{ {nodes} }} {more}"
        return write(tmp_path / "m.onnx", text, **CONSTANTS | weights)

    return make


@pytest.mark.parametrize(
    "attributes",
    [
        "scan_input_directions = [1],",
        "scan_output_directions = [1], scan_output_axes = [-1],",
        "scan_input_directions = [1], scan_output_directions = [1], scan_output_axes = [1],",
    ],
)
def test_directions_and_axes(model, attributes):
    assert_lifts(model(f"end, y = {scan(attributes=attributes)}"))


def test_several_states_inputs_and_outputs(model):
    nodes = """end, c9, v9, y, unused, z = Scan <num_scan_inputs = 3,
        scan_input_axes = [0, -1, 0], scan_input_directions = [0, 1, 0],
        body = step (h, c, v, frame, other, rate) => (next, c1, v1, out, spare, turned) {
            joined = Concat <axis = 1> (frame, h)  p = MatMul(joined, wide)  q = Mul(p, rate)
            next = Tanh(q)  grid = Reshape(next, pairs)  mixed = Transpose <perm = [1, 0, 2]> (grid)
            c1 = Add(c, mixed)  v1 = Identity(v)  sum = Add(next, other)  out = Mul(sum, v)
            spare = Neg(h)  turned = Transpose(out) }> (h0, c0, V, x, u, rates)"""
    ports = f"{PORTS}, float[2, batch, 2] c0, float[batch, 4, time] u, float[time] rates"
    results = "float[?, ?] end, float[?, ?, ?] c9, float[4] v9, float[?, ?, ?] y, float[?, ?, ?] z"
    assert_lifts(model(nodes, ports, results))


def test_work_on_weights_and_on_rows_that_never_change_stays_outside(model):
    body = """square = MatMul(Q, Q)  p = MatMul(h, square)  sorted = CumSum(context, axis)
        s = Sum(p, frame, sorted, bias)  next = Tanh(s)"""
    ports = f"{PORTS}, float[4, 4] Q, float[rows, 4] context, float[4] bias"
    sizes = [{"time": 4, "batch": 3, "rows": rows} for rows in (3, 1)]
    target = assert_lifts(model(f"end, y = {scan(body)}", ports, axis=1), sizes=sizes)
    assert {"CumSum", "CellRecurrence"} <= set(op_types(target))


def test_the_inputs_half_of_a_product_leaves_the_loop(model):
    body = "joined = Concat <axis = 1> (frame, h)  p = MatMul(joined, wide)  next = Tanh(p)"
    rewrite(source := model(f"end, y = {scan(body)}"), source, precision="fp16")
    assert op_types(source).count("MatMul") == 1


@pytest.mark.parametrize(
    ("state", "body"),
    [
        ("16", ELMAN),
        ("1, 16", ELMAN),
        ("16, 16", ELMAN),
        ("1, 3, 16", ELMAN),
        ("1, batch, 16", ELMAN),
        ("16, 16", "p = MatMul(R, h)  s = Add(p, frame)  next = Tanh(s)"),
        ("3, 16", "mean = ReduceMean(h, first)  s = Add(mean, frame)  next = Tanh(s)"),
        ("2, 1, 16", "p = MatMul(h, heads)  s = Add(p, frame)  next = Tanh(s)"),
    ],
)
def test_the_batch_may_be_any_axis_or_none(model, state, body):
    ports = f"float[time, {state}] x, float[{state}] h0"
    results = f"float[{state}] end, float[?, {state}] y"
    assert_lifts(model(f"end, y = {scan(body)}", ports, results, R=(16, 16), heads=(2, 16, 16)))


@pytest.mark.parametrize(
    "body", ["next = MatMul(h, frame)", "next = Transpose <perm = [0, 2, 1]> (h)"]
)
def test_a_scan_that_would_be_slower_stays(model, body):
    ports = "float[time, batch, 32, 32] x, float[batch, 32, 32] h0"
    assert_stays(model(f"end, y = {scan(body)}", ports, "end, y"), "would be slower")


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"), [("double", "d", 1e-12), ("float16", "e", 1e-2)]
)
def test_other_types(model, name, dtype, tolerance):
    ports, results = PORTS.replace("float", name), f"{name}[?, ?] end, {name}[?, ?, ?] y"
    matrix = np.random.default_rng(0).standard_normal((4, 4)).astype(dtype) / 3
    assert_lifts(model(f"end, y = {scan()}", ports, results, R=matrix), tolerance=tolerance)


UNARY = """Exp Tanh Sigmoid Erf Sin Cos Tan Floor Ceil Round Abs Neg Sign Relu LeakyRelu Elu Celu
    Selu ThresholdedRelu HardSigmoid HardSwish Swish Mish Gelu Softplus Softsign Softmax LogSoftmax
    Dropout"""
OPERATIONS = [
    *(f"{name}(s)" for name in UNARY.split()),
    *(f"{name}(size)" for name in ("Log", "Sqrt", "Reciprocal")),
    *(f"{name}(s, V)" for name in ("Add", "Sub", "Mul", "Div", "PRelu", "RMSNormalization")),
    *(f"{name}(s, V, h)" for name in ("Sum", "Mean", "Max", "Min")),
    *(f"Reduce{name}(s, last)" for name in ("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare")),
    *("Pow(s, three)", "Pow(size, h)", 'Clip(s, "", half)', "Clip(s, half, three)"),
    *("Where(above, s, V)", "CastLike(above, s)", "Cast <to = 1> (whole)"),
    *('Gelu <approximate = "tanh"> (s)', "HardSigmoid <alpha = 0.3, beta = 0.1> (s)"),
    *("LayerNormalization <epsilon = 0.1> (s, V, V)", "BatchNormalization(s, V, V, V, positive)"),
    *("Gemm <alpha = 2.0, beta = 0.5, transB = 1> (s, wide, half)", "MatMul(grid, grid)"),
    *("MatMul(s, V)", 'Einsum <equation = "bhi,hio->bho"> (grid, heads)'),
    *("Pad(s, pads)", "Tile(s, twice)", "Gather <axis = 1> (s, twice)", "Flatten(grid)"),
]
CONDITIONS = [
    *(f"{name}(s, h)" for name in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")),
    *(f"{name}(above, below)" for name in ("And", "Or", "Xor", "Equal")),
    *("Not(above)", "IsNaN(root)"),
]


def test_each_operator_that_has_a_rule(model):
    calls = [*OPERATIONS, *CONDITIONS]
    assert {call.replace("(", " ").split()[0] for call in calls} >= {*RULES}
    outs, ys = (", ".join(f"{letter}{i}" for i in range(len(calls))) for letter in "oy")
    nodes = f"""end, {ys} = Scan <num_scan_inputs = 1, body = step (h, frame) => (next, {outs}) {{
        {ELMAN}  plain = Abs(s)  size = Add(plain, half)  root = Sqrt(s)  grid = Reshape(s, pairs)
        above = Greater(s, half)  below = Less(h, half)  whole = Cast <to = 7> (s)
        {" ".join(f"o{i} = {call}" for i, call in enumerate(calls))} }}> (h0, x)"""
    source = model(nodes, results=f"end, {ys}", pads=[0, 1, 0, 2], twice=[1, 2])
    proto = onnx.load(source)
    proto.opset_import[0].version, proto.ir_version = 24, 11
    onnx.save(proto, source)
    # ONNX Runtime gives the types and the ranks, which a valid file states for its outputs.
    results = onnxruntime.InferenceSession(source).run(None, inputs_for(source, SIZES[0]))
    for value, result in zip(proto.graph.output, results, strict=True):
        dtype = onnx.helper.np_dtype_to_tensor_dtype(result.dtype)
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, [None] * result.ndim))
    onnx.save(proto, source)
    assert_lifts(source, sizes=[{"time": 3, "batch": 5}], tolerance=1e-4)


def test_in_a_branch_a_loop_and_a_function(model):
    nodes = f"""end, y = If(flag) <
        then_branch = a () => (float[?, ?] e1, float[?, ?, ?] y1) {{
            e1, y1 = mine.Cell(x, h0, R) }},
        else_branch = b () => (float[?, ?] e2, float[?, ?, ?] y2) {{
            e2, y2 = Loop(two, "", h0, x) <body = layer (int64 i, bool on, float[?, 4] a,
                float[?, ?, 4] z) => (bool go, float[?, 4] a1, float[?, ?, 4] z1) {{
                go = Identity(on)  a1, z1 = {scan(inputs="a, z")} }}> }}>"""
    function = (
        f'<domain: "mine", opset_import: ["": 18]> Cell (x, h0, R) => (e, z) {{ e, z = {scan()} }}'
    )
    source = model(nodes, f"{PORTS}, bool flag", more=function, two=2)
    for flag in (True, False):
        assert_lifts(source, given={"flag": np.array(flag)}, cells=2, loops=1)


def test_a_wrong_declared_batch_is_not_believed(model):
    source = model(f"start = Neg(h0)  end, y = {scan(inputs='start, x')}")
    proto = onnx.load(source)
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("start", 1, [1, 4]))
    onnx.save(proto, source)
    assert_lifts(source)


def test_batch_axes_of_different_names_broadcast(model):
    nodes = f"end, y = {scan(ELMAN.replace('Tanh(s)', 'Mul(s, gain)'))}"
    ports = "float[time, a, 4] x, float[batch, width] h0, float[b, 4] gain"
    triples = [(1, 3, 1), (3, 3, 1), (1, 3, 3), (1, 1, 1), (1, 0, 1)]
    sizes = [{"time": 2, "width": 4, "a": a, "batch": n, "b": b} for a, n, b in triples]
    assert_lifts(model(nodes, ports), sizes=sizes)


def test_an_einsum_with_an_ellipsis_and_no_result(model):
    body = """p = Einsum <equation = "...i,ij->...j"> (h, R)
        q = Einsum <equation = "ki,...i"> (R, frame)  next = Add(p, q)"""
    assert_lifts(model(f"end, y = {scan(body)}"))


def test_sizes_that_only_a_declaration_gives(model):
    nodes = f"hidden = com.microsoft.Gelu(x)  end, y = {scan(inputs='h0, hidden')}"
    nodes = nodes.replace("(h, frame) =>", "(float[2, 4] h, float[2, 4] frame) =>")
    proto = onnx.load(source := model(nodes, "float[time, 2, 4] x, float[2, 4] h0"))
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("hidden", 1, [None] * 3))
    onnx.save(proto, source)
    assert_lifts(source)


def test_a_width_that_only_the_weights_give(model):
    body = "joined = MatMul(frame, R)  next = Add(joined, h)"
    assert_lifts(
        model(f"end, y = {scan(body)}", "float[time, batch, width] x, float[batch, 4] h0"),
        sizes=[{"time": 3, "batch": 2, "width": 4}],
    )


def test_weights_that_a_run_may_override_are_frozen_to_be_quantized(model):
    source = model(f"end, y = {scan()}", f"{PORTS}, float[4, 4] R")
    assert len(rewrite(source, source, quantize="int8").quantization.layers) == 1


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("mean = ReduceMean(h, first)  next = Add(mean, frame)", "mixes the rows"),
        ("next = Softmax <axis = 0> (h)", "mixes the rows"),
        ("n = Shape <end = 1> (h)  k = Cast <to = 1> (n)  next = Div(h, k)", "size of a dynamic"),
        ("next = CumSum(h, second)", "uses CumSum"),
        ("noise = RandomNormalLike(h0)  next = Add(h, noise)", "uses RandomNormalLike"),
        ("k = Cast <to = 7> (h)  m = Mul(k, k)  next = Cast <to = 1> (m)", "Mul to integers"),
        ("k = Cast <to = 7> (h)  next = Gather(V, k)", "by a tensor's values"),
        ("next = Concat <axis = 1> (h, frame)", "changes the shape"),
        ("next = Identity(h)", "carries no state"),
        ("next = MatMul(h, wide)", "MatMul node whose inputs do not fit"),
        ("next = Add(h)", "Add node whose inputs do not fit"),
        ("next = Neg(nowhere)", "not valid ONNX"),
    ],
)
def test_a_body_that_is_no_program_stays(model, body, reason):
    assert_stays(model(f"end, y = {scan(body)}"), reason)


def test_recurrences_in_a_sequence_map_stay(model):
    nodes = f"""items = SequenceConstruct(x)  zero = Constant <value_int = 0> ()
        mapped = SequenceMap <body = each (float[?, ?, 4] item) => (float[?, ?, ?, 4] result) {{
            end, steps = {scan(inputs="h0, item")}
            result = GRU <hidden_size = 4> (steps, W, W) }}> (items)
        y = SequenceAt(mapped, zero)"""
    source = model(nodes, results="float[?, ?, ?, 4] y", W=(1, 12, 4))
    report = rewrite(source, source)
    reasons = [*report.kept.values(), *report.other_recurrences.values()]
    assert ["SequenceMap" in reason for reason in reasons] == [True, True]
    onnxruntime.InferenceSession(source)


def test_other_scans_that_stay(model):
    nodes = f"end, y = {scan()}"
    assert_stays(model(nodes, "float[time, batch, n, 4] x, float[batch, n, 4] h0"), "dynamic axis")
    assert_stays(model(f"end, y = {scan(inputs='h0, x, x')}"), "no body that fits")
    assert_stays(model(f"end, y = {scan(attributes='scan_input_axes = [5],')}"), "do not fit")
    proto = onnx.load(source := model(nodes))
    proto.opset_import[0].version = 8
    onnx.save(proto, source)
    assert_stays(source, "Scan of opset 8")
