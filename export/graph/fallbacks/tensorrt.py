"""A second function for each layer, from which TensorRT's own parser builds a product and a plugin.

trtrnn's builder splits the layer nodes first, but trtexec and other programs parse a file as it is.
Within a function, the parser of TensorRT-RTX 1.7 looks for plugins only in subgraphs, and there it
reads 0 for any attribute of the calling node. So this function has a branch for each variant, or
set of attributes, among the file's nodes. The parser inlines the branch that a node's flags select.

ONNX Runtime crashes on such nested branches. It never sees them, since the function is in a domain
that no node uses. TensorRT ignores domains, and takes the first function with the node's name.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir import Value

from trtrnn.export.graph.fallbacks.builder import Branch, Builder, Values, function_of, inputs_of
from trtrnn.export.graph.layers import CONSTANT_WEIGHTS, named_attributes
from trtrnn.export.graph.queries import TENSORRT_DOMAIN
from trtrnn.native import WEIGHT_TYPES, DType, Op

_FLAG = "variant_bit_"
_EDITED = "the_node_was_edited_so_call_trtrnn_export_finalize"

Variant = Mapping[str, int]
_T = TypeVar("_T")


def variant_of(layer: ir.Node) -> Variant:
    attributes = named_attributes(layer)
    del attributes["input_size"]  # No function reads this.
    return attributes


def mark_variants(nodes: Sequence[ir.Node], own: Sequence[_T]) -> tuple[list[_T], list[str]]:
    """Give each node the bits of its own variant's index. Return the variants and flags' names.

    A node in int8 shares its index with no other, since the parser refuses to read a
    DequantizeLinear twice.
    """
    keys = [
        (each, node if _is_in_int8(node) else None) for node, each in zip(nodes, own, strict=True)
    ]
    distinct = [key for i, key in enumerate(keys) if key not in keys[:i]]
    flags = [f"{_FLAG}{bit}" for bit in range((len(distinct) - 1).bit_length())]
    for node, key in zip(nodes, keys, strict=True):
        for name in [name for name in node.attributes if name.startswith(_FLAG)]:
            del node.attributes[name]
        for bit, name in enumerate(flags):
            is_set = np.array(distinct.index(key) >> bit & 1, bool)
            node.attributes[name] = ir.AttrTensor(name, ir.tensor(is_set))
    return [variant for variant, _ in distinct], flags


def _is_in_int8(node: ir.Node) -> bool:
    return WEIGHT_TYPES[named_attributes(node).get("weight_type", 0)] == DType.INT8


def variant_index(g: Builder, bits: Values) -> Value:
    index = g("Constant", value_int=0)
    for bit in reversed(bits):
        index = g("Add", g("Add", index, index), g("Cast", bit, to=int(ir.DataType.INT64)))
    return index


def choose_variant(g: Builder, bits: Values, bodies: Sequence[Branch], *, idle: Values) -> Values:
    """Return the results of the body whose index has these bits, each written in a subgraph.

    `idle` are the results of the branch that is never taken, which a single body needs beside it.
    """

    def choose(among: Sequence[Branch], bit: int) -> Values:
        if len(among) == 1:
            return among[0]()
        return g.branch(
            bits[bit], lambda: choose(among[1::2], bit + 1), lambda: choose(among[::2], bit + 1)
        )

    if bits:
        return choose(bodies, 0)
    return g.branch(g("Constant", value=ir.tensor(np.array(True))), bodies[0], lambda: idle)


def make_tensorrt_function(
    op: Op,
    body: Callable[..., Values],
    opset: int,
    variants: Sequence[Variant],
    flags: Sequence[str],
) -> ir.Function:
    g, inputs = Builder(op), inputs_of(op)
    bits = [g.attribute(name, ir.AttributeType.TENSOR) for name in flags]
    table = np.array([list(variant.values()) for variant in variants], np.int64)
    actual = g("Concat", *(g("Unsqueeze", g.attribute(n), g.ints(0)) for n in variants[0]), axis=0)
    padding = checked(g, inputs["padding"], distance(g, actual, table, bits))
    operands = inputs | {"padding": padding}

    def body_for(variant: Variant) -> Values:
        g.literals = variant
        return body(g, **operands)

    bodies = [functools.partial(body_for, variant) for variant in variants]
    results = choose_variant(g, bits, bodies, idle=[inputs["input"]] * len(op.outputs))
    function = function_of(g, op, list(inputs.values()), results, [CONSTANT_WEIGHTS, *flags], opset)
    function.domain = TENSORRT_DOMAIN
    return function


def distance(g: Builder, actual: Value, table: NDArray[np.int64], bits: Values) -> Value:
    """Return a vector of one integer, which is 0 if the flags select a row that equals `actual`."""
    flagged = g("Gather", g("Constant", value=ir.tensor(table)), variant_index(g, bits))
    return g("ReduceSum", g("Abs", g("Sub", actual, flagged)))


def checked(g: Builder, x: Value, difference: Value) -> Value:
    """Return x, through a node that fails unless the `distance` of the node's attributes is 0."""
    zero = g("Reshape", g.ints(0), g("Add", g.ints(1), g("Min", difference, g.ints(1))))
    g.nodes[-1].name = f"{_EDITED}_{zero.name}"
    # The sum hides a wrong shape from the Add, whose failure would say less.
    return g("Add", x, g("CastLike", g("ReduceSum", zero), x))
