"""Letting a traced model test a tensor, or turn one into a list or an array, where that is safe."""

import contextlib
import inspect
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from trtrnn.export.pytorch.comprehensions import vector_of
from trtrnn.export.pytorch.host_vector import HostVector, unwrapped
from trtrnn.export.pytorch.redirection import redirected
from trtrnn.export.pytorch.user_code import ValueReadError, current_site
from trtrnn.export.pytorch.value_reads import CONVERSIONS, TESTS, ValueReads


@contextlib.contextmanager
def host_values(reads: ValueReads) -> Iterator[None]:
    """Within this block, let a model that is being traced make these reads of values."""

    # The tracer's tensors have a `tolist` of their own, which no mode sees.
    def tolist(tensor: Tensor) -> Any:
        is_dynamic_vector = tensor.dim() == 1 and not isinstance(tensor.shape[0], int)
        defers = is_dynamic_vector and current_site() in reads.unsafe
        return HostVector(tensor, is_list=True) if defers else original(tensor)

    with contextlib.ExitStack() as stack:
        if reads.unsafe:
            original = stack.enter_context(redirected(FakeTensor.tolist, tolist))
        with _HostValues(reads):
            yield


class _HostValues(TorchFunctionMode):
    """Answers the harmless tests of tensors, and defers conversions to lists and arrays."""

    def __init__(self, reads: ValueReads) -> None:
        super().__init__()
        self._reads = reads

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or (torch._C._is_tracing() and _has_own_symbolic()):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in ("tensor", "as_tensor") and args and (vector := _traced(args[0])) is not None:
            return vector.to(kwargs.get("dtype"))
        if any(isinstance(leaf, HostVector) for leaf in pytree.tree_leaves((args, kwargs))):
            args, kwargs = pytree.tree_map(unwrapped, (args, kwargs))
        # TorchScript's tracer would write whatever Python reads into the graph as a constant.
        bakes = torch._C._is_tracing()
        if name == "item" and bakes:
            return args[0].reshape(())
        if (name in TESTS or name in CONVERSIONS) and (site := current_site()):
            if name in TESTS and site in self._reads.answers:
                return self._reads.answers[site]
            if name == "numpy" and not (bakes and site not in self._reads.unsafe):
                return HostVector(args[0])
            if name == "tolist" and site in self._reads.unsafe and args[0].dim() == 1:
                return HostVector(args[0], is_list=True)
            if bakes and site in self._reads.unsafe:
                raise ValueReadError(site.line)
        return func(*args, **kwargs)


def _traced(value: Any) -> Tensor | None:
    """Return the tensor that a traced list or array stands for, or None for any other value."""
    if isinstance(value, HostVector):
        return value.tensor
    if _holds_traced_scalars(value):
        return torch.stack(list(map(_scalar, value)))
    return vector_of(value)


def _holds_traced_scalars(value: Any) -> bool:
    """Return whether this is a list whose numbers `torch.tensor` would need to read."""
    items = value if isinstance(value, list | tuple) else ()
    traced = [item for item in items if not isinstance(item, int)]
    return bool(traced) and all(
        isinstance(item, torch.SymInt) or (isinstance(item, Tensor) and item.dim() == 0)
        for item in traced
    )


def _scalar(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=torch.int64)


def _has_own_symbolic() -> bool:
    """Return whether this call is inside an autograd function that states its ONNX form itself."""
    apply = torch.autograd.Function.apply.__code__
    frames = traceback.walk_stack(inspect.currentframe())
    return any(f.f_code is apply and hasattr(f.f_locals["cls"], "symbolic") for f, _ in frames)
