"""Measuring how far one run's outputs are from another's, and how far they may be."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtrnn.export.base.specs import Arrays

# In the tests' models, rounding errors stay ten times below these limits, and the errors of a wrong
# graph are far above them.
TOLERANCE, TOLERANCE_IN_16_BITS = 1e-3, 3e-2

# An engine may round the factors of its matrix products to TF32's 10 bits. That is decided when the
# engine is built, so a comparison cannot turn it off.
TOLERANCE_IN_TF32 = 1e-2

# Errors are relative to at least this scale. A smaller output is mostly what was left when larger
# terms cancelled, so its own size would exaggerate the error.
_SMALLEST_SCALE = 1e-2


def error_of(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Return the largest difference, divided by the largest expected magnitude.

    For integers, booleans and strings, return the fraction of elements that differ. The result is
    infinite if the shapes differ, or if infinities and NaNs do not match.
    """
    if actual.shape != expected.shape:
        return math.inf
    if expected.size == 0:
        return 0.0
    if expected.dtype.kind in "iubOU":
        return float(np.mean(actual != expected))
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    difference = np.abs(actual[finite] - expected[finite]).max(initial=0)
    error = float(difference / np.abs(expected[finite]).max(initial=_SMALLEST_SCALE))
    return math.inf if math.isnan(error) else error


def sizes_text(arrays: Arrays) -> str:
    """Return the arrays' shapes as text, such as "x=7x3x5 pad=7x3"."""
    return " ".join(f"{name}={'x'.join(map(str, a.shape)) or '()'}" for name, a in arrays.items())
