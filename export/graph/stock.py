"""How the stock recurrent operators (ONNX's LSTM, GRU and RNN) correspond to trtrnn's nodes."""

from typing import NamedTuple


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
