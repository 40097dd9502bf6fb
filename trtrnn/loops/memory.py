"""What earlier runs of a loop have shown, so that later ones watch a single step."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from trtrnn.loops.body import Body
from trtrnn.loops.plan import Plan
from trtrnn.loops.report import Unliftable
from trtrnn.loops.sites import Site
from trtrnn.ops.tracers import is_traced

_CACHED = 256
# After this many new steps in a row, compiling costs more than it saves.
_MOST_MISSES = 16


class Memory:
    def __init__(self) -> None:
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._newest: Plan | None = None
        self._misses = 0
        self.checked: OrderedDict[Hashable, None] = OrderedDict()
        """The steps that repeated themselves with no side effect, with the settings of the time."""

    def add_checked(self, key: Hashable) -> None:
        _add(self.checked, key, None)

    def plan(self, body: Body) -> Plan:
        if is_traced():  # Symbolic sizes have no hash.
            return Plan(body.graph, body.recording.lines)
        try:
            plan = self._plans.get(body.graph)
        except TypeError as error:
            raise Unliftable(f"passes PyTorch an object of {error}") from None
        # The steps of one run have one plan, which therefore counts only if it is older.
        if plan and plan is not self._newest:
            self._misses = 0
        elif not plan:
            self._misses += 1
            self._newest = plan = Plan(body.graph, body.recording.lines)
            _add(self._plans, body.graph, plan)
            if self._misses > _MOST_MISSES:
                raise Unliftable("computes with a Python number that changes from call to call")
        return plan


_MEMORIES: weakref.WeakKeyDictionary[Site, Memory] = weakref.WeakKeyDictionary()


def memory_of_site(site: Site) -> Memory:
    return _MEMORIES.get(site) or _MEMORIES.setdefault(site, Memory())


def _add(table: OrderedDict[Hashable, Any], key: Hashable, value: Any) -> None:
    table[key] = value
    if len(table) > _CACHED:
        table.popitem(last=False)
