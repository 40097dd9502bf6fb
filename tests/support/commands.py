"""Calling the `trtrnn` command."""

import json
import subprocess
import sys

from typer.testing import CliRunner

from trtrnn.export.tools.cli import app


def trtrnn(*arguments, code=0):
    """Run the command in this process, check its exit code, and return the result."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def report(*arguments, code=0):
    """Run the command with --json, and return what it printed."""
    return json.loads(trtrnn(*arguments, "--json", code=code).stdout)


def refusal(*arguments):
    """Run a command that must refuse its input, and return the one line that it prints."""
    [line] = trtrnn(*arguments, code=2).output.splitlines()
    return line


def in_new_process(*arguments, **options):
    """Run the command in a new process, which has a fresh TensorRT plugin registry."""
    command = [sys.executable, "-m", "trtrnn", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)
