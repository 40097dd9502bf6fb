"""What all commands print, and how."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]

MISMATCH, BAD_INPUT = 1, 2  # exit codes

FALLBACK_NOTE = (
    "Without trtrnn's kernels, ONNX Runtime runs these layers as loops, which are slower than its "
    "built-in operators."
)


def console(*, stderr: bool = False) -> Console:
    """Names and shapes hold brackets and colons, so nothing is read as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(text: str, *, stderr: bool = False) -> None:
    console(stderr=stderr).print(text, soft_wrap=True)


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2, default=str))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console().print(table)
