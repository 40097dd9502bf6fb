"""Finding a trace of a step that is right for every batch size, or else for this one.

A step is traced twice, at two batch sizes. If the programs are equal, they serve any batch.
Otherwise the step knows the batch size as a number, and is traced for that size alone.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from trtrnn.cell.encoding import encode
from trtrnn.cell.errors import DependsOnBatch, Refusal
from trtrnn.cell.pytorch.fingerprints import fingerprints
from trtrnn.cell.pytorch.side_effects import kept_rows, refusing_python_draws, undoing_assignments
from trtrnn.cell.pytorch.signature import Signature
from trtrnn.cell.pytorch.stand_ins import fixed, isolated
from trtrnn.cell.pytorch.tracing import Step, Trace
from trtrnn.cell.pytorch.user_code import current_line, is_library, warn

# The second trace has the call's batch size, unless a value would then exceed this many elements.
_TRACED_ELEMENTS = 1 << 15
# This many guesses are tried of which closed-over tensors have a row for each of the batch.
_MOST_GUESSES = 64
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
    with isolated(training=signature.training, autocast=signature.autocast):
        try:
            return Compiled(*_trace_twice(step, signature, batch, is_only_batch=False), None)
        except _Failure as failure:
            if batch == 0 or _is_final(failure.error):
                raise _explained(step, failure) from None
        try:
            return Compiled(*_trace_twice(step, signature, batch, is_only_batch=True), batch)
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
    step: Step, signature: Signature, batch: int, *, is_only_batch: bool
) -> tuple[Trace, set[int]]:
    def traced(size: int, per_row: set[int]) -> Trace:
        size = batch if is_only_batch else size
        return _trace(step, lambda: Trace(signature, size, per_row, is_only_batch=is_only_batch))

    # At another size than the call's, a tensor with a row for each of the batch fails to broadcast.
    trace, per_row = _find_rows(functools.partial(traced, 5 if batch == 3 else 3), batch)
    most = max(_TRACED_ELEMENTS // trace.lowering.values.widest, 4)
    again = traced(min(max(batch, 2), most), per_row)
    if not _compute_the_same(trace, again):
        raise _Failure(again, _Unsteady())
    return again, per_row


def _find_rows(traced: Callable[[set[int]], Trace], batch: int) -> tuple[Trace, set[int]]:
    """Return a trace, and the closed-over tensors in it that have a row for each of the batch."""
    guesses: list[set[int]] = [set()]
    failure = None
    for _ in range(_MOST_GUESSES):
        per_row = guesses.pop()
        try:
            return traced(per_row), per_row
        except _Failure as latest:
            failure = latest if failure is None or _is_better(latest, failure) else failure
            used = () if _is_final(latest.error) else latest.trace.closure.originals
        # The likeliest is the tensor that the step came to last, and the least likely a parameter.
        suspects = [t for t in used if t.dim() and fixed(t.shape[0]) == batch]
        suspects.sort(key=lambda tensor: not isinstance(tensor, nn.Parameter))
        guesses += [per_row | {id(tensor)} for tensor in suspects if id(tensor) not in per_row]
        if not guesses:
            break
    assert failure is not None
    raise failure


def _is_better(failure: _Failure, other: _Failure) -> bool:
    """Return whether a trace got further, so that its error is less likely due to a wrong guess."""
    return failure.trace.recorder.count > other.trace.recorder.count


def _trace(step: Step, new_trace: Callable[[], Trace]) -> Trace:
    trace, next_step = new_trace(), new_trace()
    try:
        with undoing_assignments(trace), refusing_python_draws(trace):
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
    (outline, operands), (other_outline, others) = _summary(first), _summary(second)
    return outline == other_outline and all(map(torch.equal, operands, others))


def _summary(trace: Trace) -> tuple[list[Any], list[Tensor]]:
    """Return a trace's programs, and the hashes of their operands and of the weights' gradients."""
    f, programs = trace.lowering, [trace.program]
    nodes: list[fx.Node] = []
    if trace.gradients:
        programs.append(trace.gradients.passes.backward)
        nodes += trace.gradients.of_weights.values()
    nodes += [f.constants[c] for program in programs for c in program.constants if c in f.constants]
    nodes += [f.matrices[matrix] for matrix in trace.program.matrices]
    outline = [*map(encode, programs), *map(id, trace.closure.originals), len(nodes)]
    return outline, [hashes.flatten() for hashes in fingerprints(f.weights, nodes)]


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
