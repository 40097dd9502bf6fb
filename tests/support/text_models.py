"""Small ONNX files that are written in ONNX's textual syntax."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

HEADER = '<ir_version: 9, opset_import: ["" : 18, "mine" : 1, "com.microsoft" : 1]>'

# These are the weights of layers with 4 inputs and 4 units.
GRU = {"W": (1, 12, 4), "R": (1, 12, 4)}
LSTM = {"W": (1, 16, 4), "R": (1, 16, 4)}


def write(path, text, metadata=None, **weights):
    """Save the graph, and return its path.

    A tuple gives the shape of a random weight, which depends only on its name. Anything else gives
    the weight's value.
    """
    model = parser.parse_model(HEADER + text)
    for name, value in weights.items():
        random = np.random.default_rng(list(name.encode()))
        array = random.standard_normal(value, "f") / 3 if isinstance(value, tuple) else value
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return Path(path)
