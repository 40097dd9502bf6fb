"""Refusing the nodes that do the same at the batch sizes that are tried, but not at all others."""

import numpy as np
import onnx_ir as ir

from trtrnn.export.graph.data_flow import operand
from trtrnn.export.graph.lifting.integers import Linear
from trtrnn.export.graph.lifting.tensors import Tensors, UsesBatchSize

# Exporters write a bound of at least this size for a slice that runs to the end.
_NO_BOUND = 2**24


def check_on_sizes(t: Tensors, node: ir.Node) -> None:
    """Refuse an Equal that holds at some size, and a Div of a size that leaves a remainder."""
    if node.op_type not in ("Equal", "Div"):
        return
    first, second = filter(None, node.inputs)
    pairs = list(np.broadcast(t.integers(first), t.integers(second)))
    if not any(isinstance(item, Linear) and item.terms for pair in pairs for item in pair):
        return
    if node.op_type == "Div":
        if (t.array(first) % t.array(second)).any():
            raise UsesBatchSize
    elif any(_may_vanish(a - b) for a, b in pairs):
        raise UsesBatchSize


def _may_vanish(difference: Linear) -> bool:
    """Return whether a number that changes with some sizes may be 0 while they are all above 0."""
    factors = [factor for _, factor in difference.terms]
    parts = [*factors, difference.offset + sum(factors)]
    return bool(factors) and min(parts) <= 0 <= max(parts)


def check_move(t: Tensors, node: ir.Node) -> None:
    """Refuse a Slice that would cut a larger batch, and note a Squeeze that would drop one of 1."""
    if not (t.f.is_dynamic and node.op_type in ("Slice", "Squeeze")):
        return
    data, *arguments = filter(None, node.inputs)
    shape = t.rows(data).elements.shape
    if node.op_type == "Squeeze":
        t.f.squeezes_batch |= not arguments and t.f.batch in shape
        return
    starts, ends = (t.integers(bounds) for bounds in arguments[:2])
    axes = t.array(given) if (given := operand(node, 3)) else range(len(starts))
    for axis, *bounds in zip(axes, starts, ends, strict=True):
        size = shape[axis]
        limits = (abs(bound.offset) for bound in bounds if bound.is_constant)
        if size % t.f.batch == 0 and any(size <= limit < _NO_BOUND for limit in limits):
            raise UsesBatchSize
