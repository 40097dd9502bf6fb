"""What the commands share for printing their reports, as text, tables or JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from trtrnn.export.base.specs import shape_text
from trtrnn.export.base.text import printable

# These are the exit codes of a command that fails.
MISMATCH, BAD_INPUT = 1, 2


def console(*, stderr: bool = False) -> Console:
    """Return a console that reads no markup, since names and shapes hold brackets and colons."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(text: str, *, stderr: bool = False) -> None:
    """Print text without breaking its lines, so that paths and commands can be copied."""
    console(stderr=stderr).print(printable(text, keep="\n\t"), soft_wrap=True)


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2, default=str))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(printable(heading), overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console().print(table)


def print_engine(report: Mapping[str, Any]) -> None:
    """Print the report that `describe_engine` returns as text."""
    say(f"{report['path']}: {report['size']:,} bytes\n")
    print_tensors(report)
    if report["profiles"]:
        say("")
        print_table(
            ["profile", "input", "min", "opt", "max"],
            [
                (index, name, *map(shape_text, bounds.values()))
                for index, profile in enumerate(report["profiles"])
                for name, bounds in profile.items()
            ],
        )
    print_stream(report)
    say("")
    if constants := report["constants"]:
        say(f"Constants: {', '.join(f'{n}={json.dumps(v)}' for n, v in constants.items())}")
    if (layers := report["plugin_layers"]) is not None:
        say(f"Plugin layers: {', '.join(layers) or 'none'}")
    if hoisted := report["hoisted_layers"]:
        say(f"Moved out of their branches, and so run on every call: {', '.join(hoisted)}")
    reasons = report["standard_nodes"] or {}
    if standard := list(dict.fromkeys([*(report["function_layers"] or ()), *reasons])):
        say(f"Built from standard operators: {', '.join(standard)}")
    for node, reason in reasons.items():
        say(f"  {node}: {reason}")
    say("\n  ".join(["Loading it needs:", *report["needs"]]))


def print_stream(report: Mapping[str, Any]) -> None:
    """Print the record of a streaming file, if the report has one."""
    if (stream := report.get("stream")) is None:
        return
    times = ", ".join(f"{name} {axis}" for name, axis in stream["time_axes"].items())
    say(f"It streams. Time axes: {times or 'none'}")
    for name, multiple in stream["multiples"].items():
        say(f"The length of a chunk of {name} must be a multiple of {multiple}.")
    rows = [
        (
            name,
            output,
            stream["batch_axes"].get(name, "none"),
            "recorded values" if name in stream["initial"] else "zeros",
        )
        for name, output in stream["states"].items()
    ]
    if rows:
        print_table(("state", "next value", "batch axis", "starts from"), rows)


def print_tensors(report: Mapping[str, Any]) -> None:
    """Print a table of the report's inputs and outputs."""
    print_table(
        ["", "name", "type", "shape"],
        [
            (
                kind,
                tensor["name"],
                tensor["dtype"],
                "unknown" if tensor["shape"] is None else shape_text(tensor["shape"]),
            )
            for kind in ("input", "output")
            for tensor in report[f"{kind}s"]
        ],
    )
