"""Giving the cells of one file their functions, which have a branch for each program.

Function overloads would be simpler, but TensorRT and older releases of ONNX Runtime ignore them.
So each node has flags that select its branch, as `tensorrt.py` describes for the layers.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from trtrnn.export.graph.cell_nodes import LAYER, RECURRENCE, Cell, cell_of, is_cell
from trtrnn.export.graph.fallbacks.builder import Builder, Values, function_of, inputs_of
from trtrnn.export.graph.fallbacks.cells import hoisted, scanned
from trtrnn.export.graph.fallbacks.tensorrt import (
    checked,
    choose_variant,
    distance,
    mark_variants,
    variant_index,
)
from trtrnn.export.graph.layers import CONSTANT_WEIGHTS
from trtrnn.export.graph.queries import TENSORRT_DOMAIN, all_nodes, default_opset
from trtrnn.native import Op, core


def cell_functions(model: ir.Model) -> list[ir.Function]:
    """Return the functions that the model's cells need, and set the flags of their nodes."""
    nodes, opset = list(filter(is_cell, all_nodes(model))), default_opset(model)
    layers = _functions_for(LAYER, nodes, opset)
    nodes += [node for function in layers for node in function.all_nodes() if is_cell(node)]
    return [*_functions_for(RECURRENCE, nodes, opset), *layers]


def _functions_for(name: str, among: Sequence[ir.Node], opset: int) -> list[ir.Function]:
    op, nodes = core().nodes[name], [node for node in among if node.op_type == name]
    if not nodes:
        return []
    cells, flags = mark_variants(nodes, list(map(cell_of, nodes)))
    # TensorRT takes the first function with the node's name.
    return [_function(op, cells, flags, opset, for_tensorrt=each) for each in (True, False)]


def _function(
    op: Op, cells: Sequence[Cell], flags: Sequence[str], opset: int, *, for_tensorrt: bool
) -> ir.Function:
    g, inputs = Builder(op), list(inputs_of(op).values())
    bits = [g.attribute(flag, ir.AttributeType.TENSOR) for flag in flags]
    x, weight, *others, h0 = inputs
    h0 = _checked(g, op, h0, cells, bits, for_tensorrt=for_tensorrt)
    wide = x if op.is_layer else g("CastLike", x, h0)
    if for_tensorrt:
        y, h = _for_tensorrt(g, op, cells, bits, [wide, weight, *others, h0])
    else:
        y, h = _for_others(g, op, cells, bits, [wide, g("CastLike", weight, h0), *others, h0])
    attributes = [CONSTANT_WEIGHTS if op.is_layer else "plugin_namespace", *flags]
    results = [y if op.is_layer else g("CastLike", y, x), h]
    function = function_of(g, op, inputs, results, attributes, opset)
    if for_tensorrt:
        function.domain = TENSORRT_DOMAIN
    return function


def _body(g: Builder, op: Op, cell: Cell, inputs: Values) -> Values:
    return (hoisted if op.is_layer else scanned)(g, cell, *inputs)


def _for_tensorrt(
    g: Builder, op: Op, cells: Sequence[Cell], bits: Values, inputs: Values
) -> Values:
    """Write the branches for a parser that reads only the one that is taken."""
    x, weight, *others, h0 = inputs

    def body(cell: Cell) -> Values:
        if cell.is_in_int8:  # TensorRT lets no other operator read bytes.
            wide = g("DequantizeLinear", weight, g("Constant", value_float=1.0))
        else:
            wide = g("CastLike", weight, h0)
        return _body(g, op, cell, [x, wide, *others, h0])

    return choose_variant(g, bits, [partial(body, cell) for cell in cells], idle=[x, h0])


def _for_others(g: Builder, op: Op, cells: Sequence[Cell], bits: Values, inputs: Values) -> Values:
    """Write the branches for a runtime that checks them all, and folds their constants.

    ONNX Runtime may crash if it folds an If around a loop, and then another around that one. So
    only a layer's Ifs can be folded, and they follow each other.
    """
    if len(distinct := list(dict.fromkeys(cells))) == 1:
        return _body(g, op, cells[0], inputs)
    x, weight, *others, h0 = inputs
    own = g("Gather", g.ints(*map(distinct.index, cells)), variant_index(g, bits))
    is_taken = [g("Equal", own, g("Constant", value_int=i)) for i in range(len(distinct))]

    def body(cell: Cell, weight: Value) -> Values:
        return _body(g, op, cell, _fitted(g, op, cell, [x, weight, *others, h0]))

    if op.is_layer:
        results: Values = [x, h0]
        for flag, cell in zip(is_taken, distinct, strict=True):
            results = g.branch(flag, partial(body, cell, weight), partial(list, results))
        return results
    size = g("Size", x)  # Unlike its Shape, this is not folded for fixed axes.
    always = g("GreaterOrEqual", size, g("Constant", value_int=0))
    # An idle branch gets a weight that is no constant, or it would fold and keep its own matrices.
    unknown = g("CastLike", g("Unsqueeze", size, g.ints(0)), h0)
    weights = [g.branch(flag, lambda: [weight], lambda: [unknown])[0] for flag in is_taken]
    bodies = [partial(body, *pair) for pair in zip(cells, weights, strict=True)]
    return choose_variant(g, [g("And", bit, always) for bit in bits], bodies, idle=())


def _fitted(g: Builder, op: Op, cell: Cell, inputs: Values) -> list[Value]:
    """Pad or cut the inputs to this cell's widths, which does nothing if it is the node's own."""
    rules, _ = op.rules(cell[: len(op.attributes)])
    fitted = []
    for x, rule in zip(inputs, rules, strict=True):
        # ONNX Runtime folds a Shape only where it has inferred one, but any constant's Size.
        width = g("Size", x) if len(rule.axes) == 1 else g("Shape", x, start=-1)
        missing = g("Sub", g.ints(rule.axes[-1].factor), width)
        pads = g("Concat", g.ints(*[0] * (2 * len(rule.axes) - 1)), missing, axis=0)
        fitted.append(g("Pad", x, pads))
    return fitted


def _checked(
    g: Builder, op: Op, h0: Value, cells: Sequence[Cell], bits: Values, *, for_tensorrt: bool
) -> Value:
    """Return h0, through a node that fails unless the node has the cell that its flags select.

    TensorRT's parser computes with no more than 64 numbers. So there a program whose words differ,
    and not its length, makes the state NaN instead.
    """
    words = g.attribute("program", ir.AttributeType.INTS)
    numbers = [g("Unsqueeze", g.attribute(spec.name), g.ints(0)) for spec in op.attributes[1:]]
    heads = np.array([[len(c.words), *c[1 : len(op.attributes)]] for c in cells], np.int64)
    h0 = checked(g, h0, distance(g, g("Concat", g("Shape", words), *numbers, axis=0), heads, bits))

    longest = int(heads[:, 0].max())
    table = np.array([np.pad(c.words, (0, longest - len(c.words))) for c in cells], np.int64)
    zeros = g("Expand", g.ints(0), g.ints(longest))
    padded = g("Slice", g("Concat", words, zeros, axis=0), g.ints(0), g.ints(longest))
    difference = distance(g, padded, table, bits)
    if not for_tensorrt:
        return checked(g, h0, difference)
    return g("Where", g("Equal", difference, g.ints(0)), h0, g.number(math.nan, like=h0))
