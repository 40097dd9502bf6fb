"""Paths, and writing a file whole or not at all."""

import contextlib
import os
import shutil
import tempfile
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
def staging(path: PathLike) -> Iterator[Path]:
    """A place to write `path` and any files beside it. They move there if the block succeeds.

    Enter it before long work, so that a place that cannot be written is reported first.
    """
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Name a file to write.")
    if target.exists() and not target.is_file():
        raise ValueError(f"{target} is not a regular file. Name a file to write.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix=".trtrnn-", dir=target.parent)
    except OSError as error:
        cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise type(error)(f"cannot write {target}: {cause}") from None
    with folder:
        yield (staged := Path(folder.name, target.name))
        for file in sorted(staged.parent.iterdir(), key=lambda file: file == staged):
            _move(file, target.with_name(file.name))


def _move(file: Path, target: Path) -> None:
    """Keeps the mode of the file that it replaces, and a link to that file."""
    if target.is_file():
        shutil.copymode(target, file)
    if not (target.is_symlink() and target.is_file()):
        file.replace(target)
        return
    with staging(os.path.realpath(target)) as beside:  # the link may lead to another disk
        shutil.move(file, beside)


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """An open file that takes the place of `path` if the block succeeds."""
    with staging(path) as staged, staged.open("xb") as file:
        yield file
