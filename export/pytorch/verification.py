"""Checking that a file which `to_onnx` wrote gives PyTorch's results."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from trtrnn.export.base.errors import MismatchError
from trtrnn.export.base.specs import Arrays
from trtrnn.export.graph.queries import custom_nodes
from trtrnn.export.graph.storage import read_outline
from trtrnn.export.graph.stream_record import StreamRecord
from trtrnn.export.pytorch.checks import Check
from trtrnn.export.pytorch.streaming.chunks import run_in_chunks
from trtrnn.export.runtime.comparison import error_of, sizes_text
from trtrnn.export.runtime.loading import load

# A chaotic model's file may differ by this many times as much as rounding changes the model's own
# results. Unless the sequence is long, it must be in full precision and have passed another check.
_ROUNDING_MARGIN = 10


class RunError(MismatchError):
    """The file gave no results to compare."""


class NarrowingError(MismatchError):
    """The graph is right in float32 and too far off in a narrower type, as any route's would be."""


def verify_file(
    path: Path,
    checks: Sequence[Check],
    tolerance: float,
    with_rounding: Callable[[Check], Arrays],
    narrowed_to: str | None,
    streamed: StreamRecord | None = None,
) -> tuple[float, list[str]]:
    """Run the file on its fallback functions and on the kernels, and raise on a mismatch.

    `with_rounding` gives the model's results under other rounding errors. Return the largest error,
    and a warning if a check passes only because those differ as much. With the record of a
    streaming file, each check is run in chunks.
    """
    notes, largest, passed = {}, 0.0, set()
    for native in (False, True) if custom_nodes(read_outline(path)) else (False,):
        route = "on the native kernels" if native else "in stock ONNX Runtime"
        route = f"{route} in chunks" if streamed else route
        try:
            runner = load(path, native=native)
        except (ValueError, RuntimeError) as error:
            raise RunError(f"the file does not load {route}: {error}\n{_advice('')}") from error
        for check in checks:
            sizes = sizes_text(check.inputs)
            try:
                inputs = check.inputs
                outputs = (
                    run_in_chunks(runner, inputs, streamed) if streamed else runner.run(inputs)
                )
            except (ValueError, RuntimeError) as error:
                problem = f"the file does not run {route} at {sizes}: {error}"
                raise RunError(f"{problem}\n{_advice(check.line)}") from error
            for name, wanted in check.expected.items():
                actual = _squeezed_like(outputs[name], wanted, check)
                largest = max(largest, found := error_of(actual, wanted))
                if found <= tolerance:
                    passed.add(name)
                    continue
                how = f"differs from PyTorch's by {found:.2g} (the limit is {tolerance:g})"
                if actual.shape != wanted.shape:
                    how = f"is {actual.shape} where PyTorch's is {wanted.shape}"
                elif check.is_long or (name in passed and not narrowed_to):
                    own = error_of(with_rounding(check)[name], wanted)
                    if found <= _ROUNDING_MARGIN * own < float("inf"):
                        notes[name] = (
                            f"at {sizes}, output {name!r} {how}. The file was written, since "
                            f"rounding errors change the model's own result there by {own:.2g}."
                        )
                        continue
                problem = f"at {sizes} {route}, output {name!r} {how}"
                if narrowed_to:
                    raise NarrowingError(
                        f"the file is right in float32, but in {narrowed_to}, {problem}. No file "
                        "was written. Choose a wider type, or a larger tolerance."
                    )
                raise MismatchError(f"{problem}. {_advice(check.line)}")
        del runner  # This frees its weights before the next session loads them again.
    return largest, list(notes.values())


def _squeezed_like(actual: NDArray[Any], wanted: NDArray[Any], check: Check) -> NDArray[Any]:
    """Allow for `squeeze()`, which also removes a batch of 1. A graph has one rank at all sizes."""
    has_ones = any(1 in array.shape for array in check.inputs.values())
    if has_ones and actual.ndim > wanted.ndim and actual.squeeze().shape == wanted.squeeze().shape:
        return actual.reshape(wanted.shape)
    return actual


def _advice(line: str) -> str:
    if line:
        return (
            f"The code at {line} depends on a size, and a graph holds only what it did for the "
            "example. No file was written. In dynamic_shapes, fix that axis or bound it with "
            "torch.export.Dim(name, min=..., max=...)."
        )
    return (
        "No file was written. Look for Python code that depends on a size or on a tensor's values, "
        "and for randomness; or pass a larger tolerance, or verify=False."
    )
