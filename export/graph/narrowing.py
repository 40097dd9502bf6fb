"""Bringing a model to the precision and the type of weights that the user asked for."""

from collections.abc import Mapping

import onnx_ir as ir

from trtrnn.export.graph.declarations import declare_outputs, declared_dtype
from trtrnn.export.graph.editing import Editor
from trtrnn.export.graph.fallbacks.attach import attach_functions
from trtrnn.export.graph.layer_splitting import split_layer
from trtrnn.export.graph.layers import layer_nodes, named_attributes
from trtrnn.export.graph.precision import PRECISIONS, autocast
from trtrnn.export.graph.quantization import QUANTIZATIONS, Quantization, quantize_layers
from trtrnn.native import WEIGHT_TYPES, DType


def check_options(precision: object, quantize: object) -> None:
    if precision not in list(PRECISIONS):
        raise ValueError(f"precision must be one of {list(PRECISIONS)}, got {precision!r}")
    if quantize not in [None, *QUANTIZATIONS]:
        raise ValueError(f"quantize must be one of {list(QUANTIZATIONS)} or None, got {quantize!r}")


def check_precision(model: ir.Model, precision: str) -> None:
    """Raise unless the model can be cast to this precision."""
    weights = {declared_dtype(value) for value in model.graph.initializers.values()}
    others = weights & {ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE}
    if precision != "fp32" and others:
        raise ValueError(
            f"precision={precision!r} needs a float32 model, got weights of {others.pop()}. "
            "Start from the float32 file, or export model.float()."
        )


def narrow(
    model: ir.Model, precision: str, quantize: str | None, unfused: Mapping[str, str]
) -> Quantization | None:
    """Quantize the layer nodes and cast the rest, and attach the functions that are then needed.

    Quantized layers compute in float32 at any precision. `unfused` are the recurrent nodes that
    are no layer nodes, with the reason for each.
    """
    quantization = quantize_layers(model, quantize, unfused) if quantize else None
    if precision != "fp32":
        g = Editor(model)
        for node in layer_nodes(model):
            if WEIGHT_TYPES[named_attributes(node)["weight_type"]] == DType.FLOAT32:
                split_layer(g, node)
        declare_outputs(model)
        autocast(model, PRECISIONS[precision])
    attach_functions(model)
    return quantization
