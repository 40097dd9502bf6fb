"""How far one run's outputs are from another's."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtrnn.export.base.errors import MismatchError
from trtrnn.export.base.specs import Arrays
from trtrnn.export.graph.nodes import custom_nodes
from trtrnn.export.graph.storage import read_graph
from trtrnn.export.runtime.loading import load

# Rounding stays ten times below these in the tests' models, and a wrong graph is far above.
TOLERANCE, TOLERANCE_IN_16_BITS = 1e-3, 3e-2

# An engine's products may round their factors to TF32's 10 bits. That is settled when it is built.
TOLERANCE_IN_TF32 = 1e-2

# An output below this is mostly what was left when larger terms cancelled.
_SMALLEST_SCALE = 1e-2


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


_WAY_OUT = (
    "No file was written. Look for Python code that depends on a size or on a tensor's values, "
    "and for randomness; or pass verify=False."
)


def verify_file(path: Path, checks: Sequence[tuple[Arrays, Arrays]], tolerance: float) -> None:
    """On the kernels and on the fallback functions. A check is inputs and their outputs."""
    for native in (False, True) if custom_nodes(read_graph(path)) else (False,):
        route = "on the native kernels" if native else "in stock ONNX Runtime"
        try:
            runner = load(path, native=native)
            runs = [runner.run(inputs) for inputs, _ in checks]
        except (ValueError, RuntimeError) as error:
            sizes = " or ".join(sizes_text(inputs) for inputs, _ in checks)
            raise MismatchError(
                f"the file does not run {route} at {sizes}: {error}\n{_WAY_OUT}"
            ) from error
        for outputs, (inputs, expected) in zip(runs, checks, strict=True):
            for name, wanted in expected.items():
                if (found := error_of(outputs[name], wanted)) > tolerance:
                    how = f"differs from PyTorch's by {found:.2g} (the limit is {tolerance:g})"
                    if outputs[name].shape != wanted.shape:
                        how = f"is {outputs[name].shape} where PyTorch's is {wanted.shape}"
                    raise MismatchError(
                        f"at {sizes_text(inputs)} {route}, output {name!r} {how}. {_WAY_OUT}"
                    )
        del runner  # its weights, before the next session loads its own
