"""ONNX files with one stock recurrent node, as other exporters write them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
SIZE, HIDDEN = 4, 5


class StockModel:
    """A model of one LSTM, GRU or RNN node with random weights.

    `given` names the optional inputs that the node has. `fed` names the weights that are inputs of
    the graph, and not initializers. `size` is that of both the input and the state.
    """

    def __init__(
        self, op, *, given=("B",), fed=(), dtype=np.float32, opset=17, size=None, **attributes
    ):
        self.size, self.hidden = size or SIZE, size or HIDDEN
        self.op, self.given, self.fed, self.dtype, self.opset = op, given, fed, dtype, opset
        self.attributes = attributes
        self.directions = d = 2 if attributes.get("direction") == "bidirectional" else 1
        rows = GATES[op] * self.hidden
        shapes = {
            "W": (rows, self.size),
            "R": (rows, self.hidden),
            "B": (2 * rows,),
            "P": (3 * self.hidden,),
        }
        self.random = np.random.default_rng(0)
        self.weights = {
            name: self._draw((d, *shape)) / (size**0.5 if size else 2)
            for name, shape in shapes.items()
            if name in ("W", "R", *given)
        }

    def _draw(self, shape):
        return self.random.standard_normal(shape).astype(self.dtype)

    def _shapes(self, time, batch):
        d, order = self.directions, slice(None, None, -1 if self.attributes.get("layout") else 1)
        state = (*(d, batch)[order], self.hidden)
        inputs = {
            "X": (*(time, batch)[order], self.size),
            "lens": (batch,),
            "h0": state,
            "c0": state,
        }
        y = (
            (batch, time, d, self.hidden)
            if self.attributes.get("layout")
            else (time, d, batch, self.hidden)
        )
        return (
            {name: shape for name, shape in inputs.items() if name in ("X", *self.given)}
            | {name: self.weights[name].shape for name in self.fed},
            {"Y": y, "Y_h": state} | ({"Y_c": state} if self.op == "LSTM" else {}),
        )

    def inputs(self, time, batch):
        arrays = {name: self._draw(shape) for name, shape in self._shapes(time, batch)[0].items()}
        if "lens" in arrays:
            arrays["lens"] = np.linspace(time, 0, batch).astype(np.int32)
        return arrays | {name: self.weights[name] for name in self.fed}

    def proto(self):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        inputs, outputs = (
            [
                helper.make_tensor_value_info(n, onnx.TensorProto.INT32 if n == "lens" else kind, s)
                for n, s in side.items()
            ]
            for side in self._shapes("time", "batch")
        )
        optional = ("B", "lens", "h0", "c0", "P")[: 5 if self.op == "LSTM" else 3]
        names = ["X", "W", "R", *(name if name in self.given else "" for name in optional)]
        node = helper.make_node(
            self.op,
            names,
            [v.name for v in outputs],
            "rnn",
            hidden_size=self.hidden,
            **self.attributes,
        )
        weights = [
            numpy_helper.from_array(a, n) for n, a in self.weights.items() if n not in self.fed
        ]
        graph = helper.make_graph([node], "stock", inputs, outputs, weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=max(4, helper.find_min_ir_version_for(opsets))
        )

    def save(self, path, **options):
        onnx.save(self.proto(), path, format="protobuf", **options)
        return path
