"""Recurrent layers on the native kernels."""

from trtrnn._extras import require as _require

_require("torch", extra="torch", purpose="trtrnn.nn")

from trtrnn.nn._sru import SRU  # noqa: E402
from trtrnn.nn._sru_cell import SRUCell  # noqa: E402

__all__ = ["SRU", "SRUCell"]
