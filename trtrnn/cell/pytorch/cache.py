"""The steps that have been traced, so that a call runs no Python of the user's."""

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from trtrnn.cell.pytorch.compiling import Compiled, compile_step
from trtrnn.cell.pytorch.guard import Guard, Untrackable
from trtrnn.cell.pytorch.signature import Signature
from trtrnn.cell.pytorch.tracing import Step
from trtrnn.cell.pytorch.user_code import warn

T = TypeVar("T")

_CACHED_KINDS = 512
# One function or class may have this many variants with one signature, as in a stack of layers.
_CACHED_VARIANTS = 256
# A step that was traced this often probably reads a number that changes with each call.
_TRACES_BEFORE_WARNING = 64


class _Variant(NamedTuple, Generic[T]):
    guard: Guard
    batch: int | None
    per_row: list[int]
    """The positions of the tensors whose first axis must be the batch."""
    result: T


@dataclass
class _Variants(Generic[T]):
    # This is replaced and never changed, so other threads may be reading it.
    oldest_first: tuple[_Variant[T], ...] = ()
    # A search starts at the last match, since a stack calls its layers in the order of tracing.
    last_match: int = 0
    traces: int = 0


class StepCache(Generic[T]):
    """Keeps what `finish` makes of each compiled step."""

    def __init__(self, finish: Callable[[Compiled], T]) -> None:
        self._finish = finish
        self._variants: Callable[..., _Variants[T]] = functools.lru_cache(_CACHED_KINDS)(
            lambda *key: _Variants()
        )

    def __call__(
        self,
        step: Step,
        signature: Signature,
        batch: int,
        before_compiling: Callable[[], None] = lambda: None,
    ) -> tuple[T, list[Tensor]]:
        """Return the result for this step, and the tensors that it closes over."""
        variants = self._variants(_kind_of(step), signature, torch.get_default_dtype())
        known, start = variants.oldest_first, variants.last_match
        for index in range(start, start + len(known)):
            guard, only_batch, per_row, result = known[index % len(known)]
            fits = only_batch is None or only_batch == batch
            if fits and (tensors := guard.tensors(step)) is not None:  # noqa: SIM102
                if not per_row or all(tensors[i].shape[:1] == (batch,) for i in per_row):
                    variants.last_match = index % len(known)
                    return result, tensors

        before_compiling()
        compiled = compile_step(step, signature, batch)
        result, tensors = self._finish(compiled), compiled.trace.closure.originals
        try:
            guard = Guard(step, compiled.trace.calls, tensors, compiled.per_row)
        except Untrackable as error:
            warn(f"is traced again at every call, since it reads {error}")
            return result, tensors
        per_row = [i for i, tensor in enumerate(tensors) if id(tensor) in compiled.per_row]
        variant = _Variant(guard, compiled.batch, per_row, result)
        variants.oldest_first = (*variants.oldest_first, variant)[-_CACHED_VARIANTS:]
        variants.traces += 1
        if variants.traces == _TRACES_BEFORE_WARNING:
            warn(
                f"has been traced {variants.traces} times, since Python values that it reads keep "
                "changing. Keep such numbers in tensors"
            )
        return result, tensors


def _kind_of(step: Any) -> object:
    """Return what stays the same when a closure or a bound method is made anew."""
    return step.__code__ if isinstance(step, types.FunctionType | types.MethodType) else type(step)
