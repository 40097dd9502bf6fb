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
# It takes about this many runs to gain the time that compiling a step has cost.
_RUNS_PER_STEP = 8
_MOST_DEBT = 16 * _RUNS_PER_STEP


class Memory:
    def __init__(self) -> None:
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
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
        if plan is None:
            _add(self._plans, body.graph, plan := Plan(body.graph, body.recording.lines))
        return plan


class Budget:
    """Stops a model from compiling new steps faster than running them can pay for."""

    def __init__(self) -> None:
        self._debt = 0

    def charge(self, plan: Plan) -> None:
        is_new, plan.was_wanted = not plan.was_wanted, True
        self._debt = min(max(self._debt + (_RUNS_PER_STEP if is_new else -1), 0), 2 * _MOST_DEBT)
        if is_new and self._debt > _MOST_DEBT:
            raise Unliftable("computes with a Python number that changes from call to call")


_MEMORIES: weakref.WeakKeyDictionary[Site, Memory] = weakref.WeakKeyDictionary()


def memory_of_site(site: Site) -> Memory:
    return _MEMORIES.get(site) or _MEMORIES.setdefault(site, Memory())


def _add(table: OrderedDict[Hashable, Any], key: Hashable, value: Any) -> None:
    table[key] = value
    if len(table) > _CACHED:
        table.popitem(last=False)
