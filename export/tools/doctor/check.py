"""Comparing a route's results with those of the fallback functions in float64 NumPy."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx.reference.op_run import OpRun

from trtrnn.export.base.specs import Arrays
from trtrnn.export.base.temporary import temporary_folder
from trtrnn.export.graph.onnx_api import evaluate_model
from trtrnn.export.runtime.comparison import TOLERANCE, TOLERANCE_IN_16_BITS, error_of
from trtrnn.export.tools.doctor.cases import Case, as_model, is_in_int8, make_cases
from trtrnn.export.tools.doctor.routes import Route
from trtrnn.native import DType


@functools.cache
def _problems(dtype: DType, *, with_layers: bool) -> tuple[list[Case], Arrays]:
    cases = make_cases(dtype, with_layers=with_layers)
    return cases, expected_outputs(cases)


def check_route(route: Route, dtype: DType) -> dict[str, Any]:
    """Run every case on the route, and return a report.

    Its "errors" holds the largest error of each op that ran. Its "failure" is None if all is well.
    """
    cases, expected = _problems(dtype, with_layers=route.takes_layers and dtype == DType.FLOAT32)
    errors: dict[str, float] = {}
    result = {"route": route.name, "dtype": dtype.name.lower(), "errors": errors, "failure": None}
    try:
        with temporary_folder() as folder:
            outputs = route.run(cases, folder)
    except Exception as error:  # A failure is reported, and the other routes are still checked.
        return result | {"failure": str(error) or type(error).__name__}
    if outputs is None:
        return result
    limits = {}
    for case in cases:
        op = f"{case.op.name} in int8" if is_in_int8(case) else case.op.name
        found = (error_of(outputs[name], expected[name]) for name in case.outputs)
        errors[op] = max(errors.get(op, 0), *found)
        is_exact = dtype == DType.FLOAT32 and not is_in_int8(case)
        limits[op] = TOLERANCE if is_exact else TOLERANCE_IN_16_BITS
    wrong = [f"{op} is off by {error:.1e}" for op, error in errors.items() if error > limits[op]]
    return result | {"failure": ", ".join(wrong) or None}


class Scan(OpRun):
    """A Scan for ONNX's reference evaluator, whose own Scan cannot run in reverse.

    It assumes that all sequences have one direction, as they do in the fallback functions.
    """

    def need_context(self) -> bool:
        return True

    def _run(self, *arguments: NDArray[Any], **options: Any) -> tuple[NDArray[Any], ...]:
        body, kept = options["body"], len(arguments) - options["num_scan_inputs"]
        order = -1 if options["scan_input_directions"][0] else 1
        states, steps = arguments[:kept], []
        for values in zip(*(sequence[::order] for sequence in arguments[kept:]), strict=True):
            given = dict(zip(body.input_names, (*states, *values), strict=True))
            results = body.run(None, options["context"] | given)
            states = results[:kept]
            steps.append(results[kept:])
        return *states, *(np.stack(each[::order]) for each in zip(*steps, strict=True))


def expected_outputs(cases: Sequence[Case]) -> Arrays:
    inputs = {
        name: array if array.dtype.kind == "i" else array.astype(np.float64)
        for case in cases
        for name, array in case.inputs.items()
    }
    return evaluate_model(as_model(cases), inputs, [Scan])
