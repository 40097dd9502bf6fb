"""From a PyTorch model to an ONNX file."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import onnx

from trtrnn._extras import require
from trtrnn.export._files import PathLike, replacing
from trtrnn.export.onnx._axes import name_axes
from trtrnn.export.onnx._fallbacks import attach_functions
from trtrnn.export.onnx._model import custom_nodes, declared_types
from trtrnn.native import DType

if TYPE_CHECKING:
    import torch


def to_onnx(
    model: "torch.nn.Module",
    args: Any,
    path: PathLike,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> None:
    """Export `model`, as in eval mode, with one node and its fallback function for each layer.

    Every input axis that the model leaves free stays dynamic, time and batch among them, whatever
    its size in the example. A failure leaves `path` as it was.

    Args:
        args: example positional arguments of `model`: a tuple, or one tensor.
        input_names, output_names: names for the tensors among them, and among the results.
    """
    for module in ("torch", "onnxscript"):
        require(module, extra="torch", purpose="trtrnn.export.to_onnx")
    from trtrnn.export.onnx._tracing import trace

    with replacing(path) as file:
        proto = trace(model, args, input_names, output_names)
        name_axes(proto)
        attach_functions(proto)
        _check_state_types(proto)
        file.write(proto.SerializeToString())


def _check_state_types(model: onnx.ModelProto) -> None:
    """A 16-bit layer's state is float32 in the graph, and tracing lets it into any operator."""
    types, narrow = declared_types(model), (DType.FLOAT16, DType.BFLOAT16)
    if not any(types.get(node.input[0]) in narrow for node in custom_nodes(model)):
        return
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        raise TypeError(
            "the graph mixes types. In an exported 16-bit model a layer's final state is float32: "
            f"add .to(x.dtype) where the model computes with it. {str(error).splitlines()[0]}"
        ) from error
