"""The kernels as differentiable PyTorch functions."""

from trtrnn._extras import require as _require

_require("torch", extra="torch", purpose="trtrnn.ops")

from trtrnn.ops._sru import sru  # noqa: E402

__all__ = ["sru"]
