"""Finding the compiled libraries."""

import importlib.metadata
from pathlib import Path


def library_path(name: str) -> Path:
    """The installed lib{name}.so."""
    file = f"lib{name}.so"
    beside = Path(__file__).with_name(file)
    if beside.is_file():
        return beside
    # In an editable install, or run from the checkout, the sources and the libraries lie apart.
    for distribution in importlib.metadata.distributions(name="trtrnn"):
        installed = Path(str(distribution.locate_file(f"trtrnn/native/{file}")))
        if installed.is_file():
            return installed
    raise ImportError(f"{file} has not been built. In the trtrnn checkout, run: pip install .")
