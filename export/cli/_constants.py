"""Reading the constants of `trtrnn build`: sr=16000, cache=true, scales=0.5,1,2 or style=a.npy."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtrnn.export._files import existing_file


def parse_constants(texts: Sequence[str]) -> dict[str, Any]:
    constants: dict[str, Any] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise ValueError(f"--constant must be NAME=VALUE, as in sr=16000, got {text!r}")
        if name in constants:
            raise ValueError(f"the constant {name!r} is given twice")
        constants[name] = _array(Path(value)) if value.endswith(".npy") else _literal(name, value)
    return constants


def _array(path: Path) -> Any:
    with existing_file(path.expanduser()).open("rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            raise ValueError(f"{path} is not a .npy file of numbers, or is cut short") from error


def _literal(name: str, text: str) -> Any:
    try:
        items = json.loads(f"[{text.lower()}]", parse_float=_finite)
    except ValueError:
        raise ValueError(
            f"the constant {name!r} must be a number such as 16000 or 0.5, true or false, a list "
            f"such as [1, 2], or a .npy file, got {text!r}"
        ) from None
    return items[0] if len(items) == 1 else items


def _finite(text: str) -> float:
    """Python would read 1e999 as infinity."""
    if math.isinf(number := float(text)):
        raise ValueError(text)
    return number
