"""Writing an op of the table as a node of the graph that torch.onnx.export is tracing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtrnn.native import DOMAIN, DOMAIN_VERSION, Attributes, Op, core
from trtrnn.ops.launcher import TORCH_TYPES, Inputs, core_type
from trtrnn.ops.shape_rules import output_types, shapes_of
from trtrnn.ops.tracers import is_inside_onnx_export, is_traced


def exporting_to_onnx() -> bool:
    """Return whether `torch.onnx.export` is tracing this call."""
    return is_traced() and _can_emit()


def _can_emit() -> bool:
    if not is_inside_onnx_export():
        return False
    # Dynamo traces the branches of torch.cond, and cannot read the op table. This makes it record
    # the call, for the exporter to trace afterwards. Doing so at import would load the compiler.
    torch.compiler.allow_in_graph(emit_node)
    return True


# Dynamo must call this function instead of tracing it. See the same mark in `shape_rules`.
_can_emit._dynamo_marked_constant = True  # type: ignore[attr-defined]


def emit_node(name: str, inputs: Inputs, attributes: Attributes) -> Sequence[Tensor]:
    """Add the node with this name to the graph, and return its outputs."""
    op = core().ops[name]
    attributes = tuple(tuple(map(int, v)) if isinstance(v, tuple) else int(v) for v in attributes)
    named: dict[str, Any] = {
        spec.name: v for spec, v in zip(op.attributes, attributes, strict=True)
    }
    # The attributes fix some sizes, which the file must then not call dynamic.
    for tensor, rule in zip(inputs, op.rules(attributes)[0], strict=True):
        for size, axis in zip(() if tensor is None else tensor.shape, rule.axes, strict=False):
            if axis.input < 0:
                torch._check(size == axis.factor)
    outputs = output_types(op, inputs, attributes)
    return torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{op.name}",
        node_inputs(op, inputs, attributes),
        # Without a namespace, TensorRT builds the fallback function and ignores the plugin.
        {**named, "plugin_namespace": DOMAIN},
        dtypes=[dtype for dtype, _ in outputs],
        shapes=[shape for _, shape in outputs],
        version=DOMAIN_VERSION,
    )


def node_inputs(op: Op, inputs: Inputs, attributes: Attributes) -> list[Tensor]:
    """Return the inputs with a neutral constant in place of each absent one.

    TensorRT cannot omit an input of a node that has a function.
    """
    first = inputs[0]
    assert first is not None
    dtype, shapes = core_type(op, 0, first.dtype), shapes_of(inputs)
    return [
        first.new_full(
            rule.placeholder_shape(shapes), rule.fill, dtype=TORCH_TYPES[op.dtype_of(port, dtype)]
        )
        if tensor is None
        else tensor
        for tensor, port, rule in zip(inputs, op.inputs, op.rules(attributes)[0], strict=True)
    ]
