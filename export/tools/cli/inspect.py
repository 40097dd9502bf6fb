"""The `trtrnn inspect` command, which describes an ONNX file or an engine."""

import collections
import textwrap
from pathlib import Path
from typing import Annotated, Any

import onnx_ir as ir
import typer

from trtrnn.export.base.files import existing_file
from trtrnn.export.base.specs import TensorSpec, is_named
from trtrnn.export.graph.cell_nodes import is_cell, listing_of
from trtrnn.export.graph.declarations import input_specs, output_specs
from trtrnn.export.graph.node_checks import check_nodes
from trtrnn.export.graph.queries import all_nodes, default_opset, is_onnx_op
from trtrnn.export.graph.stock import STOCK
from trtrnn.export.graph.storage import read_outline, weight_files
from trtrnn.export.graph.stream_plan import record_report
from trtrnn.export.graph.stream_record import read_stream_record
from trtrnn.export.runtime.loading import is_engine
from trtrnn.export.runtime.tensorrt.engine import describe_engine
from trtrnn.export.tools.cli.options import JsonFlag, ModelFile, PluginOption
from trtrnn.export.tools.cli.output import (
    print_engine,
    print_json,
    print_stream,
    print_table,
    print_tensors,
    say,
)
from trtrnn.native import DOMAIN

_STANDARD_DOMAINS = ("", "ai.onnx.ml")
_LONGEST_LIST = 16  # The table gives only the length of a longer one, such as a cell's program.


def inspect(
    file: ModelFile,
    programs: Annotated[
        bool, typer.Option("--programs", help="List the program of each cell in an ONNX file.")
    ] = False,
    plugins: PluginOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a model's inputs, outputs, dynamic axes, recorded states and custom nodes."""
    if not is_engine(existing_file(file)):
        (print_json if as_json else print_onnx)(describe_onnx(file, programs=programs))
    elif programs:
        raise ValueError(f"--programs needs an ONNX file, and {file} is an engine")
    else:
        (print_json if as_json else print_engine)(describe_engine(file, plugins or ()))


def describe_onnx(path: Path, *, programs: bool = False) -> dict[str, Any]:
    """Return the report that `trtrnn inspect --json` prints for an ONNX file."""
    model = read_outline(path)
    check_nodes(model)
    inputs, nodes = input_specs(model), list(all_nodes(model))
    functions = {(function.domain, function.name) for function in model.functions.values()}
    axes = [axis for spec in inputs for axis in spec.shape or () if is_named(axis)]
    return {
        "path": str(path),
        "size": sum(file.stat().st_size for file in (path, *weight_files(model))),
        "opset": default_opset(model),
        "inputs": list(map(_tensor, inputs)),
        "outputs": list(map(_tensor, output_specs(model))),
        "axes": list(dict.fromkeys(axes)),
        "stream": record_report(read_stream_record(model.metadata_props)),
        "custom_nodes": [
            {
                "name": node.name,
                "domain": node.domain,
                "op": node.op_type,
                "attributes": _attributes(node),
                "fallback": (node.domain, node.op_type) in functions,
                **({"listing": listing_of(node)} if programs and is_cell(node) else {}),
            }
            for node in nodes
            if node.domain not in _STANDARD_DOMAINS
        ],
        "stock_recurrent_nodes": collections.Counter(
            node.op_type for node in nodes if is_onnx_op(node, *STOCK)
        ),
    }


def _tensor(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "dtype": spec.dtype.name, "shape": spec.shape}


def _attributes(node: ir.Node) -> dict[str, Any]:
    """Return the attributes that are numbers, lists of numbers or text."""
    return {
        name: list(a.value) if isinstance(a.value, tuple) else a.value
        for name, a in node.attributes.items()
        if name != "plugin_namespace" and isinstance(a.value, int | float | tuple | str)
        if a.value != ""
    }


def _shown(value: Any) -> Any:
    is_long = isinstance(value, list) and len(value) > _LONGEST_LIST
    return f"[{len(value)} numbers]" if is_long else value


def print_onnx(report: dict[str, Any]) -> None:
    say(f"{report['path']}: opset {report['opset']}, {report['size']:,} bytes")
    print_tensors(report)
    say(f"Dynamic axes: {', '.join(report['axes']) or 'none with a name'}")
    print_stream(report)
    if nodes := report["custom_nodes"]:
        print_table(
            ("custom node", "attributes", "fallback"),
            [
                (
                    f"{node['domain']}::{node['op']}",
                    " ".join(f"{name}={_shown(v)}" for name, v in node["attributes"].items()),
                    "yes" if node["fallback"] else "no",
                )
                for node in nodes
            ],
        )
    if any(node["domain"] == DOMAIN and not node["fallback"] for node in nodes):
        say("Only trtrnn's kernels can run this file. trtrnn.export.finalize adds the fallbacks.")
    if stock := report["stock_recurrent_nodes"]:
        counts = ", ".join(f"{count} {name}" for name, count in stock.items())
        say(f"Stock recurrent nodes: {counts}. `trtrnn rewrite` puts them on trtrnn's kernels.")
    for node in nodes:
        if "listing" in node:
            say(f"\n{node['name'] or node['op']}:\n{textwrap.indent(node['listing'], '  ')}")
