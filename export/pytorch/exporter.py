"""Exporting a PyTorch model to an ONNX file."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from trtrnn.export.base.errors import MismatchError
from trtrnn.export.base.files import PathLike, staging
from trtrnn.export.graph.narrowing import check_options
from trtrnn.export.graph.quantization import Quantization
from trtrnn.export.runtime.comparison import check_tolerance
from trtrnn.extras import require
from trtrnn.loops.report import LoopReport

if TYPE_CHECKING:
    import torch


@dataclasses.dataclass(frozen=True)
class ExportReport:
    """What `to_onnx` did."""

    route: str
    """What wrote the file: "torch.export", "strict torch.export" or "TorchScript", followed by
    ", narrower axes" if some free axes had to be fixed."""
    verified: bool
    """Whether the file was compared with the model."""
    quantization: Quantization | None = None
    """Which layers `quantize` narrowed, and their size before and after."""
    error: float | None = None
    """The largest difference from the model's results, if the file was narrowed and verified."""
    tolerance: float | None = None
    """The limit for that error."""
    loops: tuple[LoopReport, ...] = ()
    """The Python loops over time in the model, and whether each became a node."""
    states: tuple[str, ...] = ()
    """The inputs of a streaming file that are states."""
    chunk_multiple: int = 1
    """The number that the length of a streaming file's chunks must be a multiple of."""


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
    quantize: Literal["int8", "fp16"] | None = None,
    standard: bool = False,
    streaming: bool = False,
    verify: Any = True,
    tolerance: float | None = None,
) -> ExportReport:
    """Export `model`, as in eval mode, with one node and its fallback function for each layer.

    A copy of the model is converted first, as by `trtrnn.convert`, and its Python loops over time
    are lifted. A warning names each loop that is not. Every input axis that the model leaves free
    stays dynamic, whatever its size in the example. If `torch.export` fails, other routes are
    tried, and a warning names the one that worked. A failure leaves `path` as it was.

    Args:
        args, kwargs: an example call. `args` is a tuple, or one argument.
        input_names, output_names: names for the tensors among the arguments and the results, in
            order. The names may be nested in the same way as the tensors.
        dynamic_shapes: the dynamic axes of some inputs, as in {"x": {0: "time"}}, or in
            torch.export's form. Their other axes are fixed.
        precision: the type in which a float32 model stores its weights and computes its products.
            Inputs, outputs and states stay float32.
        quantize: the type in which the recurrent layers store their weights, for speed on a CPU.
        standard: write ONNX's own operators only.
        streaming: write a file that takes a sequence a chunk at a time, for `Runner.stateful`.
            All that crosses time becomes inputs and outputs. What looks ahead is refused.
        verify: compare the file with PyTorch at several sizes, and raise `MismatchError` if their
            results differ. An example like `args`, or a list of them, is compared as well. A float
            stands for `tolerance`.
        tolerance: the largest difference allowed, as a fraction of an output's largest value. The
            default is 1e-3, or 3e-2 with 16-bit or quantized values, or 1e-1 with quantize="int8".
    """
    check_options(precision, quantize)
    if quantize and standard:
        raise ValueError("quantize needs trtrnn's nodes, so it cannot go with standard=True")
    examples, tolerance = _read_verify(verify, tolerance)
    for module in ("torch", "onnxscript"):
        require(module, extra="torch", purpose="trtrnn.export.to_onnx")
    if streaming:
        require("onnxruntime", extra="onnxruntime", purpose="to_onnx with streaming=True")
    if examples is not None:
        require("onnxruntime", extra="onnxruntime", purpose="to_onnx, unless verify=False,")
    from trtrnn.export.pytorch.checks import Checker
    from trtrnn.export.pytorch.graphs import GraphMaker
    from trtrnn.export.pytorch.routes import RouteSearch, cause_of
    from trtrnn.export.pytorch.source import Source, isolated
    from trtrnn.export.pytorch.streamer import Streamer, StreamingError
    from trtrnn.export.pytorch.verification import NarrowingError
    from trtrnn.export.pytorch.writing import Writer

    def export(source: Source) -> tuple[ExportReport, list[str]]:
        maker = GraphMaker(source, standard=standard and not streaming)
        streamer = Streamer(source, staged.parent) if streaming else None
        checker = None if examples is None else Checker(source, maker.assumptions, examples)
        writer = Writer(
            staged,
            checker,
            streamer,
            precision=precision,
            quantize=quantize,
            standard=standard,
            tolerance=tolerance,
        )
        route = RouteSearch(source, maker, writer.write, verifies=checker is not None).run()
        report = ExportReport(route, writer.verified, writer.quantization, *writer.narrowing_error)
        if streamer:
            states, multiple = tuple(streamer.record.states), streamer.multiple
            report = dataclasses.replace(report, states=states, chunk_multiple=multiple)
        return report, [*source.notes, *writer.notes]

    given = model, args, kwargs, input_names, output_names, dynamic_shapes
    with staging(path) as staged, isolated(model):
        source, failure = Source(*given, lifts=True, streaming=streaming), None
        try:
            report, notes = export(source)
        except (ValueError, MismatchError) as error:
            if not source.loops or isinstance(error, NarrowingError | StreamingError):
                raise
            try:
                report, notes = export(Source(*given, lifts=False, streaming=streaming))
            except (ValueError, MismatchError):
                raise error from error.__cause__
            failure = f"could then not be exported: {cause_of(error)}"
        unrolls = any(free.unrolls for free in source.free_axes)
        loops = source.loops.reports(unrolls=unrolls, failure=failure)
        for note in (*(f"{loop}." for loop in loops if loop.reason), *notes):
            warnings.warn(note, stacklevel=2)
    return dataclasses.replace(report, loops=loops)


def _read_verify(verify: Any, tolerance: Any) -> tuple[list[Any] | None, float | None]:
    """Return the user's examples, or None for no verification, and the tolerance."""
    if isinstance(verify, float) and tolerance is None:
        verify, tolerance = True, verify
    check_tolerance(tolerance)
    if isinstance(verify, int | np.bool_ | None):
        return [] if verify else None, tolerance
    return verify if isinstance(verify, list) else [verify], tolerance
