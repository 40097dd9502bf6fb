"""Calling the `trtrnn` command."""

import json
import subprocess
import sys

from typer.testing import CliRunner

from trtrnn.export.tools.cli import app


def trtrnn(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def report(*arguments, code=0):
    return json.loads(trtrnn(*arguments, "--json", code=code).stdout)


def refusal(*arguments):
    """The one line that a command prints for bad input."""
    [line] = trtrnn(*arguments, code=2).output.splitlines()
    return line


def in_new_process(*arguments, **options):
    """TensorRT's plugin registry lasts as long as its process."""
    command = [sys.executable, "-m", "trtrnn", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)
