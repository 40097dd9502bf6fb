"""Rewriting an ONNX file, and measuring the error if that narrows any of its values."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from trtrnn.export.base.errors import MismatchError
from trtrnn.export.base.files import PathLike, existing_file, staging
from trtrnn.export.base.specs import Arrays, TensorSpec
from trtrnn.export.base.temporary import temporary_folder
from trtrnn.export.graph.input_hints import read_hints
from trtrnn.export.graph.narrowing import check_options, check_precision, narrow
from trtrnn.export.graph.onnx_api import fill_in_types
from trtrnn.export.graph.opset import upgraded
from trtrnn.export.graph.rewriter import RewriteReport, rewrite_model
from trtrnn.export.graph.storage import (
    data_name_for,
    read_model,
    refuse_overwriting_weights,
    save,
)
from trtrnn.export.runtime.comparison import (
    check_tolerance,
    default_tolerance,
    error_of,
    is_void,
    sizes_text,
)
from trtrnn.export.runtime.loading import load
from trtrnn.export.runtime.made_up_inputs import made_up
from trtrnn.export.runtime.runner import Runner
from trtrnn.export.runtime.size_search import USUAL_STEPS, Sizes, SizeSearch, guarded_runner
from trtrnn.extras import require

Example = Mapping[str, Any]

_ADVICE = "Give real inputs with verify= or --input, or turn verification off."


def rewrite(
    source: PathLike,
    target: PathLike,
    *,
    precision: Literal["fp32", "fp16", "bf16"] = "fp32",
    quantize: Literal["int8", "fp16"] | None = None,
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
        verify: with `quantize` or "fp16", compare the results with the float32 ones, and raise
            `MismatchError` if they differ too much. True makes up the inputs. Real ones, as a dict
            of arrays or a list of such dicts, say more. A file in "bf16" cannot be verified.
        tolerance: the largest difference allowed, as a fraction of an output's largest value. The
            default is 3e-2 in 16 bits, and 1e-1 in int8.
    """
    check_options(precision, quantize)
    check_tolerance(tolerance)
    examples = _read_verify(verify)
    # ONNX Runtime cannot run bfloat16 on the CPU.
    if precision == "bf16" or (precision == "fp32" and not quantize):
        if examples or tolerance is not None:
            raise ValueError(
                "inputs to verify on and a tolerance serve only a file that is quantized or in "
                "fp16. ONNX Runtime cannot run one in bf16. Otherwise use: trtrnn verify"
            )
        examples = None
    if examples is not None:
        require("onnxruntime", extra="onnxruntime", purpose="Verifying a narrowed file")
    model = read_model(file := existing_file(source))
    refuse_overwriting_weights(file, Path(target))
    check_precision(model, precision)
    with staging(target) as staged:
        data_name = data_name_for(model, file, Path(target))
        model, report, unfused = rewrite_model(
            model, freezes_weights=bool(quantize) or precision != "fp32", quantizes=bool(quantize)
        )
        if precision != "fp32":
            fill_in_types(model := upgraded(model))
        expected = None if examples is None else _results(model, examples, staged.parent)
        quantization = narrow(model, precision, quantize, unfused)
        report = dataclasses.replace(report, quantization=quantization)
        save(model, staged, data_name=data_name)
        if expected is not None:
            limit = default_tolerance(model, has_16_bits=True) if tolerance is None else tolerance
            error = _verified_error(staged, expected, limit, is_made_up=not examples)
            report = dataclasses.replace(report, error=error, tolerance=limit)
    return report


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


def _results(
    model: ir.Model, examples: Sequence[Example], parent: Path
) -> list[tuple[Example, Arrays]]:
    """Return each example, or else made-up inputs, with the model's outputs for it."""
    with temporary_folder(parent) as folder:
        save(model, file := Path(folder, "wide.onnx"))
        try:
            runner = guarded_runner(file) or load(file)
        except ValueError as error:
            cause = str(error).removeprefix(f"ONNX Runtime cannot load {file}: ")
            raise ValueError(
                f"the file cannot be verified, since ONNX Runtime does not load it: {cause}"
            ) from error
        return [(inputs, runner.run(inputs)) for inputs in examples or [_made_up(file, runner)]]


def _made_up(file: Path, runner: Runner) -> Arrays:
    hints = read_hints(file)

    def inputs_at(sizes: Sizes) -> Arrays:
        def shape(spec: TensorSpec) -> tuple[int, ...]:
            return tuple(map(int, spec.with_sizes(sizes).shape or ()))

        return {spec.name: made_up(spec, shape(spec), sizes, hints) for spec in hints.specs}

    if (sizes := SizeSearch(runner, hints, inputs_at).nearest({}, USUAL_STEPS, 2)) is None:
        raise ValueError(f"the model refuses the inputs that were made up to verify it. {_ADVICE}")
    return inputs_at(sizes)


def _verified_error(
    file: Path, expected: Sequence[tuple[Example, Arrays]], tolerance: float, *, is_made_up: bool
) -> float:
    """Return the largest error on the kernels and on the fallbacks, or raise if it is too large."""
    errors = []
    for native in (True, False):
        runner = load(file, native=native)
        for inputs, wanted in expected:
            for name, actual in runner.run(inputs).items():
                # An output that is a sequence or a map is no array.
                if not isinstance(actual, np.ndarray) or is_void(wanted[name]):
                    continue
                errors.append(error_of(actual, wanted[name]))
                if errors[-1] > tolerance:
                    arrays = {name: np.asarray(array) for name, array in inputs.items()}
                    noise = f" The inputs were noise. {_ADVICE}" if is_made_up else ""
                    raise MismatchError(
                        f"at {sizes_text(arrays)}, output {name!r} differs from the float32 one by "
                        f"{errors[-1]:.2g} (the limit is {tolerance:g}). No file was written. "
                        f"Choose a wider type, or a larger tolerance.{noise}"
                    )
        del runner  # This frees its weights before the next session loads them again.
    if not errors:
        raise ValueError(f"the model gave no finite numbers to verify it by. {_ADVICE}")
    return max(errors)
