"""trtrnn inspect"""

import collections
from pathlib import Path
from typing import Any

import onnx

from trtrnn.export.base.files import existing_file
from trtrnn.export.base.specs import TensorSpec, is_named
from trtrnn.export.graph.nodes import all_nodes, check_nodes, default_opset
from trtrnn.export.graph.ports import input_specs, output_specs
from trtrnn.export.graph.stock import STOCK
from trtrnn.export.graph.storage import external_files, read_graph
from trtrnn.export.runtime.loading import is_engine
from trtrnn.export.runtime.tensorrt.engine import describe_engine
from trtrnn.export.tools.cli.options import JsonFlag, ModelFile, PluginOption
from trtrnn.export.tools.cli.output import print_engine, print_json, print_table, print_tensors, say
from trtrnn.native import DOMAIN

_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")


def inspect(file: ModelFile, plugins: PluginOption = None, as_json: JsonFlag = False) -> None:
    """Show a model's inputs, outputs, dynamic axes and custom nodes."""
    if is_engine(existing_file(file)):
        (print_json if as_json else print_engine)(describe_engine(file, plugins or ()))
    else:
        (print_json if as_json else print_onnx)(describe_onnx(file))


def describe_onnx(path: Path) -> dict[str, Any]:
    model = read_graph(path)
    check_nodes(model)
    inputs, nodes = input_specs(model), list(all_nodes(model))
    functions = {(function.domain, function.name) for function in model.functions}
    axes = [axis for spec in inputs for axis in spec.shape or () if is_named(axis)]
    return {
        "path": str(path),
        "size": sum(file.stat().st_size for file in (path, *external_files(model, path))),
        "opset": default_opset(model),
        "inputs": list(map(_tensor, inputs)),
        "outputs": list(map(_tensor, output_specs(model))),
        "axes": list(dict.fromkeys(axes)),
        "custom_nodes": [
            {
                "name": node.name,
                "domain": node.domain,
                "op": node.op_type,
                "attributes": _attributes(node),
                "fallback": (node.domain, node.op_type) in functions,
            }
            for node in nodes
            if node.domain not in _STANDARD_DOMAINS
        ],
        "stock_recurrent_nodes": collections.Counter(
            n.op_type for n in nodes if n.domain in _STANDARD_DOMAINS and n.op_type in STOCK
        ),
    }


def _tensor(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "dtype": spec.dtype.name, "shape": spec.shape}


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    kinds = onnx.AttributeProto
    return {
        a.name: a.s.decode(errors="replace") if a.s else onnx.helper.get_attribute_value(a)
        for a in node.attribute
        if a.type in (kinds.INT, kinds.INTS, kinds.FLOAT, kinds.FLOATS) or a.s
        if a.name != "plugin_namespace" and not a.ref_attr_name
    }


def print_onnx(report: dict[str, Any]) -> None:
    say(f"{report['path']}: opset {report['opset']}, {report['size']:,} bytes")
    print_tensors(report)
    say(f"Dynamic axes: {', '.join(report['axes']) or 'none with a name'}")
    if nodes := report["custom_nodes"]:
        print_table(
            ("custom node", "attributes", "fallback"),
            [
                (
                    f"{node['domain']}::{node['op']}",
                    " ".join(f"{name}={value}" for name, value in node["attributes"].items()),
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
