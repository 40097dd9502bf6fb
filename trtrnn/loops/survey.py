"""Finding a model's time loops by calling it, and learning which of them can be lifted."""

import dis
import functools
import gc
import inspect
import sys
import traceback
from collections.abc import Callable, Collection
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import nn

from trtrnn.cell.pytorch.user_code import is_library
from trtrnn.loops.report import LoopReport, NoTimeLoop, Unliftable
from trtrnn.loops.rewriting import codes_in
from trtrnn.loops.scope import Scope, lifting, sites_of
from trtrnn.loops.sites import Site

_LOOPING = {"FOR_ITER", *(name for name in dis.opname if "BACKWARD" in name)}


class Survey:
    """The loops that some calls of a model reach. Each call is made a few times."""

    def __init__(self, model: nn.Module, calls: Collection[Callable[[], object]]) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}
        self.functions: dict[Site, FunctionType] = {}
        self.lifted: dict[Site, dict[str, set[str]]] = {}
        """For each loop, the innermost modules around it by their paths, and their methods."""
        self.unread: list[LoopReport] = []
        """The functions with loops whose source is of no use."""
        for function in _functions_with_loops(calls):
            try:
                self.functions |= dict.fromkeys(sites_of(function), function)
            except Unliftable as reason:
                code = function.__code__
                self.unread.append(LoopReport(code.co_filename, _first_loop(code), str(reason)))
        self.left = {s: s.obstacle for s in self.functions if s.obstacle and s.is_while}
        # A loop hides those inside it while it is watched, so they get a turn once it has failed.
        sites = set(self.functions)
        while sites:
            self._failed: set[Site] = set()
            try:
                with lifting(self.scope(sites, self._note)):
                    for call in calls:
                        call()
            except Exception as error:
                for site in () if self._failed - self.lifted.keys() else sites:
                    self._failed.add(site)
                    if site in self.lifted:
                        self.leave(site, f"made the model fail on the example: {error}")
            if not (failed := self._failed - self.lifted.keys()):
                break
            sites -= failed

    def scope(
        self, sites: Collection[Site], done: Callable[[Site, Unliftable | None], None]
    ) -> Scope:
        return Scope({self.functions[site] for site in sites}, sites, done, is_final=True)

    def leave(self, site: Site, reason: str) -> None:
        self.lifted.pop(site, None)
        self.left[site] = reason

    @property
    def reports(self) -> tuple[LoopReport, ...]:
        found = [LoopReport(site.file, site.line) for site in self.lifted]
        found += (LoopReport(site.file, site.line, reason) for site, reason in self.left.items())
        return tuple(sorted(dict.fromkeys(found), key=lambda report: (report.file, report.line)))

    def _note(self, site: Site, refusal: Unliftable | None) -> None:
        if refusal is None:
            path, methods = self._innermost_module()
            self.lifted.setdefault(site, {}).setdefault(path, set()).update(methods)
            return
        self._failed.add(site)
        if not isinstance(refusal, NoTimeLoop):
            self.left.setdefault(site, str(refusal))

    def _innermost_module(self) -> tuple[str, set[str]]:
        """Return the path of the model's module that is running, and of which methods."""
        found: dict[str, set[str]] = {}
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            code, home = frame.f_code, frame.f_globals.get("__name__")
            if code.co_argcount and not is_library(home):
                owner = frame.f_locals.get(code.co_varnames[0])
                method = inspect.getattr_static(type(owner), code.co_name, None)
                if id(owner) in self._paths and isinstance(method, FunctionType):
                    found.setdefault(self._paths[id(owner)], set()).add(code.co_name)
        return next(iter(found.items()), ("", {"forward"}))


def _functions_with_loops(calls: Collection[Callable[[], object]]) -> list[FunctionType]:
    codes: dict[int, CodeType] = {}

    def note(frame: FrameType, event: str, argument: Any) -> None:
        if not is_library(frame.f_globals.get("__name__")):
            codes[id(frame.f_code)] = frame.f_code

    previous = sys.gettrace()
    sys.settrace(note)
    try:
        with lifting(Scope((), (), lambda *_: None, is_final=True)):
            for call in calls:
                call()
    finally:
        sys.settrace(previous)
    looping = [code for code in codes.values() if code.co_name[0] != "<" and _first_loop(code)]
    # A function that another one defines while it runs is rewritten with that one.
    inner = {id(each) for code in looping for each in [*codes_in(code)][1:]}
    owners = gc.get_referrers(*looping) if looping else []
    functions = (each for each in owners if isinstance(each, FunctionType))
    return [f for f in functions if id(f.__code__) in codes.keys() - inner]


@functools.lru_cache(1024)
def _first_loop(code: CodeType) -> int:
    """Return the line of the first loop in a function, or 0."""
    steps = (step for each in codes_in(code) for step in dis.get_instructions(each))
    loops = (step.positions for step in steps if step.opname in _LOOPING)
    return next((place.lineno or 0 for place in loops if place), 0)
