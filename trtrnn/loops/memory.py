"""What earlier runs of a loop have shown, so that later ones watch a single step."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from trtrnn.loops.body import Body
from trtrnn.loops.effects import Globals, settings_of
from trtrnn.loops.plan import Plan
from trtrnn.loops.report import Unliftable
from trtrnn.loops.sites import Site
from trtrnn.ops.tracers import is_traced

_CACHED = 256


class Memory:
    def __init__(self) -> None:
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._checked: OrderedDict[Hashable, tuple[Globals, list[Any]]] = OrderedDict()

    def add_checked(self, key: Hashable, names: Globals) -> None:
        """Note that a step has repeated itself with no side effect, and read these globals."""
        _add(self._checked, key, (names, settings_of(names)))

    def is_checked(self, key: Hashable) -> bool:
        found = self._checked.get(key)
        return found is not None and settings_of(found[0]) == found[1]

    def plan(self, body: Body) -> Plan:
        if is_traced():  # Symbolic sizes have no hash.
            return Plan(body.graph, body.recording.lines)
        try:
            plan = self._plans.get(body.graph)
        except TypeError as error:
            raise Unliftable(f"passes PyTorch an object of {error}") from None
        if plan is None:
            _add(self._plans, body.graph, plan := Plan(body.graph, body.recording.lines))
        return plan


_MEMORIES: weakref.WeakKeyDictionary[Site, Memory] = weakref.WeakKeyDictionary()


def memory_of_site(site: Site) -> Memory:
    return _MEMORIES.get(site) or _MEMORIES.setdefault(site, Memory())


def _add(table: OrderedDict[Hashable, Any], key: Hashable, value: Any) -> None:
    table[key] = value
    if len(table) > _CACHED:
        table.popitem(last=False)
