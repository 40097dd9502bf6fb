"""Paths, and writing a file whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


def existing_file(path: PathLike) -> Path:
    found = Path(path)
    if not found.is_file():
        raise FileNotFoundError(
            f"{found} is not a file" if found.exists() else f"{found} does not exist"
        )
    return found


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A temporary file that takes the place of `path` if the block succeeds.

    Enter it before long work, so that a place that cannot be written is reported first.
    """
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Name a file to write.")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".trtrnn-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
