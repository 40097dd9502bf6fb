"""Writing a traced graph to a file, in the precision and form that were asked for, and verified."""

import functools
from pathlib import Path

import onnx_ir as ir

from trtrnn.export.base.temporary import temporary_folder
from trtrnn.export.graph.fallbacks.attach import attach_functions
from trtrnn.export.graph.onnx_api import infer_shapes
from trtrnn.export.graph.precision import PRECISIONS, autocast
from trtrnn.export.graph.queries import all_values
from trtrnn.export.graph.storage import save
from trtrnn.export.pytorch.checks import Check, Checker
from trtrnn.export.pytorch.graphs import Traced
from trtrnn.export.pytorch.standard import lower
from trtrnn.export.pytorch.verification import verify_file
from trtrnn.export.runtime.comparison import TOLERANCE, TOLERANCE_IN_16_BITS, is_void

# The relative size of a few rounding errors.
_ROUNDING, _ROUNDING_IN_16_BITS = 2.0**-22, 2.0**-10


class Writer:
    """Writes any number of graphs to one file. Without a `checker` it verifies none."""

    def __init__(
        self,
        file: Path,
        checker: Checker | None,
        *,
        precision: str,
        standard: bool,
        tolerance: float | None,
    ) -> None:
        self._file, self._checker = file, checker
        self._precision, self._standard, self._tolerance = precision, standard, tolerance
        self.notes: list[str] = []
        """The warnings about the last graph."""
        self.verified = False

    def write(self, traced: Traced) -> None:
        """Write the graph, and raise a MismatchError if it does not give the model's results."""
        graph, precision = traced.model, self._precision
        attach_functions(graph)
        types = {value.dtype for value in all_values(graph)}
        has_16_bits = bool(types & {ir.DataType.FLOAT16, ir.DataType.BFLOAT16})
        _check_precision(graph, precision)
        checks = self._checks(traced, runs=ir.DataType.BFLOAT16 not in types)
        self.verified = bool(checks)

        if precision != "fp32":
            if checks:
                with temporary_folder(self._file.parent) as folder:
                    self._save(graph, wide := Path(folder, self._file.name))
                    self._verify(wide, checks, coarse=False)
            autocast(graph, PRECISIONS[precision])
        written = self._save(graph, self._file)
        if has_16_bits:
            _check_state_types(written)
        if checks and precision != "bf16":
            # Two runtimes may round a quantized value to neighbouring steps.
            quantizes = any(node.op_type == "QuantizeLinear" for node in graph.graph.all_nodes())
            self._verify(self._file, checks, coarse=has_16_bits or precision == "fp16" or quantizes)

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
        checks, unchecked = self._checker.checks(traced.dynamic)
        for index, dim in (free.first for free in unchecked):
            self.notes.append(
                f"axis {dim} of {traced.model.graph.inputs[index].name!r} was verified at the "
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
            lower(graph := graph.clone())
        save(graph, file)
        return graph

    def _verify(self, file: Path, checks: list[Check], *, coarse: bool) -> None:
        assert self._checker is not None
        default = TOLERANCE_IN_16_BITS if coarse else TOLERANCE
        tolerance = default if self._tolerance is None else self._tolerance
        error = _ROUNDING_IN_16_BITS if coarse else _ROUNDING
        with_rounding = functools.partial(self._checker.with_rounding, error=error)
        self.notes += verify_file(file, checks, tolerance, with_rounding)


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
