"""Giving each of trtrnn's nodes the function that runtimes without the kernels run."""

from collections.abc import Callable

import onnx

from trtrnn.export.onnx import _columns, _dense
from trtrnn.export.onnx._function import Builder, Values, make_function
from trtrnn.export.onnx._model import custom_nodes
from trtrnn.native import core


def _tile(g: Builder, *, x: str) -> Values:
    return [g("Tile", x, g.attribute("reps", is_list=True))]


FALLBACKS: dict[str, Callable[..., Values]] = {
    "SruRecurrence": _columns.sru,
    "ForgetMultRecurrence": _columns.forget_mult,
    "QrnnRecurrence": _columns.qrnn,
    "TileCopies": _tile,
    "LstmRecurrence": _dense.lstm,
    "GruRecurrence": _dense.gru,
    "ElmanRecurrence": _dense.elman,
}


def attach_functions(model: onnx.ModelProto) -> None:
    """Do this last: an optimizer would inline the functions and drop the nodes."""
    opset = next(entry.version for entry in model.opset_import if entry.domain == "")
    for name in sorted({node.op_type for node in custom_nodes(model)}):
        model.functions.append(make_function(core().nodes[name], FALLBACKS[name], opset))
