"""Writing an op of the table as a node of the graph that torch.onnx.export is tracing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtrnn.native import DOMAIN, DOMAIN_VERSION, Attributes, Op
from trtrnn.ops.launcher import TORCH_TYPES, Inputs, core_type
from trtrnn.ops.shape_rules import output_types, shapes_of


def exporting_to_onnx() -> bool:
    # The first test is far cheaper than the second, and is nearly always false.
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def emit_node(op: Op, inputs: Inputs, attributes: Attributes) -> Sequence[Tensor]:
    """Add the op's node to the graph, and return its outputs."""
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
