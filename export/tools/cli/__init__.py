"""The `trtrnn` command, whose subcommands are thin wrappers over `trtrnn.export`.

Only `trtrnn export` needs torch, so nothing here may import it at the top level of a command's
module.
"""

import functools
import logging
import os
import warnings
from collections.abc import Callable

import typer

from trtrnn.export.base.errors import MismatchError
from trtrnn.export.tools.cli.bench import bench
from trtrnn.export.tools.cli.build import build
from trtrnn.export.tools.cli.doctor import doctor, paths
from trtrnn.export.tools.cli.export import export, rewrite
from trtrnn.export.tools.cli.inspect import inspect
from trtrnn.export.tools.cli.output import BAD_INPUT, MISMATCH, say
from trtrnn.export.tools.cli.run import run
from trtrnn.export.tools.cli.triton import triton
from trtrnn.export.tools.cli.verify import verify

COMMANDS: list[Callable[..., None]] = [
    export,
    rewrite,
    inspect,
    verify,
    run,
    bench,
    build,
    triton,
    doctor,
    paths,
]


class _LogHandler(logging.Handler):
    """Prints the warnings that libraries log, which may quote a file's names, as `say` does."""

    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record), stderr=True)


def _reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that an error is one message and an exit code, and a warning one line."""

    @functools.wraps(command)
    def reported(**options: object) -> None:
        last_resort, logging.lastResort = logging.lastResort, _LogHandler(logging.WARNING)
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda text, *_: say(f"warning: {text}", stderr=True)
                command(**options)
        except (typer.Exit, typer.Abort, BrokenPipeError):
            raise
        except Exception as error:  # `export` runs the user's code, which may raise anything.
            if os.environ.get("TRTRNN_TRACEBACK"):
                raise
            say(f"error: {str(error) or type(error).__name__}", stderr=True)
            raise typer.Exit(MISMATCH if isinstance(error, MismatchError) else BAD_INPUT) from None
        finally:
            logging.lastResort = last_resort

    return reported


app = typer.Typer(
    help="Export, check and deploy recurrent models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in COMMANDS:
    app.command()(_reporting(_command))
