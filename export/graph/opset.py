"""Bringing an older file to the operator set that the fallback functions need."""

import copy

import onnx
import onnx.inliner
import onnx.version_converter
import onnx_ir as ir

from trtrnn.export.graph.editing import constant, is_stock
from trtrnn.export.graph.nodes import all_nodes, default_opset

_OPSET = 18
_IR_VERSION = 8  # the first with functions


def upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = model.graph
    if model.ir_version < 4:  # weights had to be listed as inputs, and were constant all the same
        weights = {tensor.name for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in weights]
        del graph.input[:]
        graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, _IR_VERSION)
    if (opset := default_opset(model)) >= _OPSET:
        return model
    if opset == 10:
        _refuse_shrinking_resize(model)
    if model.functions:  # the converter drops them
        model = onnx.inliner.inline_local_functions(model)
    # Published files often declare shapes that are wrong. Only the converter minds.
    outputs = copy.deepcopy(list(model.graph.output))
    for graph in (model.graph, *(a.g for node in all_nodes(model) for a in node.attribute)):
        for value in (*graph.value_info, *graph.output):
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    try:
        model = onnx.version_converter.convert_version(model, _OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ValueError(
            f"trtrnn's nodes need opset {_OPSET}, and ONNX cannot convert the file from opset "
            f"{opset}: {error}"
        ) from error
    for value, declared in zip(model.graph.output, outputs, strict=True):
        value.CopyFrom(declared)
    return model


def _refuse_shrinking_resize(model: onnx.ModelProto) -> None:
    """At opset 10 a nearest Resize rounds up where it shrinks, and once converted, down."""
    for node in ir.from_proto(model).graph.all_nodes():
        if is_stock(node, "Resize") and node.attributes.get_string("mode", "nearest") == "nearest":
            scales = constant(node.inputs[1])
            if scales is None or (scales < 1).any():
                raise ValueError(
                    f"trtrnn's nodes need opset {_OPSET}, and converting from opset 10 may change "
                    f"the results of the Resize node {node.name!r}. Export at opset 11 or later."
                )
