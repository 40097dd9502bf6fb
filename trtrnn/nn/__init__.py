"""Recurrent layers on the native kernels."""

from trtrnn.extras import require as _require

_require("torch", extra="torch", purpose="trtrnn.nn")

from trtrnn.nn._any_cell import Recurrent
from trtrnn.nn._cells import SLSTM, LayerNormLSTM, LiGRU, MinGRU
from trtrnn.nn._qrnn import QRNN
from trtrnn.nn._recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from trtrnn.nn._spiking import LIF
from trtrnn.nn._sru import SRU
from trtrnn.nn._sru_cell import SRUCell
from trtrnn.nn._tile import Tile
from trtrnn.nn.fx_leaves import register_leaves as _register_leaves

_register_leaves()

__all__ = [
    "GRU",
    "LIF",
    "LSTM",
    "QRNN",
    "RNN",
    "SLSTM",
    "SRU",
    "GRUCell",
    "LSTMCell",
    "LayerNormLSTM",
    "LiGRU",
    "MinGRU",
    "RNNCell",
    "Recurrent",
    "SRUCell",
    "Tile",
]
