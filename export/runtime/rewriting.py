"""Rewriting an ONNX file onto trtrnn's nodes or off them, and verifying the result."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from trtrnn.export.base.files import PathLike, existing_file, staging
from trtrnn.export.graph.declarations import declared_dtype
from trtrnn.export.graph.narrowing import check_options, check_precision, narrow
from trtrnn.export.graph.node_checks import check_nodes
from trtrnn.export.graph.onnx_api import fill_in_types
from trtrnn.export.graph.opset import upgraded
from trtrnn.export.graph.queries import all_nodes, all_values, custom_nodes
from trtrnn.export.graph.rewriter import RewriteReport, rewrite_model
from trtrnn.export.graph.standard import foreign_nodes, to_standard, use_stock_operators
from trtrnn.export.graph.storage import (
    data_name_for,
    read_model,
    refuse_overwriting_weights,
    save,
)
from trtrnn.export.runtime.comparison import check_tolerance, default_tolerance
from trtrnn.export.runtime.rewrite_checks import Baseline, Example
from trtrnn.extras import require


def rewrite(
    source: PathLike,
    target: PathLike,
    *,
    precision: Literal["fp32", "fp16", "bf16"] = "fp32",
    quantize: Literal["int8", "fp16"] | None = None,
    standard: bool = False,
    verify: bool | Example | Sequence[Example] = True,
    tolerance: float | None = None,
) -> RewriteReport:
    """Write `source` to `target` with trtrnn's nodes for its recurrences.

    Those are LSTM, GRU, RNN and DynamicQuantizeLSTM nodes, Scan and Loop nodes, and LSTM and GRU
    steps in plain operators. The report says why any of them stays. If any is replaced, a file
    below opset 18 is converted to that opset. A failure leaves `target` as it was.

    Args:
        precision: the type in which a float32 model stores its weights and computes its products.
            Inputs, outputs and states stay float32.
        quantize: the type in which the recurrent layers store their weights, for speed on a CPU.
        standard: go the other way, and replace trtrnn's nodes and all functions with ONNX's own
            operators: LSTM, GRU and RNN where they can say a layer, and Scan elsewhere.
        verify: with `standard`, `quantize` or "fp16", compare the results with those from before,
            and raise `MismatchError` if they differ too much. True makes up the inputs. Real ones,
            as a dict of arrays or a list of such dicts, say more. A file in "bf16" is not verified.
        tolerance: the largest difference allowed, as a fraction of an output's largest value. The
            default is 1e-3, or 3e-2 in 16 bits, or 1e-1 in int8.
    """
    check_options(precision, quantize)
    check_tolerance(tolerance)
    if quantize and standard:
        raise ValueError("quantize needs trtrnn's nodes, so it cannot go with standard=True")
    examples = _read_verify(verify)
    model = read_model(file := existing_file(source))
    types = {declared_dtype(value) for value in all_values(model)} if standard else set()
    # ONNX Runtime cannot run bfloat16 on the CPU.
    is_in_bf16 = precision == "bf16" or ir.DataType.BFLOAT16 in types
    if is_in_bf16 or (precision == "fp32" and not quantize and not standard):
        if examples or tolerance is not None:
            raise ValueError(
                "inputs to verify on and a tolerance serve only a file that is quantized or in "
                "fp16, or that becomes standard. ONNX Runtime cannot run one in bf16. Otherwise "
                "use: trtrnn verify"
            )
        examples = None
    if examples is not None:
        require("onnxruntime", extra="onnxruntime", purpose="Verifying a rewritten file")
    refuse_overwriting_weights(file, Path(target))
    check_nodes(model)
    check_precision(model, precision)
    with staging(target) as staged:
        data_name = data_name_for(model, file, Path(target))
        if standard:
            # A rounding error may move a quantized value to the neighbouring step.
            quantizes = any(node.op_type.endswith("QuantizeLinear") for node in all_nodes(model))
            is_coarse = quantizes or precision != "fp32" or ir.DataType.FLOAT16 in types
            limit = default_tolerance(model, has_16_bits=is_coarse)
            baseline = None if examples is None else Baseline.of_a_file(file, examples)
            model, report = _as_standard(model, precision)
        else:
            model, report, unfused = rewrite_model(
                model,
                freezes_weights=bool(quantize) or precision != "fp32",
                quantizes=bool(quantize),
            )
            if precision != "fp32":
                fill_in_types(model := upgraded(model))
            baseline = None if examples is None else Baseline.of(model, examples, staged.parent)
            quantization = narrow(model, precision, quantize, unfused)
            report = dataclasses.replace(report, quantization=quantization)
            limit = default_tolerance(model, has_16_bits=True)
        save(model, staged, data_name=data_name)
        if baseline is not None:
            limit = limit if tolerance is None else tolerance
            report = dataclasses.replace(
                report, error=baseline.check(staged, limit), tolerance=limit
            )
    return report


def _as_standard(model: ir.Model, precision: str) -> tuple[ir.Model, RewriteReport]:
    if custom_nodes(model) or precision != "fp32":
        model = upgraded(model)
    became = {}
    if precision != "fp32":
        became = use_stock_operators(model)  # These stay float32, or their states would be rounded.
        fill_in_types(model)
        narrow(model, precision, None, {})
    became |= to_standard(model)
    return model, RewriteReport(tuple(became), foreign_nodes(model), operators=became)


def _read_verify(verify: object) -> list[Example] | None:
    """Return the user's examples, or None for no verification."""
    if isinstance(verify, bool | np.bool_):
        return [] if verify else None
    examples: list[Any] = list(verify) if isinstance(verify, list | tuple) else [verify]
    if not all(isinstance(example, Mapping) for example in examples):
        raise TypeError(
            "verify must be True, False, a dict of arrays by input name or a list of such dicts, "
            f"got {type(verify).__name__}"
        )
    return examples
