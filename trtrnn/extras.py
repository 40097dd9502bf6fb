"""Importing optional dependencies, with an error that says how to install a missing one."""

import importlib
import importlib.util
from typing import Any


def is_installed(module: str) -> bool:
    """Return whether the module's top-level package is installed, without importing it."""
    return importlib.util.find_spec(module.partition(".")[0]) is not None


def install_command(extra: str) -> str:
    return f"pip install '.[{extra}]'"


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Import and return `module`. If it is missing, say that `purpose` needs the `extra`."""
    if not is_installed(module):
        raise ModuleNotFoundError(
            f"{purpose} needs {module}, which is not installed. "
            f"In the trtrnn checkout, run: {install_command(extra)}",
            name=module,
        )
    return importlib.import_module(module)
