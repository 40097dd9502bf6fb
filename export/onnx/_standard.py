"""Leaving a model with ONNX's own operators only, and no functions."""

import onnx_ir as ir
import onnxscript.optimizer

from trtrnn.export.onnx._editing import Editor, is_stock
from trtrnn.export.onnx._stock import STOCK


def lower(model: ir.Model) -> None:
    """The functions must be attached."""
    if model.functions:
        # This inlines them, and removes the branches that their attributes rule out.
        onnxscript.optimizer.optimize(model)
    editor = Editor(model)
    for node in list(model.graph):
        if is_stock(node, *STOCK):  # some runtimes take their weights only as initializers
            editor.fold_inputs(node)
    for domain in model.opset_imports.keys() - {n.domain for n in model.graph.all_nodes()} - {""}:
        del model.opset_imports[domain]
