"""The fallback functions of the layer nodes: a MatMul, and a call of the layer's recurrence.

These also serve a GPU, where the host has a product and trtrnn a kernel for the recurrence. The
weights are widened by nodes that a runtime folds when it loads the model.
"""

from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir import Value

from trtrnn.export.graph.fallbacks.builder import Builder, Values
from trtrnn.export.graph.layers import Layout, PaddingForm, scale_of, weights_among
from trtrnn.native import WEIGHT_TYPES, DType, core

_INT8 = WEIGHT_TYPES.index(DType.INT8)


def _has(g: Builder, attribute: str, value: int) -> Value:
    return g("Equal", g.attribute(attribute), g("Constant", value_int=int(value)))


def _as_integer(g: Builder, flag: Value) -> Value:
    return g("Cast", flag, to=int(ir.DataType.INT64))


def _with_rank(g: Builder, x: Value, rank: int) -> Value:
    """Restate a rank that a computed shape hides. Older releases of ONNX Runtime's Scan need it."""
    return g("Reshape", x, g.ints(*[0] * rank))


def _widened(g: Builder, inputs: Mapping[str, Value]) -> dict[str, Value]:
    """Return the weights in the type of the input. Only those in int8 have scales."""
    if g.literals.get("weight_type") == _INT8:  # TensorRT lets no other operator read bytes.
        return {
            name: g("DequantizeLinear", inputs[name], inputs[scale_of(name)], axis=0)
            for name in weights_among(inputs)
        }
    is_int8, one = _has(g, "weight_type", _INT8), g.number(1, like=inputs["input"])
    return {
        name: g(
            "Mul",
            g("CastLike", inputs[name], inputs["input"]),
            g("Unsqueeze", g("Where", is_int8, inputs[scale_of(name)], one), g.ints(1)),
        )
        for name in weights_among(inputs)
    }


def _mask(g: Builder, padding: Value, x: Value) -> Value:
    """Return the (time, batch) mask, from either form of `padding`."""
    rows, one = g("Expand", padding, g.ints(1, 1)), g("Constant", value_int=1)
    is_mask = _has(g, "padding_form", PaddingForm.MASK)
    # With a mask there is one step here, so that the idle operand does not broadcast the result.
    time = g("Gather", g("Shape", x), g.attribute("batch_first"))
    steps = g("Range", g("Constant", value_int=0), g("Where", is_mask, one, time), one)
    beyond = g("GreaterOrEqual", g("Unsqueeze", steps, g.ints(1)), _as_integer(g, rows))
    return g("Where", is_mask, rows, g("CastLike", beyond, padding))


def _operands(g: Builder, inputs: Mapping[str, Value], x: Value) -> tuple[Value, dict[str, Value]]:
    """Return the product of x and the input weights, and the recurrence's other inputs."""
    weights = _widened(g, inputs)
    product = g("MatMul", x, g("Transpose", weights["weight_ih"], perm=[1, 0]))
    pad = _mask(g, inputs["padding"], inputs["input"])
    return _with_rank(g, product, 3), {**inputs, **weights, "pad": _with_rank(g, pad, 2)}


def _dense_output(g: Builder, y: Value, h: Value) -> Value:
    """Bring a (time, batch, directions * size) output into the layer's output_layout."""
    time, batch, width = (g.size(y, axis) for axis in range(3))
    directions, size = g.size(h, 0), g.size(h, 2)
    split = g("Reshape", y, g("Concat", time, batch, directions, size, axis=0), allowzero=1)
    # The branches flatten their results so that all have one shape.
    as_given = g("Flatten", split, axis=3)
    [flat] = g.choose(
        "output_layout",
        lambda: [as_given],
        lambda: [g("Flatten", g("Transpose", split, perm=[1, 0, 2, 3]), axis=3)],
        lambda: [g("Flatten", g("Transpose", split, perm=[0, 2, 1, 3]), axis=3)],
    )
    # The three shapes follow each other, and the last has four axes.
    shapes = g(
        "Concat", time, batch, width, batch, time, width, time, directions, batch, size, axis=0
    )
    layout = g("Unsqueeze", g.attribute("output_layout"), g.ints(0))
    start = g("Mul", layout, g.ints(3))
    rank = g("Add", g.ints(3), g("Div", layout, g.ints(Layout.BY_DIRECTION)))
    return g("Reshape", flat, g("Slice", shapes, start, g("Add", start, rank)), allowzero=1)


def _dense(g: Builder, recurrence: str, inputs: Mapping[str, Value]) -> Values:
    [x] = g.swap_leading_axes(g.attribute("batch_first"), inputs["input"])
    gates, operands = _operands(g, inputs, x)
    y, *finals = g.call(core().nodes[recurrence], operands | {"gates": gates}, {})

    def emptied(state: Value) -> Value:
        # Where this branch is idle, `padding` may be a mask, of which one step has the same shape.
        lengths = g("Slice", g("Expand", inputs["padding"], g.ints(1, 1)), *map(g.ints, (0, 1, 0)))
        kept = g("Unsqueeze", g("Cast", lengths, to=int(ir.DataType.BOOL)), g.ints(2))
        return g("Where", kept, state, g.number(0, like=state))

    finals = list(
        g.branch(
            _has(g, "padding_form", PaddingForm.ONNX_LENGTHS),
            lambda: list(map(emptied, finals)),
            lambda: finals,
        )
    )
    return _dense_output(g, y, inputs["h0"]), *finals


def lstm_layer(g: Builder, **inputs: Value) -> Values:
    return _dense(g, "LstmRecurrence", inputs)


def gru_layer(g: Builder, **inputs: Value) -> Values:
    return _dense(g, "GruRecurrence", inputs)


def elman_layer(g: Builder, **inputs: Value) -> Values:
    return _dense(g, "ElmanRecurrence", inputs)


def sru_layer(g: Builder, **inputs: Value) -> Values:
    x, skip = g.swap_leading_axes(g.attribute("batch_first"), inputs["input"], inputs["x"])
    u, operands = _operands(g, inputs, x)
    size, leading = g.size(inputs["v"], 0), g.ints(1, 1)
    v_step = g("Expand", g.number(0, like=x), g("Concat", leading, size, axis=0))
    width = g("Concat", g.ints(1), g("Div", size, g.ints(2)), axis=0)
    ones = g("Expand", g.number(1, like=x), width)
    operands |= {"u": u, "x": _with_rank(g, skip, 3), "v_step": _with_rank(g, v_step, 3)}
    operands["dropout_mask"] = _with_rank(g, ones, 2)
    h, c = g.call(core().nodes["SruRecurrence"], operands, {"per_step_v": 0})
    return *g.swap_leading_axes(g.attribute("output_layout"), h), c


def qrnn_layer(g: Builder, **inputs: Value) -> Values:
    gates, operands = _operands(g, inputs, inputs["input"])
    h, c = g.call(core().nodes["QrnnRecurrence"], operands | {"gates": gates}, {})
    differs = g("Abs", g("Sub", g.attribute("batch_first"), g.attribute("output_layout")))
    return *g.swap_leading_axes(differs, h), c
