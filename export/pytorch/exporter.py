"""Exporting a PyTorch model to an ONNX file."""

import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import onnx_ir as ir

from trtrnn.export.base.files import PathLike, staging
from trtrnn.export.graph.fallbacks.attach import attach_functions
from trtrnn.export.graph.onnx_api import infer_shapes
from trtrnn.export.graph.precision import PRECISIONS, autocast
from trtrnn.export.graph.queries import all_values
from trtrnn.export.graph.storage import save
from trtrnn.export.pytorch.verification import verify_file
from trtrnn.export.runtime.comparison import TOLERANCE, TOLERANCE_IN_16_BITS
from trtrnn.extras import require

if TYPE_CHECKING:
    import torch


def to_onnx(
    model: "torch.nn.Module",
    args: Any,
    path: PathLike,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[Any] | None = None,
    output_names: Sequence[Any] | None = None,
    dynamic_shapes: Mapping[str, Any] | Sequence[Any] | None = None,
    precision: Literal["fp32", "fp16", "bf16"] = "fp32",
    standard: bool = False,
    verify: bool = True,
) -> None:
    """Export `model`, as in eval mode, with one node and its fallback function for each layer.

    A copy of the model is converted first, as by `trtrnn.convert`. Every input axis that the model
    leaves free stays dynamic, whatever its size in the example. A failure leaves `path` as it was.

    Args:
        args, kwargs: an example call. `args` is a tuple, or one argument.
        input_names, output_names: names for the tensors among the arguments and the results, in
            order. The names may be nested in the same way as the tensors.
        dynamic_shapes: the dynamic axes of some inputs, as in {"x": {0: "time"}}, or in
            torch.export's form. Their other axes are fixed.
        precision: the type in which a float32 model stores its weights and computes its products.
            Inputs, outputs and states stay float32.
        standard: write ONNX's own operators only.
        verify: compare the file with PyTorch at several sizes, and raise `MismatchError` if their
            results differ.
    """
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {list(PRECISIONS)}, got {precision!r}")
    for module in ("torch", "onnxscript"):
        require(module, extra="torch", purpose="trtrnn.export.to_onnx")
    if verify:
        require("onnxruntime", extra="onnxruntime", purpose="to_onnx, unless verify=False,")
    from trtrnn.export.pytorch.source import Source
    from trtrnn.export.pytorch.standard import lower

    def write(graph: ir.Model, file: Path) -> ir.Model:
        if standard:
            lower(graph := graph.clone())
        save(graph, file)
        return graph

    with staging(path) as staged:
        source = Source(model, args, kwargs)
        graph = source.graph(input_names, output_names, dynamic_shapes, standard=standard)
        attach_functions(graph)
        types = {value.dtype for value in all_values(graph)}
        has_16_bits = bool(types & {ir.DataType.FLOAT16, ir.DataType.BFLOAT16})
        _check_precision(graph, precision)
        if verify and ir.DataType.BFLOAT16 in types:
            verify = False
            warnings.warn(
                "the file was not verified, since ONNX Runtime cannot run bfloat16 on the CPU. "
                "Export the float32 model with precision='bf16' instead.",
                stacklevel=2,
            )
        checks = source.checks(graph.graph) if verify else []

        if precision != "fp32":
            if checks:
                with tempfile.TemporaryDirectory(dir=staged.parent) as folder:
                    write(graph, wide := Path(folder, staged.name))
                    verify_file(wide, checks, TOLERANCE)
            autocast(graph, PRECISIONS[precision])
        written = write(graph, staged)
        if has_16_bits:
            _check_state_types(written)
        if checks and precision != "bf16":
            loose = has_16_bits or precision == "fp16"
            verify_file(staged, checks, TOLERANCE_IN_16_BITS if loose else TOLERANCE)


def _check_precision(model: ir.Model, precision: str) -> None:
    weights = {value.dtype for value in model.graph.initializers.values()}
    others = weights & {ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE}
    if precision != "fp32" and others:
        raise ValueError(
            f"precision={precision!r} needs a float32 model, got weights of {others.pop()}. "
            "Export model.float()."
        )


def _check_state_types(model: ir.Model) -> None:
    """Refuse a graph in which one operator gets both a float32 state and 16-bit values.

    A 16-bit layer's state is float32 in the graph, and tracing does not check the types it meets.
    """
    try:
        infer_shapes(model, strict=True)
    except TypeError as error:
        raise TypeError(
            "the graph mixes types. In an exported 16-bit model a layer's final state is float32: "
            f"add .to(x.dtype) where the model computes with it. {str(error).splitlines()[0]}"
        ) from error
