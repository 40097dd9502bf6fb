"""The `trtrnn triton` command."""

from pathlib import Path
from typing import Annotated

import typer

from trtrnn.export.tools.cli.options import JsonFlag, ModelFile, PluginOption
from trtrnn.export.tools.cli.output import print_json, print_tensors, say
from trtrnn.export.tools.cli.parsing import parse_states
from trtrnn.export.tools.triton.repository import write_model


def triton(
    file: ModelFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="The repository's folder.")],
    name: Annotated[
        str | None, typer.Option(help="The model's name. The default is the file's name.")
    ] = None,
    model_version: Annotated[
        int, typer.Option(min=1, max=2**63 - 1, metavar="N", help="The version to write.")
    ] = 1,
    state: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INPUT=OUTPUT",
            help="A state that the server carries from one request of a stream to the next. "
            "By default, states are those that the file records, or that its data flow and its "
            "names show.",
        ),
    ] = None,
    stateless: Annotated[
        bool, typer.Option("--stateless", help="Carry no state, so that the client must send it.")
    ] = False,
    max_batch_size: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=2**31 - 1,
            metavar="N",
            help="Batch up to N requests. This moves an ONNX file's batch axis to the front.",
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
        states=parse_states(state or ()) if state or stateless else None,
        max_batch_size=max_batch_size,
        plugins=plugins or (),
        mount=mount,
    )
    for doubt in () if report["runs_backwards"] else report["unpaired"].values():
        say(f"warning: {doubt}", stderr=True)
    if as_json:
        print_json(report)
        return
    say(f"{report['path']}\n")
    print_tensors(report)
    states = ", ".join(map("=".join, report["states"].items()))
    say(f"\nStates that the server carries: {states or 'none'}")
    for reason in report["unpaired"].values() if report["runs_backwards"] else ():
        say(f"  {reason}")
    size = report["max_batch_size"]
    say(f"Requests are joined into batches of up to {size}" if size else "Requests are not batched")
    say("\n  ".join(["Serving it needs:", *report["needs"]]))
    say(f"Start the server with:\n  {report['command']}")
