"""Finding a trace of a step that is right for every batch size, or else for this one.

A step is traced twice, at two small batch sizes. If the programs are equal, they serve any batch.
Otherwise the step knows the batch size as a number, and is traced for that size alone.
"""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trtrnn.cell.encoding import encode
from trtrnn.cell.errors import DependsOnBatch, Refusal
from trtrnn.cell.pytorch.side_effects import kept_rows, undoing_assignments
from trtrnn.cell.pytorch.signature import Signature
from trtrnn.cell.pytorch.stand_ins import fixed, isolated
from trtrnn.cell.pytorch.tracing import Step, Trace
from trtrnn.cell.pytorch.user_code import current_line, is_library, warn

# Two of these are used. Neither may be the call's own batch size, so that a closed-over tensor with
# a row for each of the batch fails to broadcast, and is noticed.
_TRACED_BATCHES = (3, 5, 7)
_STEP_ERRORS = Refusal, RuntimeError, ValueError, IndexError, AssertionError


class Compiled(NamedTuple):
    trace: Trace
    per_row: set[int]
    """The ids of the closed-over tensors that have a row for each of the batch."""
    batch: int | None
    """The only batch size for which the trace holds, if it does not hold for all."""


class _Failure(Exception):
    """A trace failed. A shape was wrong, or `error` is a refusal."""

    def __init__(self, trace: Trace, error: Exception) -> None:
        self.trace, self.error = trace, error


def compile_step(step: Step, signature: Signature, batch: int) -> Compiled:
    """Trace a step for a call with this batch size, or raise an error that says why not."""
    first, second, *_ = (size for size in _TRACED_BATCHES if size != batch)
    with isolated(training=signature.training, autocast=signature.autocast):
        try:
            return Compiled(*_trace_twice(step, signature, batch, first, second), None)
        except _Failure as failure:
            if batch == 0 or _is_final(failure.error):
                raise _explained(step, failure) from None
        try:
            return Compiled(*_trace_twice(step, signature, batch, batch, batch), batch)
        except _Failure as failure:
            error = _explained(step, failure)
    raise error


def compile_symbolic_step(step: Step, signature: Signature, batch: Any) -> Compiled:
    """Compile a step for another tracer, and tell that tracer which sizes the program fixes."""
    symbol = batch.node.expr if isinstance(batch, torch.SymInt) else None
    compiled = compile_step(step, signature._replace(batch_symbol=symbol), fixed(batch))
    if compiled.batch is not None:
        torch._check(batch == compiled.batch)
    for tensor in compiled.trace.closure.originals:
        for axis, size in enumerate(tensor.shape):
            is_batch = axis == 0 and id(tensor) in compiled.per_row
            torch._check(size == (batch if is_batch else fixed(size)))
    return compiled


class _Unsteady(DependsOnBatch):
    def __init__(self) -> None:
        super().__init__(
            "does not compute the same each time that it is called. It is called only to trace "
            "it, so it must not count its calls or draw numbers in Python. Pass those in xs"
        )


def _is_final(error: Exception) -> bool:
    """Return whether the batch size of the trace cannot be the cause."""
    return isinstance(error, Refusal) and not isinstance(error, DependsOnBatch)


def _trace_twice(
    step: Step, signature: Signature, batch: int, first: int, second: int
) -> tuple[Trace, set[int]]:
    per_row: set[int] = set()
    while True:
        try:
            trace = _trace(step, signature, first, per_row)
            break
        except _Failure as failure:
            # The tensor at fault is most likely the one that the step came to last.
            suspects = _with_batch(failure.trace.closure.originals, batch, per_row)
            if _is_final(failure.error) or not suspects:
                raise
            per_row.add(id(suspects[-1]))
    again = _trace(step, signature, second, per_row)
    if not _compute_the_same(trace, again):
        raise _Failure(again, _Unsteady())
    return again, per_row


def _with_batch(tensors: Sequence[Tensor], batch: int, known: set[int]) -> list[Tensor]:
    return [
        tensor
        for tensor in tensors
        if tensor.dim() and fixed(tensor.shape[0]) == batch
        if id(tensor) not in known and not isinstance(tensor, nn.Parameter)
    ]


def _trace(step: Step, signature: Signature, batch: int, per_row: set[int]) -> Trace:
    trace, next_step = (Trace(signature, batch, per_row) for _ in range(2))
    try:
        with undoing_assignments(trace):
            trace.run(step)
            if assigned := kept_rows(step, trace):
                with undoing_assignments(next_step), contextlib.suppress(*_STEP_ERRORS):
                    # A step that only overwrites its attributes computes the same again.
                    next_step.run(step)
                    if _compute_the_same(next_step, trace) and not kept_rows(step, trace):
                        assigned, overwritten = [], assigned
                        warn(f"assigns to {', '.join(overwritten)}, which scan leaves unchanged")
        if kept := assigned or kept_rows(step, trace):
            trace.recorder.failure = None
            raise Refusal(f"keeps a tensor in {kept[0]}. Return it, as a state or as an output")
    except _STEP_ERRORS as error:
        raise _Failure(trace, error) from None
    return trace


def _compute_the_same(first: Trace, second: Trace) -> bool:
    """Compare two traces' programs and operands. Their stand-ins have equal values."""
    (outline, operands), (other_outline, others) = _summary(first), _summary(second)
    return outline == other_outline and all(
        a.equal(b) or a.nan_to_num().equal(b.nan_to_num())
        for a, b in zip(operands, others, strict=True)
    )


def _summary(trace: Trace) -> tuple[list[Any], list[Tensor]]:
    f, programs = trace.lowering, [trace.program]
    if trace.gradients:
        programs.append(trace.gradients.passes.backward)
    nodes = [f.constants[c] for program in programs for c in program.constants if c in f.constants]
    nodes += [f.matrices[matrix] for matrix in trace.program.matrices]
    outline = [*map(encode, programs), *map(id, trace.closure.originals), len(nodes)]
    return outline, [node.meta["val"].detach().flatten() for node in nodes]


def _explained(step: Step, failure: _Failure) -> Exception:
    """Return the error for the user. One that the step itself raised stays as it is."""
    if not isinstance(failure.error, Refusal):
        return failure.error
    operator, line = failure.trace.recorder.failure or ("", _definition_of(step))
    place = f"{operator} at {line}" if operator else line
    return ValueError(f"scan: the step cannot be compiled, since it {failure.error} ({place})")


def _definition_of(step: Any) -> str:
    function = inspect.unwrap(getattr(step, "forward", step))
    code = getattr(function, "__code__", None)
    if code is None or is_library(function.__module__):
        return current_line()
    return f"{code.co_filename}:{code.co_firstlineno}"
