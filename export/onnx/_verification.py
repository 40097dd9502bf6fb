"""Holding a new file to the results that it must give."""

from collections.abc import Sequence
from pathlib import Path

from trtrnn.export._comparison import MismatchError, error_of, sizes_text
from trtrnn.export._load import load
from trtrnn.export._runner import Arrays
from trtrnn.export.onnx._model import custom_nodes, read_graph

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
