"""The `trtrnn build` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from trtrnn.export.runtime.tensorrt.builder import build_engine
from trtrnn.export.tools.cli.options import JsonFlag, PluginOption
from trtrnn.export.tools.cli.output import print_engine, print_json
from trtrnn.export.tools.cli.parsing import (
    parse_bytes,
    parse_capability,
    parse_constants,
    parse_profiles,
)

Texts = list[str] | None


def _trtexec_option(flag: str, which: str) -> Any:
    return typer.Option(flag, metavar="x:1x1x128,...", help=f"{which} shapes, as in trtexec.")


def build(
    model: Annotated[Path, typer.Argument(help="An ONNX file.")],
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="The engine to write. The default is MODEL.engine, beside the ONNX file.",
        ),
    ] = None,
    shape: Annotated[
        Texts,
        typer.Option(
            metavar="AXIS=MIN:OPT:MAX",
            help="The range of a dynamic axis. Repeat an axis to add another profile.",
        ),
    ] = None,
    min_shapes: Annotated[Texts, _trtexec_option("--minShapes", "The smallest")] = None,
    opt_shapes: Annotated[Texts, _trtexec_option("--optShapes", "The most common")] = None,
    max_shapes: Annotated[Texts, _trtexec_option("--maxShapes", "The largest")] = None,
    constant: Annotated[
        Texts,
        typer.Option(
            metavar="NAME=VALUE",
            help="Fix an input, as in sr=16000, and drop the branches that it rules out.",
        ),
    ] = None,
    workspace: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The limit on scratch memory, as in 2G or 512M."),
    ] = None,
    timing_cache: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="A timing cache to read if it exists, and to write afterwards."
        ),
    ] = None,
    optimization_level: Annotated[
        int | None,
        typer.Option(help="TensorRT's level, from 0 to 5. Higher takes longer to build."),
    ] = None,
    compute_capability: Annotated[
        Texts,
        typer.Option(metavar="8.9", help="A GPU for the rtx backend to build for, or `current`."),
    ] = None,
    backend: Annotated[
        str | None,
        typer.Option(
            metavar="tensorrt|rtx",
            help="The TensorRT to build with. The default is the first that is installed.",
        ),
    ] = None,
    plugins: PluginOption = None,
    rewrite: Annotated[
        bool, typer.Option("--rewrite", help="First replace standard recurrent nodes and loops.")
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
        model.parent / f"{model.stem}.engine" if output is None else output,
        shapes=parse_profiles(shape or (), min_shapes or (), opt_shapes or (), max_shapes or ()),
        constants=parse_constants(constant or ()),
        backend=backend,
        plugins=plugins or (),
        native=not no_plugins,
        embed_plugins=embed_plugins,
        rewrite=rewrite,
        workspace=None if workspace is None else parse_bytes(workspace),
        timing_cache=timing_cache,
        optimization_level=optimization_level,
        compute_capabilities=[
            parse_capability(one) for text in compute_capability or () for one in text.split(",")
        ],
        progress=True,
    )
    (print_json if as_json else print_engine)(summary.report)
