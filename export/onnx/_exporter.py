"""From a PyTorch model to an ONNX file."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trtrnn._extras import require
from trtrnn.export._files import PathLike, replacing
from trtrnn.export.onnx._axes import name_axes
from trtrnn.export.onnx._fallbacks import attach_functions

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
        file.write(proto.SerializeToString())
