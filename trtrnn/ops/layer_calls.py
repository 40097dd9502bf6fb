"""The ops as the layers call them.

A layer knows its sizes and has checked its input, so it has no use for the public functions, which
infer the sizes from their arguments. Each function here takes the layer's name for its errors.

They are defined beside the public functions. Those modules keep their private names, because a
pickle that holds a function such as `trtrnn.ops.lstm` stores the name of its module.
"""

from trtrnn.ops._elman import run_elman
from trtrnn.ops._gru import run_gru
from trtrnn.ops._lstm import run_lstm
from trtrnn.ops._qrnn import run_qrnn
from trtrnn.ops._scan import run_scan
from trtrnn.ops._sru import run_sru
from trtrnn.ops._tile import checked_reps

__all__ = ["checked_reps", "run_elman", "run_gru", "run_lstm", "run_qrnn", "run_scan", "run_sru"]
