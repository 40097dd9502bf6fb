"""trtrnn export"""

import contextlib
import enum
import sys
from pathlib import Path
from typing import Annotated

import typer

from trtrnn.export.graph.stock import STOCK
from trtrnn.export.pytorch.exporter import to_onnx
from trtrnn.export.tools.cli.inputs import InputOption, read_inputs
from trtrnn.export.tools.cli.inspect import describe_onnx, print_onnx
from trtrnn.export.tools.cli.output import FALLBACK_NOTE, JsonFlag, print_json, say
from trtrnn.extras import require


class Precision(enum.StrEnum):
    fp32 = "fp32"
    fp16 = "fp16"
    bf16 = "bf16"


def export(
    factory: Annotated[
        str,
        typer.Argument(help="package.module:name or file.py:name, of a model or what makes one."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")],
    inputs: InputOption = None,
    weights: Annotated[
        Path | None, typer.Option(help="A checkpoint from torch.save, or a safetensors file.")
    ] = None,
    output_names: Annotated[
        list[str] | None, typer.Option("--output-name", help="For each result, in order.")
    ] = None,
    precision: Annotated[
        Precision, typer.Option(help="Of weights and products. Inputs and states stay fp32.")
    ] = Precision.fp32,
    standard: Annotated[
        bool,
        typer.Option(
            "--standard", help="Write only ONNX's own operators: faster in stock ONNX Runtime."
        ),
    ] = False,
    verify: Annotated[bool, typer.Option(help="Compare with PyTorch at other sizes.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Export a PyTorch model, with dynamic time and batch, and check the file.

    Name each --input after an argument of `forward`; hx.0 and hx.1 make the tuple hx.
    """
    if not (given := read_inputs(inputs)):
        raise ValueError("export needs an example, as in --input x=35x8x128")
    if weights and weights.exists() and output.exists() and output.samefile(weights):
        raise ValueError(f"--output would overwrite the weights {weights}")
    require("torch", extra="torch", purpose="trtrnn export")
    from trtrnn.export.tools.cli.torch_model import example_call, load_weights, make_model

    with contextlib.redirect_stdout(sys.stderr):  # the model may print, and the report may be JSON
        model = make_model(factory)
        if weights:
            load_weights(model, weights)
        args, kwargs, input_names = example_call(model, given)
        to_onnx(
            model,
            args,
            output,
            kwargs=kwargs,
            input_names=input_names,
            output_names=output_names,
            precision=precision.value,
            standard=standard,
            verify=verify,
        )
    report = describe_onnx(output)
    if as_json:
        print_json(report)
        return
    print_onnx(report)
    if {node["op"] for node in report["custom_nodes"]} & {stock.node for stock in STOCK.values()}:
        say(f"{FALLBACK_NOTE} For that, export with --standard.")
