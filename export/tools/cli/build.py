"""trtrnn build"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from trtrnn.export.base.specs import shape_text
from trtrnn.export.runtime.tensorrt.builder import build_engine
from trtrnn.export.tools.cli.options import PluginOption
from trtrnn.export.tools.cli.output import JsonFlag, print_json, print_table, say
from trtrnn.export.tools.cli.parsing import parse_constants, parse_profiles

Texts = list[str] | None


def _trtexec(flag: str, which: str) -> Any:
    return typer.Option(flag, metavar="x:1x1x128,...", help=f"{which} shapes, as in trtexec.")


def build(
    model: Annotated[Path, typer.Argument(help="An ONNX file.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, MODEL.engine beside it.")
    ] = None,
    shape: Annotated[
        Texts,
        typer.Option(
            metavar="AXIS=MIN:OPT:MAX",
            help="The range of a dynamic axis. Name an axis again for a further profile.",
        ),
    ] = None,
    min_shapes: Annotated[Texts, _trtexec("--minShapes", "The smallest")] = None,
    opt_shapes: Annotated[Texts, _trtexec("--optShapes", "The usual")] = None,
    max_shapes: Annotated[Texts, _trtexec("--maxShapes", "The largest")] = None,
    constant: Annotated[
        Texts,
        typer.Option(
            metavar="NAME=VALUE",
            help="Fix an input, as in sr=16000, and drop the branches that it rules out.",
        ),
    ] = None,
    workspace: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most scratch memory, as in 2G or 512M.")
    ] = None,
    timing_cache: Annotated[
        Path | None, typer.Option(help="Read if it exists, and written after the build.")
    ] = None,
    optimization_level: Annotated[
        int | None, typer.Option(help="From 0 to 5. Higher takes longer to build.")
    ] = None,
    compute_capability: Annotated[
        Texts, typer.Option(metavar="8.9", help="A GPU that rtx builds for, or `current`.")
    ] = None,
    backend: Annotated[
        str | None,
        typer.Option(metavar="tensorrt|rtx", help="By default, the first that is installed."),
    ] = None,
    plugins: PluginOption = None,
    rewrite: Annotated[
        bool, typer.Option("--rewrite", help="First replace standard LSTM, GRU and RNN nodes.")
    ] = False,
    no_plugins: Annotated[
        bool, typer.Option("--no-plugins", help="Build trtrnn's nodes as their fallback loops.")
    ] = False,
    embed_plugins: Annotated[
        bool, typer.Option("--embed-plugins", help="Put the C++ plugin libraries in the engine.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Build a TensorRT engine."""
    summary = build_engine(
        model,
        output or model.parent / f"{model.stem}.engine",
        shapes=parse_profiles(shape or (), min_shapes or (), opt_shapes or (), max_shapes or ()),
        constants=parse_constants(constant or ()),
        backend=backend,
        plugins=plugins or (),
        native=not no_plugins,
        embed_plugins=embed_plugins,
        rewrite=rewrite,
        workspace=None if workspace is None else _bytes(workspace),
        timing_cache=timing_cache,
        optimization_level=optimization_level,
        compute_capabilities=[
            _capability(one) for text in compute_capability or () for one in text.split(",")
        ],
        progress=True,
    )
    (print_json if as_json else print_engine)(summary.report)


def _bytes(text: str) -> int:
    """A unit is required, since trtexec reads a bare number as MiB and the Python API as bytes."""
    found = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?(?:B|([KMGT])(?:I?B)?)", text.upper())
    if not found:
        raise ValueError(f"--workspace must be a size with a unit, as in 2G or 512M, got {text!r}")
    return int(float(found[1]) * 1024 ** "BKMGT".index(found[2] or "B"))


def _capability(text: str) -> str:
    """8.9, 89, sm89 and sm_89 are one."""
    return re.sub(r"^(?:sm_?)?([0-9]+)([0-9])$", r"\1.\2", text.strip().lower())


def print_engine(report: Mapping[str, Any]) -> None:
    """What `describe_engine` returns, for people."""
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


def print_tensors(report: Mapping[str, Any]) -> None:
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
