"""The kernels as differentiable PyTorch functions."""

from trtrnn.extras import require as _require

_require("torch", extra="torch", purpose="trtrnn.ops")

from trtrnn.ops._elman import elman
from trtrnn.ops._forget_mult import forget_mult
from trtrnn.ops._gru import gru
from trtrnn.ops._lstm import lstm
from trtrnn.ops._qrnn import qrnn
from trtrnn.ops._scan import describe_scan, scan
from trtrnn.ops._sru import sru
from trtrnn.ops._tile import tile
from trtrnn.ops.schedules import record_schedules

__all__ = [
    "describe_scan",
    "elman",
    "forget_mult",
    "gru",
    "lstm",
    "qrnn",
    "record_schedules",
    "scan",
    "sru",
    "tile",
]
