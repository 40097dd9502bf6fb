"""Writing a traced graph to a file, in the precision and form that were asked for, and verified."""

import functools
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from trtrnn.export.base.temporary import temporary_folder
from trtrnn.export.graph.declarations import declare_outputs
from trtrnn.export.graph.fallbacks.attach import attach_functions
from trtrnn.export.graph.layer_fusion import fuse_layers
from trtrnn.export.graph.narrowing import check_precision, narrow
from trtrnn.export.graph.onnx_api import infer_shapes
from trtrnn.export.graph.precision import separate_transposes
from trtrnn.export.graph.quantization import Quantization
from trtrnn.export.graph.queries import all_values
from trtrnn.export.graph.standard import to_standard, use_stock_operators
from trtrnn.export.graph.storage import save
from trtrnn.export.pytorch.checks import Check, Checker
from trtrnn.export.pytorch.graphs import Traced
from trtrnn.export.pytorch.streamer import Streamer
from trtrnn.export.pytorch.verification import verify_file
from trtrnn.export.runtime.comparison import default_tolerance, is_void

# The relative size of a few rounding errors.
_ROUNDING, _ROUNDING_IN_16_BITS = 2.0**-22, 2.0**-10


class _Limit(NamedTuple):
    tolerance: float
    rounding: float


class Writer:
    """Writes any number of graphs to one file. Without a `checker` it verifies none."""

    def __init__(
        self,
        file: Path,
        checker: Checker | None,
        streamer: Streamer | None,
        *,
        precision: str,
        quantize: str | None,
        standard: bool,
        tolerance: float | None,
    ) -> None:
        self._file, self._checker, self._streamer = file, checker, streamer
        self._precision, self._standard, self._tolerance = precision, standard, tolerance
        self._quantize = quantize
        self.notes: list[str] = []
        """The warnings about the last graph."""
        self.verified = False
        self.quantization: Quantization | None = None
        self.narrowing_error: tuple[float, float] | tuple[None, None] = None, None
        """The error of the last graph and its limit, if that graph was narrowed and verified."""

    def write(self, traced: Traced) -> None:
        """Write the graph, and raise a MismatchError if it does not give the model's results."""
        traced = self._streamer.convert(traced) if self._streamer else traced
        graph, precision = traced.model, self._precision
        unfused = fuse_layers(graph)
        separate_transposes(graph)
        declare_outputs(graph)
        attach_functions(graph)
        types = {value.dtype for value in all_values(graph)}
        has_16_bits = bool(types & {ir.DataType.FLOAT16, ir.DataType.BFLOAT16})
        check_precision(graph, precision)
        checks = self._checks(traced, runs=ir.DataType.BFLOAT16 not in types)
        self.verified = bool(checks)

        narrowed_to = self._quantize or (None if precision == "fp32" else precision)
        if narrowed_to:
            if checks:
                with temporary_folder(self._file.parent) as folder:
                    self._save(graph, wide := Path(folder, self._file.name))
                    self._verify(wide, checks, self._limit(graph, coarse=has_16_bits))
            if self._standard:  # These stay float32, or their states would be rounded.
                use_stock_operators(graph)
            self.quantization = narrow(graph, precision, self._quantize, unfused)
        written = self._save(graph, self._file)
        if has_16_bits:
            _check_state_types(written)
        if checks and precision != "bf16":
            # Two runtimes may round a quantized value to neighbouring steps.
            quantizes = any(node.op_type == "QuantizeLinear" for node in graph.graph.all_nodes())
            limit = self._limit(graph, coarse=has_16_bits or bool(narrowed_to) or quantizes)
            error = self._verify(self._file, checks, limit, narrowed_to)
            if narrowed_to:
                self.narrowing_error = error, limit.tolerance

    def _checks(self, traced: Traced, *, runs: bool) -> list[Check]:
        self.notes = []
        if self._checker is None:
            return []
        if not runs:
            self.notes.append(
                "the file was not verified, since ONNX Runtime cannot run bfloat16 on the CPU. "
                "Export the float32 model with precision='bf16' instead."
            )
            return []
        multiple = self._streamer.multiple if self._streamer else 1
        checks, unchecked = self._checker.checks(traced.dynamic, multiple)
        names = self._checker.input_names
        for index, dim in (free.first for free in unchecked):
            self.notes.append(
                f"axis {dim} of {names[index]!r} was verified at the "
                "example's size only, since the model refused every other that was tried. Pass "
                "examples of other sizes as verify=[...]."
            )
        for name in checks[0].expected if checks else ():
            arrays = [array for check in checks if (array := check.expected[name]).size]
            if arrays and all(map(is_void, arrays)):
                self.notes.append(
                    f"output {name!r} was not verified, since the model gave no finite numbers "
                    "for it. Use an example with real values."
                )
        return checks

    def _save(self, graph: ir.Model, file: Path) -> ir.Model:
        if self._standard:
            to_standard(graph := graph.clone())
        save(graph, file)
        return graph

    def _limit(self, graph: ir.Model, *, coarse: bool) -> _Limit:
        default = default_tolerance(graph, has_16_bits=coarse)
        tolerance = default if self._tolerance is None else self._tolerance
        return _Limit(tolerance, _ROUNDING_IN_16_BITS if coarse else _ROUNDING)

    def _verify(
        self, file: Path, checks: list[Check], limit: _Limit, narrowed_to: str | None = None
    ) -> float:
        assert self._checker is not None
        with_rounding = functools.partial(self._checker.with_rounding, error=limit.rounding)
        record = self._streamer.record if self._streamer else None
        error, notes = verify_file(
            file, checks, limit.tolerance, with_rounding, narrowed_to, record
        )
        self.notes += notes
        return error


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
