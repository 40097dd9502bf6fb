"""Showing the progress of an engine's build, and stopping it at Ctrl-C."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from trtrnn.export.base.text import printable


@contextlib.contextmanager
def monitoring(trt: Any, *, show: bool) -> Iterator[Any]:
    """Yield an `IProgressMonitor` that draws progress bars and cancels the build at Ctrl-C."""
    console, tasks = Console(stderr=True), dict[str, TaskID]()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    bars = Progress(
        *columns, console=console, transient=True, disable=not (show and console.is_terminal)
    )

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            title = "  " * len(tasks) + printable(phase_name)
            tasks[phase_name] = bars.add_task(title, total=num_steps)

        def step_complete(self, phase_name: str, step: int) -> bool:
            if phase_name in tasks:
                bars.update(tasks[phase_name], completed=step + 1)
            return not interrupted.is_set()

        def phase_finish(self, phase_name: str) -> None:
            if phase_name in tasks:
                bars.remove_task(tasks.pop(phase_name))

    with deferred_interrupt() as interrupted, contextlib.nullcontext() if bars.disable else bars:
        if not bars.disable:  # A signal may end the process before the bars can show it again.
            console.show_cursor()
        yield Monitor()


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Yield an event that Ctrl-C sets, and raise KeyboardInterrupt only when the block ends.

    Python would otherwise raise it inside one of TensorRT's callbacks, which prints the exception
    and carries on.
    """
    interrupted = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupted
        return
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if interrupted.is_set():
            raise KeyboardInterrupt from None
