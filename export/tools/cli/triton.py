"""trtrnn triton"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from trtrnn.export.tools.cli.build import print_tensors
from trtrnn.export.tools.cli.options import ModelFile, PluginOption
from trtrnn.export.tools.cli.output import JsonFlag, print_json, say
from trtrnn.export.tools.triton.repository import write_model


def triton(
    file: ModelFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="The repository's folder.")],
    name: Annotated[str | None, typer.Option(help="The model's; by default the file's.")] = None,
    model_version: Annotated[int, typer.Option(min=1, max=2**63 - 1, metavar="N")] = 1,
    state: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INPUT=OUTPUT",
            help="A state that the server carries along a stream. By default they are found.",
        ),
    ] = None,
    stateless: Annotated[
        bool, typer.Option("--stateless", help="Leave all states to the client.")
    ] = False,
    max_batch_size: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=2**31 - 1,
            metavar="N",
            help="Join up to N requests. An ONNX file gets the batch as its first axis.",
        ),
    ] = None,
    plugins: PluginOption = None,
    mount: Annotated[
        Path | None, typer.Option(help="The repository's path on the server, as in /models.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a model repository for Triton Inference Server."""
    if state and stateless:
        raise ValueError("--state and --stateless contradict each other. Give one.")
    report = write_model(
        file,
        output,
        name=name,
        version=model_version,
        states=_pairs(state or ()) if state or stateless else None,
        max_batch_size=max_batch_size,
        plugins=plugins or (),
        mount=mount,
    )
    if as_json:
        print_json(report)
        return
    say(f"{report['path']}\n")
    print_tensors(report)
    states = ", ".join(map("=".join, report["states"].items()))
    say(f"\nStates that the server carries: {states or 'none'}")
    size = report["max_batch_size"]
    say(f"Requests are joined into batches of up to {size}" if size else "Requests are not batched")
    say("\n  ".join(["Serving it needs:", *report["needs"]]))
    say(f"Start the server with:\n  {report['command']}")


def _pairs(texts: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, output = map(str.strip, text.partition("="))
        if not name or not output or name in pairs:
            raise ValueError(f"--state must be as in h=next_h, once for each input, got {text!r}")
        pairs[name] = output
    return pairs
