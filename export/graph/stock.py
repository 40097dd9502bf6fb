"""How ONNX's own recurrent operators correspond to our nodes."""

from typing import NamedTuple


class Stock(NamedTuple):
    name: str
    node: str
    gates: tuple[int, ...]
    """For each of our blocks of gates, its place among ONNX's."""
    activations: tuple[str, ...]
    """Of one direction, by default."""
    states: int


STOCK = {
    stock.name: stock
    for stock in (
        Stock("LSTM", "LstmRecurrence", (0, 2, 3, 1), ("sigmoid", "tanh", "tanh"), 2),
        Stock("GRU", "GruRecurrence", (1, 0, 2), ("sigmoid", "tanh"), 1),
        Stock("RNN", "ElmanRecurrence", (0,), ("tanh",), 1),
    )
}
