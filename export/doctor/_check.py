"""Holding a route's results to the reference."""

import functools
import tempfile
from pathlib import Path
from typing import Any

from trtrnn.export._comparison import TOLERANCE, TOLERANCE_IN_16_BITS, error_of
from trtrnn.export._runner import Arrays
from trtrnn.export.doctor._cases import Case, make_cases
from trtrnn.export.doctor._reference import expected_outputs
from trtrnn.export.doctor._routes import Route
from trtrnn.native import DType


@functools.cache
def _problems(dtype: DType) -> tuple[list[Case], Arrays]:
    cases = make_cases(dtype)
    return cases, expected_outputs(cases)


def check(route: Route, dtype: DType) -> dict[str, Any]:
    """In the result, `errors` has the largest of each op that ran, and `failure` may be None."""
    cases, expected = _problems(dtype)
    errors: dict[str, float] = {}
    result = {"route": route.name, "dtype": dtype.name.lower(), "errors": errors, "failure": None}
    try:
        with tempfile.TemporaryDirectory(prefix="trtrnn-") as folder:
            outputs = route.run(cases, Path(folder))
    except Exception as error:  # whatever goes wrong is this route's result
        return result | {"failure": str(error) or type(error).__name__}
    if outputs is None:
        return result
    for case in cases:
        found = (error_of(outputs[name], expected[name]) for name in case.outputs)
        errors[case.op.name] = max(errors.get(case.op.name, 0), *found)
    limit = TOLERANCE if dtype == DType.FLOAT32 else TOLERANCE_IN_16_BITS
    wrong = [f"{op} is off by {error:.1e}" for op, error in errors.items() if error > limit]
    return result | {"failure": ", ".join(wrong) or None}
