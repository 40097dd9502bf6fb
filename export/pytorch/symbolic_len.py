"""Keeping `len(x)` dynamic while a model is traced.

Python makes a plain number of whatever `__len__` returns. So, as `torch.fx.wrap("len")` does, this
gives the modules that call it a `len` of their own, which differs only for a tracer's tensors.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch._subclasses import FakeTensor

from trtrnn.export.pytorch.host_vector import unwrapped


@contextlib.contextmanager
def symbolic_len(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Add that `len` to the globals of these modules until the block ends."""
    changed = [namespace for namespace in namespaces if "len" not in namespace]
    for namespace in changed:
        namespace["len"] = _len
    try:
        yield
    finally:
        for namespace in changed:
            del namespace["len"]


def _len(value: Any) -> int:
    tensor = unwrapped(value)
    return tensor.shape[0] if isinstance(tensor, FakeTensor) and tensor.dim() else len(value)
