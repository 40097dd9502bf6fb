"""Making hooks and other callables refer to the copy of a model instead of the original.

`copy.deepcopy` leaves a function as it is, with its closure, and copies all that any other hook
holds. Here a callable is rebuilt just as far as it leads to the model, and the rest of what it
holds, such as a log, stays the user's.
"""

import copy
import functools
import types
import weakref
from typing import Any

from torch import nn

from trtrnn.nn.references import (
    ATOMS,
    Names,
    contents,
    globals_of,
    names_in,
    operands,
    reaches,
    referent,
)

_TABLES = (list, dict, set)
_IMMUTABLE = (tuple, types.MethodType, functools.partial)


class Rebinder:
    """Rebuilds callables around the copies of a model's parts.

    Args:
        copies: the copy of each part, by the original's id.
        rebind_globals: give a function that names a part as a global its own globals. It then
            misses later assignments to any global, so this suits only a short-lived copy.
    """

    def __init__(self, copies: dict[int, Any], *, rebind_globals: bool) -> None:
        self._copies, self._rebind_globals = copies, rebind_globals
        self.new = {id(value) for value in copies.values() if type(value) not in _IMMUTABLE}
        """The ids of the copies that need no rebuilding, since they can be changed in place."""
        # Each entry holds the original too, so that its id stays its own.
        self._rebuilt: dict[int, tuple[Any, Any]] = {}

    def hook(self, hook: Any) -> Any:
        """Return the hook for the copy. It may be any callable object."""
        rebound = self.value(hook)
        is_object = type(hook) not in (types.FunctionType, types.MethodType)
        if rebound is hook and is_object and self._leads_to_model(hook, frozenset()):
            return self._owner(hook, frozenset())
        return rebound

    def value(self, value: Any, names: Names = frozenset()) -> Any:
        """Return what takes the place of a value, for code that mentions `names`."""
        if id(value) in self._copies:
            value = self._copies[id(value)]
        if id(value) in self._rebuilt:
            return self._rebuilt[id(value)][1]
        kind = type(value)
        rebuild = self._builder(kind)
        if rebuild is None or not self._leads_to_model(value, names):
            return value
        return self._note(value, rebuild(value, names_in(value, names)))

    def _builder(self, kind: type) -> Any:
        if kind is types.FunctionType:
            return self._function
        if kind in (types.MethodType, types.BuiltinMethodType):
            return self._method
        if issubclass(kind, functools.partial):
            return self._partial
        if kind is weakref.ref or kind in weakref.ProxyTypes:
            return self._weak
        return self._collection if issubclass(kind, (tuple, *_TABLES)) else None

    def _leads_to_model(self, value: Any, names: Names) -> bool:
        return reaches(value, names, self._copies, ends=self.new)

    def _note(self, old: Any, new: Any) -> Any:
        self._rebuilt[id(old)] = old, new
        return new

    def _values(self, table: dict[Any, Any], names: Names) -> dict[Any, Any]:
        return {self.value(k, names): self.value(v, names) for k, v in table.items()}

    def _function(self, old: types.FunctionType, names: Names) -> types.FunctionType:
        # The other cells stay shared, so that `nonlocal` still assigns the user's variable.
        cells = [
            types.CellType() if self._leads_to_model(contents(cell), names) else cell
            for cell in old.__closure__ or ()
        ]
        scope, named = old.__globals__, {}
        if self._rebind_globals and not operands(old.__code__, "STORE_GLOBAL"):
            named = {n: v for n, v in globals_of(old).items() if self._leads_to_model(v, names)}
        scope = dict(scope) if named else scope
        new = types.FunctionType(old.__code__, scope, old.__name__, None, tuple(cells))
        # A function may hold itself, so it is noted before it is filled.
        self._note(old, new)
        for before, after in zip(old.__closure__ or (), cells, strict=True):
            if after is not before:
                after.cell_contents = self.value(before.cell_contents, names)
        scope.update(self._values(named, names))
        new.__defaults__ = self.value(old.__defaults__, names)
        new.__kwdefaults__ = self._values(old.__kwdefaults__ or {}, names)
        new.__qualname__, new.__module__ = old.__qualname__, old.__module__
        vars(new).update(self._values(vars(old), names))
        return new

    def _method(self, old: Any, names: Names) -> Any:
        if isinstance(old, types.MethodType):
            return types.MethodType(self.value(old.__func__), self._owner(old.__self__, names))
        return getattr(self.value(old.__self__, frozenset([old.__name__])), old.__name__, None)

    def _owner(self, old: Any, names: Names) -> Any:
        """Return the `self` of a hook, as a shallow copy if the hook uses it to reach the model."""
        if (new := self.value(old, names)) is not old:
            return new
        has_state = hasattr(old, "__dict__") and not isinstance(old, type | types.ModuleType)
        if not has_state or not self._leads_to_model(old, names):
            return old
        try:
            new = self._note(old, copy.copy(old))
        except TypeError:  # The caller finds that it still reaches the original, and warns.
            return old
        if new is not old:
            vars(new).update(self._values(vars(old), names))
        return new

    def _partial(self, old: functools.partial[Any], names: Names) -> functools.partial[Any]:
        args, keywords = self.value(old.args, names), self._values(old.keywords, names)
        new = type(old)(self.hook(old.func), *args, **keywords)
        vars(new).update(self._values(vars(old), names))
        return new

    def _weak(self, old: Any, names: Names) -> Any:
        if (new := self._copies.get(id(referent(old)))) is None:
            return old
        return weakref.ref(new) if type(old) is weakref.ref else weakref.proxy(new)

    def _collection(self, old: Any, names: Names) -> Any:
        if isinstance(old, tuple):
            items = [self.value(item, names) for item in old]
            return old._make(items) if hasattr(old, "_make") else type(old)(items)
        # A list of layers or a dict of their names is rebuilt, but a log stays the user's.
        if "append" in names or not _is_lookup_table(old):
            return old
        new = self._note(old, copy.copy(old))
        new.clear()
        if isinstance(old, dict):
            new.update(self._values(old, names))
        else:
            (new.extend if isinstance(old, list) else new.update)(self.value(v, names) for v in old)
        return new


def _is_lookup_table(value: Any, depth: int = 3) -> bool:
    """Return whether a value holds nothing but modules, parameters, functions and constants."""
    if isinstance(value, (tuple, *_TABLES)):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and bool(items) and all(_is_lookup_table(v, depth - 1) for v in items)
    return callable(value) or isinstance(value, (nn.Parameter, *ATOMS))
