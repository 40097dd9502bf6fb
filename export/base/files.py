"""Checking paths, and writing files atomically, so that a failure leaves the old file intact."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from trtrnn.export.base.temporary import temporary_folder

PathLike = str | os.PathLike[str]

# These errors come from a write, which unlike an open does not know its file's name.
_NO_ROOM = {
    errno.EFBIG: "Raise the limit with ulimit -f, or write to another file system.",
    errno.ENOSPC: "Free some, or write to another disk.",
    errno.EDQUOT: "Free some space, or write to another disk.",
}


def existing_file(path: PathLike) -> Path:
    found = Path(path)
    if not found.is_file():
        raise FileNotFoundError(
            f"{found} is not a file" if found.exists() else f"{found} does not exist"
        )
    return found


def output_file(path: PathLike) -> Path:
    """Return the path of a file to write, or raise if it is spelt as a folder's.

    Call this on what the user gave, since `Path` drops a final slash.
    """
    if (text := os.fspath(path)).endswith(("/", "/.", "/..")):
        raise IsADirectoryError(f"{text} is a folder's name. Name a file to write.")
    return Path(text)


def write_error(what: object, cause: OSError) -> OSError:
    """Return an error that says what could not be written, with the `errno` of its cause."""
    if cause.errno is None:  # NumPy only says how much of an array it wrote.
        reason = "the disk is full, or the file is larger than ulimit -f allows"
    else:
        reason = f"{cause.strerror}. {_NO_ROOM.get(cause.errno, '')}".strip()
    error = type(cause)(f"cannot write {what}: {reason}")
    error.errno = cause.errno
    return error


@contextlib.contextmanager
def writing(what: object) -> Iterator[None]:
    """Say what was being written, if the block runs out of room and no inner block has said so."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM or error.strerror is None:
            raise
        raise write_error(what, error) from None


@contextlib.contextmanager
def staging(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write, and move the file to `path` if the block succeeds.

    Files that are written beside the temporary path, such as external weights, move too. Enter the
    block before any long work, so that a path that cannot be written is reported at once.
    """
    target = output_file(path)
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Name a file to write.")
    if target.exists() and not target.is_file():
        raise ValueError(f"{target} is not a regular file. Name a file to write.")
    with contextlib.ExitStack() as cleanup, writing(target):
        try:
            folder = cleanup.enter_context(temporary_folder(target.parent))
        except OSError as error:
            cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
            raise type(error)(f"cannot write {target}: {cause}") from None
        yield (staged := folder / target.name)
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
