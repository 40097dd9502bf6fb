"""The entry point of the `trtrnn` command and of `python -m trtrnn`."""

import os
import signal


def main() -> None:
    """Run the command, and let Ctrl-C end it at once and without a traceback.

    A KeyboardInterrupt would not do. Imports take seconds, and one that meets it may turn it into
    another error, swallow it or abort.
    """
    # A job in the background starts with SIGINT ignored, and must keep it so.
    interruptible = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if interruptible:
        signal.signal(signal.SIGINT, lambda number, _: os._exit(128 + number))
    from trtrnn.export.base.temporary import remove_folders_and_exit, watch_signals
    from trtrnn.export.tools.cli import app

    if interruptible:
        signal.signal(signal.SIGINT, remove_folders_and_exit)
    watch_signals()
    app(prog_name="trtrnn")


if __name__ == "__main__":
    main()
