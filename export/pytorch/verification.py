"""Checking that a file which `to_onnx` wrote gives PyTorch's results."""

from collections.abc import Sequence
from pathlib import Path

from trtrnn.export.base.errors import MismatchError
from trtrnn.export.base.specs import Arrays
from trtrnn.export.graph.queries import custom_nodes
from trtrnn.export.graph.storage import read_outline
from trtrnn.export.runtime.comparison import error_of, sizes_text
from trtrnn.export.runtime.loading import load

_ADVICE = (
    "No file was written. Look for Python code that depends on a size or on a tensor's values, "
    "and for randomness; or pass verify=False."
)


def verify_file(path: Path, checks: Sequence[tuple[Arrays, Arrays]], tolerance: float) -> None:
    """Run the file on its fallback functions and on the kernels, and raise on a mismatch.

    Each check is a pair of inputs and the outputs that PyTorch gives for them.
    """
    for native in (False, True) if custom_nodes(read_outline(path)) else (False,):
        route = "on the native kernels" if native else "in stock ONNX Runtime"
        try:
            runner = load(path, native=native)
            runs = [runner.run(inputs) for inputs, _ in checks]
        except (ValueError, RuntimeError) as error:
            sizes = " or ".join(sizes_text(inputs) for inputs, _ in checks)
            raise MismatchError(
                f"the file does not run {route} at {sizes}: {error}\n{_ADVICE}"
            ) from error
        for outputs, (inputs, expected) in zip(runs, checks, strict=True):
            for name, wanted in expected.items():
                if (found := error_of(outputs[name], wanted)) > tolerance:
                    how = f"differs from PyTorch's by {found:.2g} (the limit is {tolerance:g})"
                    if outputs[name].shape != wanted.shape:
                        how = f"is {outputs[name].shape} where PyTorch's is {wanted.shape}"
                    raise MismatchError(
                        f"at {sizes_text(inputs)} {route}, output {name!r} {how}. {_ADVICE}"
                    )
        del runner  # This frees its weights before the next session loads them again.
