"""A second function for each layer, from which TensorRT's own parser builds a product and a plugin.

trtrnn's builder splits the layer nodes first, but trtexec and other programs parse a file as it is.
Within a function, the parser of TensorRT-RTX 1.7 looks for plugins only in subgraphs, and there it
reads 0 for any attribute of the calling node. So this function has a branch for each variant, or
set of attributes, among the file's nodes. The parser inlines the branch that a node's flags select.

ONNX Runtime crashes on such nested branches. It never sees them, since the function is in a domain
that no node uses. TensorRT ignores domains, and takes the first function with the node's name.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from trtrnn.export.graph.fallbacks.builder import Builder, Values, function_attribute, inputs_of
from trtrnn.export.graph.layers import CONSTANT_WEIGHTS, named_attributes
from trtrnn.export.graph.queries import TENSORRT_DOMAIN
from trtrnn.native import DOMAIN, DOMAIN_VERSION, Op

_FLAG = "variant_bit_"

Variant = Mapping[str, int]


def mark_variants(nodes: Sequence[ir.Node]) -> tuple[list[Variant], list[str]]:
    """Give each node the bits of its variant's index. Return the variants and the flags' names."""
    own = [named_attributes(node) for node in nodes]
    for attributes in own:
        del attributes["input_size"]  # No function reads this.
    variants: list[Variant] = [each for i, each in enumerate(own) if each not in own[:i]]
    flags = [f"{_FLAG}{bit}" for bit in range((len(variants) - 1).bit_length())]
    for node, attributes in zip(nodes, own, strict=True):
        for name in [name for name in node.attributes if name.startswith(_FLAG)]:
            del node.attributes[name]
        for bit, name in enumerate(flags):
            is_set = np.array(variants.index(attributes) >> bit & 1, bool)
            node.attributes[name] = ir.AttrTensor(name, ir.tensor(is_set))
    return variants, flags


def make_tensorrt_function(
    op: Op,
    body: Callable[..., Values],
    opset: int,
    variants: Sequence[Variant],
    flags: Sequence[str],
) -> ir.Function:
    g, inputs = Builder(), inputs_of(op)
    bits = [g.attribute(name, ir.AttributeType.TENSOR) for name in flags]
    operands = inputs | {"padding": _checked(g, inputs["padding"], variants, bits)}

    def choose(among: Sequence[Variant], bit: int) -> Values:
        if len(among) > 1:
            return g.branch(
                bits[bit], lambda: choose(among[1::2], bit + 1), lambda: choose(among[::2], bit + 1)
            )
        g.literals = among[0]
        return body(g, **operands)

    if bits:
        results = choose(variants, 0)
    else:  # A single variant needs a subgraph too.
        always = g("Constant", value=ir.tensor(np.array(True)))
        results = g.branch(
            always, lambda: choose(variants, 0), lambda: [inputs["input"]] * len(op.outputs)
        )
    outputs = dict(zip((port.name for port in op.outputs), results, strict=True))
    attributes = map(
        function_attribute, [*(spec.name for spec in op.attributes), CONSTANT_WEIGHTS, *flags]
    )
    opsets = {"": opset, DOMAIN: DOMAIN_VERSION}
    return g.function(TENSORRT_DOMAIN, op.name, list(inputs.values()), outputs, attributes, opsets)


def _checked(g: Builder, x: Value, variants: Sequence[Variant], bits: Values) -> Value:
    """Return the integers x, through a node that fails if the attributes were edited since."""
    index = g("Constant", value_int=0)
    for bit in reversed(bits):
        index = g("Add", g("Add", index, index), g("Cast", bit, to=int(ir.DataType.INT64)))
    table = np.array([list(variant.values()) for variant in variants], np.int64)
    flagged = g("Gather", g("Constant", value=ir.tensor(table)), index)
    actual = g("Concat", *(g("Unsqueeze", g.attribute(n), g.ints(0)) for n in variants[0]), axis=0)
    distance = g("ReduceSum", g("Abs", g("Sub", actual, flagged)))
    zero = g("Reshape", g.ints(0), g("Add", g.ints(1), distance))
    g.nodes[-1].name = "the_node_was_edited_so_call_trtrnn_export_finalize"
    return g("Add", x, g("CastLike", zero, x))
