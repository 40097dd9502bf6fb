"""Watching a step for the side effects that its own variables do not show."""

import contextlib
import dis
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch.nn.modules import module as module_globals

from trtrnn.cell.pytorch.side_effects import generator_states
from trtrnn.cell.pytorch.user_code import current_line, is_library
from trtrnn.loops.variables import Difference, Snapshot, name_of, value_of

_EFFECTS = {"print": "prints", "write": "writes to a stream", "next": "advances an iterator"}
_GENERATOR_NAMES = frozenset([*random.__all__, "random"])

# These are the namespaces of globals, by each global's name and the namespace's id.
Globals = dict[tuple[str, int], Mapping[str, Any]]


def settings_of(names: Globals) -> list[Any]:
    """Return the plain values in these globals, which may choose a step's branches."""
    return Snapshot({key: scope.get(key[0]) for key, scope in names.items()}).settings


class Effects:
    """Reads the globals that a function names just before it first runs, and again at the end.

    The attributes of classes count as globals too.
    """

    def __init__(self, variables: Snapshot) -> None:
        self.reason: str | None = None
        self._known = {key: value_of(node) for key, node in variables.nodes.items()}
        self._before, self._names = self._snapshot(), set[str]()
        self._globals: Globals = {}
        self._seen: set[CodeType] = set()
        kinds = {base for each in self._known.values() for base in type(each).__mro__}
        self._classes = [vars(kind) for kind in kinds if not is_library(kind.__module__)]
        for name in ("_global_forward_pre_hooks", "_global_forward_hooks"):
            self._read(name, vars(module_globals))

    @property
    def data(self) -> Globals:
        """The globals that were read, but for functions, classes and Python's modules."""
        values = {key: scope.get(key[0]) for key, scope in self._globals.items()}
        is_code = {key for key, x in values.items() if callable(x) or isinstance(x, ModuleType)}
        return {key: scope for key, scope in self._globals.items() if key not in is_code}

    @contextlib.contextmanager
    def watching(self, variables: FunctionType, attributes: Iterable[str]) -> Iterator[None]:
        """The loop's own frame is running already. These name what its body may read."""
        self._names.update(attributes)
        self._enter(variables.__code__, variables.__globals__)
        generators = generator_states()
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
        roots = {key: after.read(scope.get(key[0])) for key, scope in self._globals.items()}
        difference = Difference(self._before.roots, roots)
        paths = [x.path for x in difference.changes] + [x.path for x in difference.growths.values()]
        for (name, _), *path in paths:
            self._note(f"changes the global {name_of((name, *path))}")
        # Another thread may have drawn meanwhile, so the code must name a generator too.
        if generator_states() != generators and self._names & _GENERATOR_NAMES:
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
        owners: list[Mapping[str, Any]] = [*self._classes]
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                self._read(step.argval, scope)
                value = scope.get(step.argval)
                if isinstance(value, ModuleType) and not is_library(value.__name__):
                    owners.append(vars(value))
        for owner in owners:
            for name in self._names & owner.keys():
                self._read(name, owner)

    def _read(self, name: str, scope: Mapping[str, Any]) -> None:
        if (key := (name, id(scope))) not in self._globals:
            self._globals[key] = scope
            self._before.roots[key] = self._before.read(scope.get(name))
