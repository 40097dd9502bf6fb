"""How the stock recurrent operators (ONNX's LSTM, GRU and RNN) correspond to trtrnn's nodes."""

from typing import Any, NamedTuple

import onnx_ir as ir

from trtrnn.export.graph.queries import constant

DIRECTIONS = ("forward", "reverse", "bidirectional")

# This is the largest float32, so as a node's clip it changes nothing.
IDLE_CLIP = (2 - 2**-23) * 2.0**127

_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
# Each activation has ONNX Runtime's default for its alpha and its beta, if it takes them.
_DEFAULTS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(["relu", "tanh", "sigmoid", "softsign", "softplus"], ()),
    **dict.fromkeys(["affine", "scaledtanh"], (0, 0)),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (0,),
    "elu": (1,),
}


class Stock(NamedTuple):
    """One of ONNX's recurrent operators."""

    name: str
    layer: str
    """The name of trtrnn's node that computes the same layer."""
    gates: tuple[int, ...]
    """For each gate in trtrnn's order, its index in ONNX's order."""
    activations: tuple[str, ...]
    """The default activations of one direction."""
    states: int
    """The number of state tensors: 2 for h and c, or 1 for h alone."""


STOCK = {
    stock.name: stock
    for stock in (
        Stock("LSTM", "LstmLayer", (0, 2, 3, 1), ("sigmoid", "tanh", "tanh"), 2),
        Stock("GRU", "GruLayer", (1, 0, 2), ("sigmoid", "tanh"), 1),
        Stock("RNN", "ElmanLayer", (0,), ("tanh",), 1),
    )
}


class Activation(NamedTuple):
    name: str
    parameters: tuple[float, ...]


class StockNode:
    """A stock node's inputs and attributes, with their defaults."""

    def __init__(self, node: ir.Node, op_type: str | None = None) -> None:
        self.stock = STOCK[op_type or node.op_type]
        self.inputs: dict[str, Any] = dict.fromkeys(_INPUTS) | dict(
            zip(_INPUTS, node.inputs, strict=False)
        )
        self.attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        self.direction = self.attributes.get("direction", "forward")
        self.directions = 2 if self.direction == "bidirectional" else 1
        self.batch_first = bool(self.attributes.get("layout", 0))
        clip = self.attributes.get("clip")
        self.clip: float | None = None if clip == IDLE_CLIP else clip
        self.couples_gates = bool(self.attributes.get("input_forget"))
        self.dtype: Any = type_of(node)
        shape = self.inputs["R"] and self.inputs["R"].shape
        self.hidden: Any = self.attributes.get("hidden_size", shape[-1] if shape else None)

    @property
    def has_peepholes(self) -> bool:
        return bool(self.inputs["P"] and ((p := constant(self.inputs["P"])) is None or p.any()))

    @property
    def activations(self) -> list[Activation]:
        """The activations of all directions. Each takes the next alpha and beta, if it has any."""
        usual = self.stock.activations * self.directions
        names = [name.lower() for name in self.attributes.get("activations") or usual]
        lists = [iter(self.attributes.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
        return [
            Activation(name, tuple(map(next, lists, _DEFAULTS.get(name, ()))))
            for name in names[: len(usual)]
        ]

    def fault(self) -> str | None:
        """Return why the node's results are not defined, or None if they are."""
        if self.direction not in DIRECTIONS:
            return f"its direction is {self.direction!r}"
        names = [activation.name for activation in self.activations]
        if len(names) < len(self.stock.activations) * self.directions or {*names} - {*_DEFAULTS}:
            return f"its activations are {', '.join(self.attributes['activations'])}"
        if self.clip is not None and not (isinstance(self.clip, float) and self.clip > 0):
            return f"its clip is {self.clip}"
        if not all(self.inputs[name] for name in "XWR"):
            return "it lacks an input"
        if self.dtype is None or not isinstance(self.hidden, int):
            return "the file does not state its type or its hidden size"
        rows, hidden = len(self.stock.gates) * self.hidden, self.hidden
        starts = {"W": (rows,), "R": (rows, hidden), "B": (2 * rows,), "P": (3 * hidden,)}
        for name, start in starts.items():
            expected, array = (self.directions, *start), constant(self.inputs[name])
            if array is not None and array.shape[: len(expected)] != expected:
                return f"its {name} is {array.shape}, which does not fit its attributes"
        return None


def type_of(node: ir.Node) -> ir.DataType | None:
    """Return a stock node's floating-point type, or None if none of its tensors states one."""
    inputs = zip(_INPUTS, node.inputs, strict=False)
    floats = [value for name, value in inputs if value and name != "sequence_lens"]
    known = [ir.convenience.get_const_tensor(v) or v for v in (*floats, *node.outputs)]
    return next((value.dtype for value in known if value.dtype), None)
