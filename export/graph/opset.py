"""Bringing an older model to the operator set that the fallback functions need."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from trtrnn.export.graph.editing import inline_functions
from trtrnn.export.graph.onnx_api import convert_version
from trtrnn.export.graph.queries import all_values, constant, default_opset, is_onnx_op

OPSET = 18
IR_VERSION = 8  # This is the first version of the file format that has functions.


def upgraded(model: ir.Model) -> ir.Model:
    """Return the model at opset 18 or later. Use only the result, since `model` is changed too."""
    if model.ir_version < 4:  # Such a file must list its weights as inputs, yet they are constant.
        RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, IR_VERSION)
    if (opset := default_opset(model)) >= OPSET:
        return model
    if opset == 10:
        _refuse_shrinking_resize(model)
    if opset == 8 and any(is_onnx_op(node, "Scan") for node in model.graph.all_nodes()):
        raise ValueError(
            f"trtrnn's nodes need opset {OPSET}, and a Scan of opset 8 cannot be converted. "
            "Export at opset 9 or later."
        )
    inline_functions(model, set(model.functions.values()))  # The converter would drop them.
    outputs = [(value.type, value.shape) for value in model.graph.outputs]
    _forget_shapes(model)
    try:
        model = convert_version(model, OPSET)
    except ValueError as error:
        raise ValueError(
            f"trtrnn's nodes need opset {OPSET}, and ONNX cannot convert the file from opset "
            f"{opset}: {error}"
        ) from error
    for value, declared in zip(model.graph.outputs, outputs, strict=True):
        value.type, value.shape = declared
    return model


def _forget_shapes(model: ir.Model) -> None:
    """Drop all but the inputs' shapes. Files often state wrong ones, which stop the converter."""
    for value in all_values(model):
        if value.is_graph_input():
            continue
        if value.is_initializer():  # An initializer's tensor states its own type and shape.
            value.type = value.shape = None
        elif isinstance(value.type, ir.TensorType):
            value.shape = None


def _refuse_shrinking_resize(model: ir.Model) -> None:
    """Refuse a nearest Resize that may shrink. It rounds up at opset 10, and down afterwards."""
    for node in model.graph.all_nodes():
        if is_onnx_op(node, "Resize") and node.attributes.get_string("mode") in (None, "nearest"):
            scales = constant(node.inputs[1])
            if scales is None or (scales < 1).any():
                raise ValueError(
                    f"trtrnn's nodes need opset {OPSET}, and converting from opset 10 may change "
                    f"the results of the Resize node {node.name!r}. Export at opset 11 or later."
                )
