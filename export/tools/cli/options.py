"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from trtrnn.export.runtime.onnxruntime import MOST_THREADS

ModelFile = Annotated[Path, typer.Argument(help="An ONNX file or a TensorRT engine.")]
ThreadsOption = Annotated[
    int | None,
    typer.Option(
        help=f"How many threads ONNX Runtime uses, up to {MOST_THREADS}. "
        "The default is one per core."
    ),
]
DeviceOption = Annotated[str | None, typer.Option(help="Where to run: cpu, cuda or cuda:N.")]
PluginOption = Annotated[
    list[str] | None,
    typer.Option("--plugin", help="A library or Python module that holds your own plugins."),
]
InputOption = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        help="An input from a file, as in x=example.npy or inputs.npz, "
        "made-up values of a shape, as in x=35x8x128 or ids=35x8:int64, "
        "or the value of a scalar, as in rate=16000.",
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
