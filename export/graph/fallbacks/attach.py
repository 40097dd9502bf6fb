"""Giving each of trtrnn's nodes the function that runtimes without the kernels run."""

from collections.abc import Callable

import onnx
import onnx_ir as ir

from trtrnn.export.graph.fallbacks import columns, dense
from trtrnn.export.graph.fallbacks.builder import Builder, Values, make_function
from trtrnn.export.graph.nodes import custom_nodes, default_opset
from trtrnn.native import DOMAIN, DOMAIN_VERSION, core


def _tile(g: Builder, *, x: str) -> Values:
    return [g("Tile", x, g.attribute("reps", is_list=True))]


FALLBACKS: dict[str, Callable[..., Values]] = {
    "SruRecurrence": columns.sru,
    "ForgetMultRecurrence": columns.forget_mult,
    "QrnnRecurrence": columns.qrnn,
    "TileCopies": _tile,
    "LstmRecurrence": dense.lstm,
    "GruRecurrence": dense.gru,
    "ElmanRecurrence": dense.elman,
}


def attach_functions(model: onnx.ModelProto) -> None:
    """Those that it lacks. Do this last: an optimizer would inline them and drop the nodes."""
    present = {function.name for function in model.functions if function.domain == DOMAIN}
    needed = {node.op_type for node in custom_nodes(model)}
    model.functions.extend(_functions(needed - present, default_opset(model)))


def attach_to_graph(model: ir.Model) -> None:
    """The same for a model that is being edited."""
    graphs: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    needed = {node.op_type for g in graphs for node in g.all_nodes() if node.domain == DOMAIN}
    for proto in _functions(needed, model.opset_imports.get("", 0)):
        function = ir.serde.deserialize_function(proto)
        model.functions.setdefault(function.identifier(), function)
        model.opset_imports[DOMAIN] = DOMAIN_VERSION


def _functions(names: set[str], opset: int) -> list[onnx.FunctionProto]:
    return [make_function(core().nodes[name], FALLBACKS[name], opset) for name in sorted(names)]
