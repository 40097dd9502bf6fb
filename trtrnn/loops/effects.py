"""Watching a step for the side effects that its own variables do not show."""

import contextlib
import dis
import pickle
import random
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np

from trtrnn.cell.pytorch.user_code import current_line, is_library
from trtrnn.loops.variables import Difference, Snapshot, name_of, value_of

_EFFECTS = {"print": "prints", "write": "writes to a stream", "next": "advances an iterator"}


class Effects:
    """Reads the globals that a function names just before it first runs, and again at the end."""

    def __init__(self, variables: Snapshot) -> None:
        self.reason: str | None = None
        self._known = {key: value_of(node) for key, node in variables.nodes.items()}
        self._before, self._names = self._snapshot(), set[str]()
        self._scopes: dict[tuple[str, int], dict[str, Any]] = {}
        self._seen: set[CodeType] = set()

    @contextlib.contextmanager
    def watching(self, code: CodeType, scope: dict[str, Any]) -> Iterator[None]:
        """`code` names what the loop's body does, whose own frame is running already."""
        self._enter(code, scope)
        generators = _generator_states()
        # A profiler in C could not be put back.
        is_free = sys.getprofile() is None
        if is_free:
            sys.setprofile(self._on_event)
        try:
            yield
        finally:
            if is_free:
                sys.setprofile(None)
        after = self._snapshot()
        roots = {key: after.read(scope.get(key[0])) for key, scope in self._scopes.items()}
        difference = Difference(self._before.roots, roots)
        paths = [x.path for x in difference.changes] + [x.path for x in difference.growths.values()]
        for (name, _), *path in paths:
            self._note(f"changes the global {name_of((name, *path))}")
        # Another thread may have drawn meanwhile, so the code must name a generator too.
        if _generator_states() != generators and not self._names.isdisjoint(
            [*random.__all__, "random"]
        ):
            self.reason = self.reason or "draws random numbers in Python"

    def _snapshot(self) -> Snapshot:
        """Return an empty snapshot that passes over all that the loop's variables lead to."""
        snapshot = Snapshot()
        snapshot.nodes.update(self._known)
        return snapshot

    def _note(self, effect: str) -> None:
        self.reason = self.reason or f"has a side effect: it {effect}"

    def _on_event(self, frame: FrameType, event: str, callee: Any) -> None:
        home = frame.f_globals.get("__name__")
        if event == "call" and not is_library(home):
            self._enter(frame.f_code, frame.f_globals)
        elif event == "c_call" and callee.__name__ in _EFFECTS:
            is_log = (home, callee.__name__) == ("logging", "write")
            if is_log or not is_library(home):
                self._note(f"{_EFFECTS[callee.__name__]} (at {current_line()})")

    def _enter(self, code: CodeType, scope: dict[str, Any]) -> None:
        if code in self._seen:
            return
        self._seen.add(code)
        self._names.update(code.co_names)
        for step in dis.get_instructions(code):
            is_global = step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")
            if is_global and (key := (step.argval, id(scope))) not in self._scopes:
                self._scopes[key] = scope
                self._before.roots[key] = self._before.read(scope.get(step.argval))


def _generator_states() -> tuple[object, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state())
