"""How far one run's outputs are from another's."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtrnn.export._runner import Arrays

# Rounding stays ten times below these in the tests' models, and a wrong graph is far above.
TOLERANCE, TOLERANCE_IN_16_BITS = 1e-3, 3e-2

# An engine's products may round their factors to TF32's 10 bits. That is settled when it is built.
TOLERANCE_IN_TF32 = 1e-2

# An output below this is mostly what was left when larger terms cancelled.
_SMALLEST_SCALE = 1e-2


class MismatchError(RuntimeError):
    """An exported file does not give PyTorch's results."""


def error_of(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """The largest difference over the largest expected value; of integers, the share wrong."""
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
    return " ".join(f"{name}={'x'.join(map(str, a.shape)) or '()'}" for name, a in arrays.items())
