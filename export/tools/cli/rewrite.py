"""trtrnn rewrite"""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from trtrnn.export.graph import rewriter
from trtrnn.export.tools.cli.output import FALLBACK_NOTE, JsonFlag, print_json, say


def rewrite(
    file: Annotated[Path, typer.Argument(help="An ONNX file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")],
    as_json: JsonFlag = False,
) -> None:
    """Replace the stock LSTM, GRU and RNN nodes of an ONNX file with trtrnn's."""
    report = rewriter.rewrite(file, output)
    if as_json:
        print_json({"file": output} | dataclasses.asdict(report))
        return
    total = len(report.replaced) + len(report.kept)
    say(f"Wrote {output}, with {len(report.replaced)} of {total} stock recurrent nodes replaced.")
    for name, reason in report.kept.items():
        say(f"Kept {name}, since {reason}.")
    if report.replaced:
        say(f"{FALLBACK_NOTE} There, keep the original file.")
