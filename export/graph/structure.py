"""Reading a model's connected graph without its weights, to follow its data flow."""

from pathlib import Path

import onnx_ir as ir

from trtrnn.export.graph.editing import inline_functions
from trtrnn.export.graph.queries import is_fallback
from trtrnn.export.graph.storage import read_without_weights


def read_structure(path: Path) -> ir.Model:
    """Return the model with its functions inlined, and trtrnn's nodes left whole.

    It cannot be run or saved.
    """
    model = read_without_weights(path)
    for key, function in list(model.functions.items()):
        if is_fallback(function):
            del model.functions[key]
        # Inlining refuses a function of another opset, though the data flows alike in all.
        function.opset_imports.update(model.opset_imports)
    inline_functions(model, set(model.functions.values()))
    return model
