"""Choosing the route to a file: which tracer to use, and with which axes dynamic.

The routes are tried in this order, until the graph of one passes verification:

1. `torch.export`, with every free axis dynamic, and then with only time and batch.
2. The same with strict `torch.export`, and with TorchScript followed by `rewrite`.
3. A graph from those steps in which the tracer fixed time or batch.
4. Fewer and fewer dynamic axes.

Only `torch.export` takes lifted loops. In place of step 2, it tries other sizes than the example's.

Steps 3 and 4 are left out if step 1 gave wrong values without having fixed a size. The model then
computes differently at some size, and its user must decide which sizes matter.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from trtrnn.export.base.errors import MismatchError
from trtrnn.export.pytorch.eager import has_script
from trtrnn.export.pytorch.free_axes import FreeAxis, axes_of
from trtrnn.export.pytorch.graphs import GraphMaker, Traced, Tracer
from trtrnn.export.pytorch.registration import registration_of
from trtrnn.export.pytorch.source import Source
from trtrnn.export.pytorch.user_code import ValueReadError, at
from trtrnn.export.pytorch.verification import NarrowingError, RunError

# Step 4 tries this many axes alone. Each try costs a trace or two.
_MAX_SINGLE_AXES = 3

# In the exporter's messages, the way out begins with one of these.
_WAY_OUT = re.compile(r"\s(Write that|A Python loop|A graph cannot|No file was written)")

_PACKING_ADVICE = (
    "This model packs. Give pad_packed_sequence a total_length if the code tests its result's "
    "length. On packed data, work on each row by itself, and do not read the sorted indices."
)
_SCAN_ADVICE = (
    "A step of scan also fixes each size that it computes with, and each axis but the batch of a "
    "tensor that it closes over."
)


class _Attempt(NamedTuple):
    tracer: Tracer
    wanted: Sequence[FreeAxis]
    traced: Traced


class RouteSearch:
    """Finds the first route whose graph `write` accepts, by not raising a MismatchError."""

    def __init__(
        self, source: Source, maker: GraphMaker, write: Callable[[Traced], None], *, verifies: bool
    ) -> None:
        self._source, self._maker, self._write, self._verifies = source, maker, write, verifies
        free, asked = source.free_axes, source.overrides.dynamic.keys()
        self._required = [axis for axis in free if asked & axis.rates.keys() or axis is source.time]
        # If no recurrence shows which axis is the batch, any may be.
        knows = any(axis.kind == "batch" for axis in free)
        self._essential = [a for a in free if a.kind or not knows or a in self._required]
        self._tried: set[tuple[Tracer, frozenset[FreeAxis]]] = set()
        self._failures: list[Exception] = []
        self._is_wrong = False

    def run(self) -> str:
        """Write the file and return the name of its route, or raise the first route's error."""
        for attempt in self._attempts():
            try:
                self._write(attempt.traced)
            except NarrowingError:
                raise
            except MismatchError as error:
                self._failures.append(error)
                fixed = self._maker.assumptions.fixed_at.keys() & axes_of(attempt.traced.dynamic)
                if attempt.tracer is Tracer.EXPORT:
                    self._is_wrong = not fixed and not isinstance(error, RunError)
            else:
                self._source.notes += map(self._explain, self._lost(attempt))
                return self._announce(attempt)
        first = next(
            (e for e in self._failures if not isinstance(e, _FixedAxis)), self._failures[0]
        )
        if self._source.seen.packs and isinstance(first, MismatchError | ValueReadError):
            first.args = (f"{first} {_PACKING_ADVICE}",)
        raise first

    def _attempts(self) -> Iterator[_Attempt]:
        frozen = []
        for tracer in self._tracers():
            for axes in (self._source.free_axes, self._essential):
                if (attempt := self._trace(tracer, axes)) is None:
                    continue
                lost = self._lost(attempt)
                if required := [axis for axis in lost if axis in self._required]:
                    self._failures.append(self._unmet(required[0]))
                # No tracer follows a Python loop, and only verification can tell if one did better.
                elif all(axis.unrolls for axis in lost) or not self._verifies:
                    yield attempt
                else:
                    frozen.append(attempt)
                    self._failures.append(_FixedAxis(self._explain(lost[0])))
                if lost and self._verifies and self._source.loops:
                    yield from self._at_other_sizes(attempt, lost)
                if lost:
                    break
        for attempt in frozen:
            if not self._is_wrong:
                yield attempt
        for axes in self._narrower():
            for tracer in self._tracers():
                if self._is_wrong or tracer is Tracer.STRICT:
                    continue
                attempt = self._trace(tracer, axes)
                if attempt and not set(self._lost(attempt)) & set(self._required):
                    yield attempt

    def _at_other_sizes(self, attempt: _Attempt, lost: Sequence[FreeAxis]) -> Iterator[_Attempt]:
        """Trace again, since a model may only compare a size with the one that it last saw."""
        with contextlib.suppress(ValueError):
            traced = self._maker.make(attempt.tracer, attempt.wanted, lost)
            if not self._lost(again := attempt._replace(traced=traced)):
                yield again

    def _tracers(self) -> Iterator[Tracer]:
        model = self._source.model
        if not isinstance(model, torch.jit.ScriptModule):
            yield Tracer.EXPORT
            if self._source.loops or any(map(registration_of, model.modules())):
                return  # The others cannot write the node of a loop or of a registered module.
            # This cannot follow packing, and would make the same wrong graph.
            if not self._source.seen.packs and not self._is_wrong:
                yield Tracer.STRICT
        yield Tracer.TORCHSCRIPT

    def _narrower(self) -> Iterator[list[FreeAxis]]:
        if self._failures and isinstance(self._failures[0], ValueReadError):
            return
        optional = [a for a in self._essential if a not in self._required and not a.unrolls]
        optional.sort(key=lambda axis: axis.kind != "time")
        firsts = {axis.kind: axis for axis in reversed(optional) if axis.kind}
        singles = ([axis] for axis in optional[:_MAX_SINGLE_AXES])
        for axes in (optional, list(firsts.values()) or optional, *singles, []):
            yield [a for a in self._source.free_axes if a in axes or a in self._required]

    def _trace(self, tracer: Tracer, axes: Sequence[FreeAxis]) -> _Attempt | None:
        """Make the graph, or return None if this was tried already, is pointless or fails."""
        if (key := (tracer, frozenset(axes))) in self._tried:
            return None
        self._tried.add(key)
        # Only a loop in a script becomes a loop of the graph.
        unrolls = any(axis.unrolls for axis in axes) and not has_script(self._source.model)
        if unrolls and tracer is not Tracer.EXPORT:
            return None
        # TorchScript calls any axis dynamic, so it gets only those that can be verified.
        if tracer is Tracer.TORCHSCRIPT and self._failures and not all(a.other_size for a in axes):
            return None
        try:
            return _Attempt(tracer, axes, self._maker.make(tracer, axes))
        except ValueError as error:
            self._failures.append(error)
            return None

    def _lost(self, attempt: _Attempt) -> list[FreeAxis]:
        """Return the axes that ought to be dynamic, and are fixed in the graph."""
        dynamic = axes_of(attempt.traced.dynamic)
        return [axis for axis in self._essential if axis.first not in dynamic]

    def _unmet(self, free: FreeAxis) -> ValueError:
        if free is self._source.time:
            return ValueError(f"a stream needs any length, and {self._explain(free)}")
        return ValueError(f"dynamic_shapes cannot be met: {self._explain(free)}")

    def _explain(self, free: FreeAxis) -> str:
        source, fixed_at = self._source, self._maker.assumptions.fixed_at
        axis = next((axis for axis in free.rates if axis in source.overrides.dynamic), free.first)
        name = source.overrides.dynamic.get(axis) or free.kind or "an axis"
        place = f"axis {axis.dim} of {source.input_names[axis.input]!r}"
        what = f"{name} became fixed at {axis.size_in(source.tensors)} ({place})"
        line = next((fixed_at[axis] for axis in free.rates if axis in fixed_at), None)
        if line is None and not free.unrolls:
            return f"{what}, because no route could keep it dynamic."
        advice = f" {_SCAN_ADVICE}" if source.seen.scans else ""
        return (
            f"{what}, because the model uses that size as a Python number{at(line or '')}. "
            "A Python loop that is not lifted does that, and so can NumPy. Use tensors and layers "
            "that take the whole sequence, or export one step and pass the state along."
            f"{advice}"
        )

    def _announce(self, attempt: _Attempt) -> str:
        """Return the route's name, and note why it was taken if it is not the default."""
        narrower = len(attempt.wanted) < len(self._source.free_axes)
        route = f"{attempt.tracer}, narrower axes" if narrower else str(attempt.tracer)
        if route != Tracer.EXPORT:
            first = (
                self._failures[0] if self._failures else "torch.export does not take TorchScript"
            )
            cause = cause_of(first)
            self._source.notes.append(f"the file was written by another route ({route}): {cause}.")
        return route


def cause_of(failure: object) -> str:
    """Return an error's message without its advice."""
    return _WAY_OUT.split(str(failure))[0].rstrip(".")


class _FixedAxis(ValueError):
    """A graph was put off, because another route may keep more axes dynamic."""
