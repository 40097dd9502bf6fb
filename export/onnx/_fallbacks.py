"""Giving each of trtrnn's nodes the function that runtimes without the kernels run."""

from collections.abc import Callable

import onnx

from trtrnn.export.onnx import _columns
from trtrnn.export.onnx._function import Values, make_function
from trtrnn.export.onnx._model import custom_nodes
from trtrnn.native import core

FALLBACKS: dict[str, Callable[..., Values]] = {"SruRecurrence": _columns.sru}


def attach_functions(model: onnx.ModelProto) -> None:
    """Do this last: an optimizer would inline the functions and drop the nodes."""
    opset = next(entry.version for entry in model.opset_import if entry.domain == "")
    for name in sorted({node.op_type for node in custom_nodes(model)}):
        model.functions.append(make_function(core().nodes[name], FALLBACKS[name], opset))
