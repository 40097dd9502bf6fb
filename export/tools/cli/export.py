"""The `trtrnn export` and `trtrnn rewrite` commands, which write ONNX files."""

import collections
import contextlib
import dataclasses
import enum
import sys
from pathlib import Path
from typing import Annotated

import typer

from trtrnn.export.base.files import existing_file, output_file
from trtrnn.export.graph.input_hints import read_hints
from trtrnn.export.graph.layers import recurrence_of
from trtrnn.export.graph.queries import custom_nodes
from trtrnn.export.graph.rewriter import RewriteReport
from trtrnn.export.graph.stock import STOCK
from trtrnn.export.graph.storage import read_outline
from trtrnn.export.pytorch.exporter import ExportReport, to_onnx
from trtrnn.export.runtime import rewriting
from trtrnn.export.runtime.size_search import USUAL_STEPS
from trtrnn.export.tools.cli.inputs import completed, read_inputs
from trtrnn.export.tools.cli.inspect import describe_onnx, print_onnx
from trtrnn.export.tools.cli.options import InputOption, JsonFlag
from trtrnn.export.tools.cli.output import print_json, say
from trtrnn.extras import require
from trtrnn.native import core

OnnxOutput = Annotated[
    str, typer.Option("--output", "-o", metavar="PATH", help="The ONNX file to write.")
]

_FALLBACK_NOTE = (
    "Without trtrnn's kernels, ONNX Runtime runs these layers as loops, which are slower than its "
    "built-in operators."
)


class Precision(enum.StrEnum):
    fp32 = "fp32"
    fp16 = "fp16"
    bf16 = "bf16"


class Quantize(enum.StrEnum):
    int8 = "int8"
    fp16 = "fp16"


PrecisionOption = Annotated[
    Precision, typer.Option(help="The type of weights and products. Inputs and states stay fp32.")
]
QuantizeOption = Annotated[
    Quantize | None,
    typer.Option(help="Store the recurrent layers' weights in this type, for speed on a CPU."),
]
ToleranceOption = Annotated[
    float | None,
    typer.Option(help="The largest difference allowed, relative to an output's largest value."),
]


