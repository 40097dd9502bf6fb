"""Temporary folders that are removed even if a signal ends the process."""

import contextlib
import os
import secrets
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

# By default these end the process at once, and no `finally` block runs.
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)

# The main thread has this long to act on a signal, before another thread does so in its place.
_GRACE_SECONDS = 0.5

# Each temporary folder, with the parents that were made for it, innermost first.
_folders: dict[Path, list[Path]] = {}
# A forked child, such as a DataLoader's worker, must leave its parent's folders alone.
os.register_at_fork(after_in_child=_folders.clear)


@contextlib.contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a new hidden folder in `parent`, or else in the system's temporary folder.

    Missing parents are made, and are removed with it unless something was put in them.
    """
    folder = Path(parent or tempfile.gettempdir(), f".trtrnn-{secrets.token_hex(6)}").absolute()
    missing = [path for path in Path(os.path.realpath(folder)).parents if not os.path.lexists(path)]
    with _handling_signals():
        _folders[folder] = missing  # It is listed first, since a signal may come at any moment.
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.mkdir(0o700)
            yield folder
        finally:
            _remove(folder, missing)
            _folders.pop(folder, None)


def _remove(folder: Path, parents: list[Path]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for parent in parents:
        with contextlib.suppress(OSError):
            parent.rmdir()


@contextlib.contextmanager
def _handling_signals() -> Iterator[None]:
    """Handle each ending signal that the program neither handles nor ignores itself.

    Python lets only the main thread do so.
    """
    allowed = _ENDING_SIGNALS if _in_main_thread() else ()
    taken = [number for number in allowed if signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, remove_folders_and_exit)
    try:
        yield
    finally:
        for number in taken:
            if signal.getsignal(number) is remove_folders_and_exit:
                signal.signal(number, signal.SIG_DFL)


def remove_folders_and_exit(number: int, _: object) -> NoReturn:
    """Handle a signal by ending the process. An exception could be lost in a native callback."""
    for folder, parents in reversed(list(_folders.items())):
        _remove(folder, parents)
    if number in _ENDING_SIGNALS and _in_main_thread():
        signal.signal(number, signal.SIG_DFL)  # The parent should see which signal was the cause.
        signal.raise_signal(number)
    os._exit(128 + number)


def watch_signals() -> None:
    """Let `remove_folders_and_exit` act even while the main thread is in a long native call.

    Python runs a handler only when that call returns, but it writes the signal's number to the
    wakeup pipe at once. A process has one such pipe, so only a program's entry point may call this.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))

    def watch() -> None:
        while received := os.read(reader, 1):
            if signal.getsignal(received[0]) is remove_folders_and_exit:
                time.sleep(_GRACE_SECONDS)
                remove_folders_and_exit(received[0], None)

    threading.Thread(target=watch, name="trtrnn-signals", daemon=True).start()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
