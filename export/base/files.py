"""Checking paths, and writing files atomically, so that a failure leaves the old file intact."""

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
    """Yield a temporary path to write, and move the file to `path` if the block succeeds.

    Files that are written beside the temporary path, such as external weights, move too. Enter the
    block before any long work, so that a path that cannot be written is reported at once.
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
        # The main file moves last, so that it never refers to a file that has yet to arrive.
        for file in sorted(staged.parent.iterdir(), key=lambda file: file == staged):
            _move(file, target.with_name(file.name))


def _move(file: Path, target: Path) -> None:
    """Replace `target` with `file`, keeping its permissions and following a symbolic link."""
    if target.is_file():
        shutil.copymode(target, file)
    if not (target.is_symlink() and target.is_file()):
        file.replace(target)
        return
    # The link may lead to another file system, and a rename cannot cross to it.
    with staging(os.path.realpath(target)) as beside:
        shutil.move(file, beside)


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Yield an open binary file that replaces `path` if the block succeeds."""
    with staging(path) as staged, staged.open("xb") as file:
        yield file
