"""The fallback function of the node that repeats a tensor."""

import onnx_ir as ir
from onnx_ir import Value

from trtrnn.export.graph.fallbacks.builder import Builder, Values


def tile_copies(g: Builder, *, x: Value) -> Values:
    return [g("Tile", x, g.attribute("reps", ir.AttributeType.INTS))]
