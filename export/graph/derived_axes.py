"""Axes whose names are expressions in other axes, such as "2*time" or "(time//4) + 1"."""

import re
from collections.abc import Iterable, Mapping

import onnx_ir as ir

# Powers are left out, since a short one can take hours to evaluate.
_EXPRESSION = re.compile(r"(?!.*\*\*)(?=.*[-+*/%(])[\w\s+\-*/%(),]+")


def derived_sizes(axes: Iterable[str], sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the size of each of these axes that follows from `sizes` by its name."""
    found = {}
    for axis in filter(_EXPRESSION.fullmatch, axes):
        try:
            size = ir.SymbolicDim(axis).evaluate(sizes)
        except (ValueError, TypeError, ArithmeticError):  # The name only looks like an expression.
            continue
        if isinstance(size, int):
            found[axis] = max(size, 0)
    return found
