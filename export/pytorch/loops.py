"""The Python loops over time that an export lifts."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from trtrnn.loops.report import LoopReport, NoTimeLoop, Unliftable
from trtrnn.loops.scope import lifting
from trtrnn.loops.sites import Site
from trtrnn.loops.survey import Survey
from trtrnn.ops.tracers import is_traced


class Loops:
    """Finds a model's loops by calling it, lifts them in each trace, and reports the result."""

    def __init__(self, model: nn.Module, call: Callable[[], object] | None) -> None:
        self._survey = Survey(model, [call] if call else [])
        self._traced: dict[Site, set[str | None]] = {}

    def __bool__(self) -> bool:
        return bool(self._survey.lifted)

    def lifted(self) -> AbstractContextManager[Any]:
        if not self:
            return contextlib.nullcontext()
        return lifting(self._survey.scope(self._survey.lifted, self._note))

    def start_trace(self) -> None:
        self._traced = {}

    def reports(self, *, unrolls: bool, failure: str | None = None) -> tuple[LoopReport, ...]:
        """Return what became of each loop in the last trace, unless that ended in this `failure`.

        Functions without source are named only if the model `unrolls` a loop.
        """
        found = [report for report in self._survey.reports if report.reason]
        for site in self._survey.lifted:
            reasons = [failure] if failure else self._traced.get(site, ())
            found += (LoopReport(site.file, site.line, reason) for reason in reasons)
        found += self._survey.unread if unrolls else ()
        return tuple(sorted(set(found), key=lambda x: (x.file, x.line, x.reason or "")))

    def _note(self, site: Site, refusal: Unliftable | None) -> None:
        if is_traced() and not isinstance(refusal, NoTimeLoop):
            self._traced.setdefault(site, set()).add(str(refusal) if refusal else None)