def export(
    factory: Annotated[
        str,
        typer.Argument(
            help="A model, or a class or function that makes one, "
            "as package.module:name or file.py:name."
        ),
    ],
    output: OnnxOutput,
    inputs: InputOption = None,
    weights: Annotated[
        Path | None, typer.Option(help="A checkpoint from torch.save, or a safetensors file.")
    ] = None,
    output_names: Annotated[
        list[str] | None,
        typer.Option("--output-name", help="A name for an output. Give one for each, in order."),
    ] = None,
    precision: PrecisionOption = Precision.fp32,
    quantize: QuantizeOption = None,
    standard: Annotated[
        bool,
        typer.Option(
            "--standard",
            help="Write only standard operators, which stock ONNX Runtime runs faster.",
        ),
    ] = False,
    streaming: Annotated[
        bool,
        typer.Option(
            "--streaming",
            help="Take a sequence a chunk at a time, with all state as inputs and outputs.",
        ),
    ] = False,
    verify: Annotated[
        bool, typer.Option(help="Compare the file with PyTorch at other sizes than the example's.")
    ] = True,
    tolerance: ToleranceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Export a PyTorch model, with dynamic time and batch, and check the file.

    Name each --input after an argument of `forward`. For a tuple hx, give hx.0 and hx.1.
    """
    if not (given := read_inputs(inputs)):
        raise ValueError("export needs an example, as in --input x=35x8x128")
    target = output_file(output)
    if weights and weights.exists() and target.exists() and target.samefile(weights):
        raise ValueError(f"--output would overwrite the weights {weights}")
    require("torch", extra="torch", purpose="trtrnn export")
    from trtrnn.export.pytorch.checkpoints import load_weights
    from trtrnn.export.tools.cli.torch_model import example_call, make_model

    # Anything that the model prints must stay out of a JSON report.
    with contextlib.redirect_stdout(sys.stderr):
        model = make_model(factory)
        if weights:
            load_weights(model, weights)
        args, kwargs, input_names = example_call(model, given)
        done = to_onnx(
            model,
            args,
            output,
            kwargs=kwargs,
            input_names=input_names,
            output_names=output_names,
            precision=precision.value,
            quantize=quantize.value if quantize else None,
            standard=standard,
            streaming=streaming,
            verify=verify,
            tolerance=tolerance,
        )
    report = describe_onnx(target) | dataclasses.asdict(done)
    if as_json:
        print_json(report)
        return
    print_onnx(report)
    say(f"Exported with {done.route}, and {'verified' if done.verified else 'not verified'}.")
    for loop in done.loops:
        if not loop.reason:  # The others have had their warnings.
            say(f"Lifted the loop at {loop.file}:{loop.line}.")
    _say_narrowing(done, "PyTorch's")
    layers = [core().layers[stock.layer] for stock in STOCK.values()]
    dense = {op.name for layer in layers for op in (layer, recurrence_of(layer))}
    if dense.intersection(node["op"] for node in report["custom_nodes"]):
        say(f"{_FALLBACK_NOTE} For that, export with --standard.")


def rewrite(
    file: Annotated[Path, typer.Argument(help="An ONNX file.")],
    output: OnnxOutput,
    precision: PrecisionOption = Precision.fp32,
    quantize: QuantizeOption = None,
    standard: Annotated[
        bool,
        typer.Option(
            "--standard",
            help="Go the other way: replace trtrnn's nodes and all functions with standard "
            "operators, for any runtime.",
        ),
    ] = False,
    inputs: InputOption = None,
    verify: Annotated[
        bool,
        typer.Option(help="With --standard, --quantize or fp16, compare the results with before."),
    ] = True,
    tolerance: ToleranceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Replace an ONNX file's recurrent nodes, loops and unrolled steps with trtrnn's nodes.

    The error of a narrowed or standard file is measured on --input, or else on made-up inputs.
    """
    example = None
    if given := read_inputs(inputs):
        if not verify or not (precision == Precision.fp16 or quantize or standard):
            raise ValueError(
                "--input serves only to verify --quantize or --precision fp16, or --standard"
            )
        example = completed(read_hints(existing_file(file)), given, {}, time=USUAL_STEPS, batch=1)
    report = rewriting.rewrite(
        file,
        output,
        precision=precision.value,
        quantize=quantize.value if quantize else None,
        standard=standard,
        verify=example or verify,
        tolerance=tolerance,
    )
    if as_json:
        print_json({"file": output} | dataclasses.asdict(report))
        return
    if standard:
        _say_standard(report, output)
        return
    if total := len(report.replaced) + len(report.kept) + len(report.other_recurrences):
        say(f"Wrote {output}, with {len(report.replaced)} of {total} recurrences replaced.")
    else:
        say(
            f"Wrote {output}, with nothing replaced. Looked for recurrent nodes, loops and cells "
            "in plain operators, in the graph, its subgraphs and its functions, and found none."
        )
        if ours := custom_nodes(read_outline(Path(output))):
            say(f"The file already has {len(ours)} of trtrnn's nodes.")
        else:
            say("If the model has a recurrent layer, export it from PyTorch with: trtrnn export")
    for name, reason in (*report.kept.items(), *report.other_recurrences.items()):
        say(f"Kept {name}, since {reason}.")
    _say_narrowing(report, "the float32 file's")
    if report.replaced:
        say(f"{_FALLBACK_NOTE} There, keep the original file.")


def _say_standard(report: RewriteReport, output: str) -> None:
    if counts := collections.Counter(report.operators.values()):
        became = ", ".join(f"{count} {operator}" for operator, count in counts.items())
        say(f"Wrote {output}, with no functions. trtrnn's nodes became: {became}.")
    else:
        say(f"Wrote {output}, with no functions. The file had none of trtrnn's nodes.")
    if loops := [name for name, operator in report.operators.items() if operator == "Scan"]:
        say(f"ONNX has no operator for these, so they run as slower loops: {', '.join(loops)}")
    for name, reason in report.kept.items():
        say(f"Kept {name}, since {reason}.")
    _say_narrowing(report, "the original's")
    if report.error is None:
        say("The file was not verified.")


def _say_narrowing(report: ExportReport | RewriteReport, reference: str) -> None:
    if done := report.quantization:
        count = f"{len(done.layers)} layer{'s' * (len(done.layers) > 1)}"
        say(
            f"Stored the weights of {count} in {done.weights}: {done.bytes_before:,} bytes became "
            f"{done.bytes_after:,} ({done.bytes_after / done.bytes_before:.0%})."
        )
        for name, reason in done.skipped.items():
            say(f"Did not quantize {name}, since {reason}.")
    if report.error is not None:
        say(
            f"The results differ from {reference} by at most {report.error:.1e} of an output's "
            f"largest value. The limit is {report.tolerance:g}."
        )
