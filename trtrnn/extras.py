"""Importing the optional dependencies."""

import importlib
import importlib.util
from typing import Any


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module.partition(".")[0]) is not None


def install_command(extra: str) -> str:
    return f"pip install '.[{extra}]'"


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Import `module`, or say which extra brings it."""
    if not is_installed(module):
        raise ModuleNotFoundError(
            f"{purpose} needs {module}, which is not installed. "
            f"In the trtrnn checkout, run: {install_command(extra)}",
            name=module,
        )
    return importlib.import_module(module)
