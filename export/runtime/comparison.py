"""Measuring how far one run's outputs are from another's, and how far they may be."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtrnn.export.base.specs import Arrays
from trtrnn.export.graph.layers import layer_nodes, named_attributes
from trtrnn.native import WEIGHT_TYPES, DType

# In the tests' models, rounding errors stay ten times below these limits, and the errors of a wrong
# graph are far above them.
TOLERANCE, TOLERANCE_IN_16_BITS = 1e-3, 3e-2

# Weights and activations in int8 give a layer an error of 1e-2 to 3e-2, which later layers add to.
TOLERANCE_IN_INT8 = 1e-1

# An engine may round the factors of its matrix products to TF32's 10 bits. That is decided when the
# engine is built, so a comparison cannot turn it off.
TOLERANCE_IN_TF32 = 1e-2

# Errors are relative to at least this scale. A smaller output is mostly what was left when larger
# terms cancelled, so its own size would exaggerate the error.
SMALLEST_SCALE = 1e-2

# A mask's fill value, such as -1e4 or -1e9, is at least this large, and this many times as large as
# every ordinary element. Lower limits would take the peaks of a signal for fill values.
_SMALLEST_FILL, _GAP_TO_FILL = 500, 100


def check_tolerance(tolerance: object) -> None:
    if tolerance is not None and not (
        isinstance(tolerance, int | float) and 0 <= tolerance < math.inf
    ):
        raise ValueError(f"tolerance must be a finite number of at least 0, got {tolerance!r}")


def default_tolerance(model: ir.Model, *, has_16_bits: bool) -> float:
    """Return the error to allow a model or an outline, given the weights of its layer nodes."""
    types = {WEIGHT_TYPES[named_attributes(node)["weight_type"]] for node in layer_nodes(model)}
    if DType.INT8 in types:
        return TOLERANCE_IN_INT8
    return TOLERANCE_IN_16_BITS if has_16_bits or DType.FLOAT16 in types else TOLERANCE


def error_of(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Return the largest difference, divided by the largest expected magnitude.

    A mask's fill values would hide any error in the other elements, so each kind has its own scale.
    For integers, booleans and strings, return the fraction of elements that differ. The result is
    infinite if the shapes differ, or if infinities and NaNs do not match.
    """
    if actual.shape != expected.shape:
        return math.inf
    if expected.size == 0:
        return 0.0
    if is_discrete(expected):
        return float(np.mean(actual != expected))
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    actual, expected = actual[finite], expected[finite]
    filled = _is_filled(actual, expected)
    return max(_relative_error(actual[part], expected[part]) for part in (filled, ~filled))


def _relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    difference = np.abs(actual - expected).max(initial=0)
    error = float(difference / np.abs(expected).max(initial=SMALLEST_SCALE))
    return math.inf if math.isnan(error) else error


def _is_filled(actual: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.bool_]:
    """Return which elements hold a mask's fill value, perhaps with a score added to it."""
    magnitudes = np.abs(expected)
    large = magnitudes >= _SMALLEST_FILL
    levels = np.append(magnitudes[~large].max(initial=0), np.unique(magnitudes[large]))
    above_gap = levels[1:][levels[1:] / _GAP_TO_FILL >= levels[:-1]]
    filled: NDArray[np.bool_] = magnitudes >= above_gap.min(initial=math.inf)
    # A positive peak that was computed, and so rounded, spreads its error over the other elements.
    is_peak = filled & (expected > 0) & (actual != expected)
    return np.zeros_like(filled) if is_peak.any() else filled


def is_discrete(array: NDArray[Any]) -> bool:
    """Return whether the array holds integers, booleans or strings."""
    return array.dtype.kind in "iubOU"


def is_void(array: NDArray[Any]) -> bool:
    """Return whether the array has no finite number, or only NaN and a value for padding."""
    if is_discrete(array) or (finite := np.isfinite(array)).all():
        return False
    return not finite.any() or bool(np.isnan(array).any() and _is_uniform(array[finite]))


def count_lost(array: NDArray[Any]) -> int:
    """Count the elements that are NaN, or all if they are equal, as after an argmax of NaNs."""
    if array.size > 1 and _is_uniform(array):
        return array.size
    return 0 if is_discrete(array) else int(np.isnan(array).sum())


def _is_uniform(array: NDArray[Any]) -> bool:
    return bool((array == array.flat[0]).all())


def sizes_text(arrays: Arrays) -> str:
    """Return the arrays' shapes as text, such as "x=7x3x5 pad=7x3"."""
    return " ".join(f"{name}={'x'.join(map(str, a.shape)) or '()'}" for name, a in arrays.items())
