"""The `trtrnn` command: thin wrappers over `trtrnn.export`. Only `export` needs torch."""

import functools
import os
import warnings
from collections.abc import Callable

import typer

from trtrnn.export.cli._output import say

COMMANDS: list[Callable[..., None]] = []

_BAD_INPUT = 2


def _reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Turn an error into one message and an exit code, and a warning into one line."""

    @functools.wraps(command)
    def run(**options: object) -> None:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda text, *_: say(f"warning: {text}", stderr=True)
                command(**options)
        except (typer.Exit, typer.Abort, BrokenPipeError):
            raise
        except Exception as error:  # `export` runs the user's code, which may raise anything
            if os.environ.get("TRTRNN_TRACEBACK"):
                raise
            say(f"error: {str(error) or type(error).__name__}", stderr=True)
            raise typer.Exit(_BAD_INPUT) from None

    return run


app = typer.Typer(
    help="Export, check and deploy recurrent models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in COMMANDS:
    app.command()(_reporting(_command))
