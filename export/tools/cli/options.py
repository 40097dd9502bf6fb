"""The arguments of the commands that load a model."""

from pathlib import Path
from typing import Annotated

import typer

ModelFile = Annotated[Path, typer.Argument(help="An ONNX file or a TensorRT engine.")]
ThreadsOption = Annotated[
    int | None, typer.Option(help="ONNX Runtime's threads; by default one for each core.")
]
DeviceOption = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.")]
PluginOption = Annotated[
    list[str] | None,
    typer.Option("--plugin", help="A library or Python module of your own that an engine needs."),
]
