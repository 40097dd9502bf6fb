"""Running the first steps of a loop as they are written, and then handing it to the kernels.

The watched steps are real. So if the loop cannot be lifted, it just goes on.
"""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn

from trtrnn.loops.body import Body, repeats
from trtrnn.loops.budget import Budget, is_checkpointed
from trtrnn.loops.effects import Effects
from trtrnn.loops.iterables import Steps
from trtrnn.loops.memory import memory_of_site
from trtrnn.loops.recording import Recording
from trtrnn.loops.report import Interrupted, NoTimeLoop, Unliftable
from trtrnn.loops.sites import ListUse, Site
from trtrnn.loops.step_numbers import LOOKS_UP, StepNumber
from trtrnn.loops.takeover import Takeover
from trtrnn.loops.variables import Difference, Snapshot
from trtrnn.ops.tracers import is_traced

# The first step may differ, and it takes two more to see that the others do not.
_MOST_WATCHED = 3
# A loop that is shorter, and whose length the model fixes, is taken to be over something else.
FEWEST_FIXED_STEPS = 4


class Watcher:
    """Entering this gives the items for which the loop's body must run.

    `variables` is a lambda that names the loop's variables, and `done` gets the verdict.
    """

    def __init__(
        self,
        site: Site,
        steps: Steps,
        variables: FunctionType,
        done: Callable[[Site, Unliftable | None], None],
        budget: Budget | None,
    ) -> None:
        self._budget = budget
        self._site, self._steps, self._variables, self._done = site, steps, variables, done
        names, cells = variables.__code__.co_freevars, variables.__closure__ or ()
        self._cells = dict(zip(names, cells, strict=True))
        self._bodies: list[Body] = []
        self._recording: Recording | None = None
        """The recording of the latest step, until the watch ends."""

    def __enter__(self) -> Iterator[Any]:
        self._items = self._all_steps()
        return self._items

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._items.close()
        if recording := self._recording:  # The body has left the loop in a watched step.
            self._give_up()
            if error:
                self._done(self._site, Interrupted(f"fails while it is watched: {error}"))
            elif self._site.obstacle and recording.frames:
                self._done(self._site, Unliftable(self._site.obstacle))

    def _all_steps(self) -> Generator[Any]:
        try:
            yield from self._first_steps()
        except Unliftable as refusal:
            self._give_up()
            self._done(self._site, refusal if _carries(self._bodies[-1]) else NoTimeLoop())
        else:
            self._recording = None
            self._done(self._site, None)
            return
        yield from itertools.islice(self._steps.usual(), len(self._bodies), None)

    def _give_up(self) -> None:
        assert self._recording
        self._recording.unwritten.write_out()
        self._recording = None
        for cell in self._cells.values():
            if cell != CellType() and type(cell.cell_contents) is StepNumber:
                cell.cell_contents = cell.cell_contents.value

    def _first_steps(self) -> Iterator[Any]:
        bodies, count, is_thorough = self._bodies, self._steps.count, False
        memory = memory_of_site(self._site)
        for step in range(_MOST_WATCHED):
            settings, effects = yield from self._one_step(is_thorough)
            if not self._is_over_time(body := bodies[-1]):
                raise NoTimeLoop
            if reason := self._site.obstacle or body.refusal:
                raise Unliftable(reason)
            is_last = type(count) is int and step == count - 1
            if not body.unsteady:
                plan, key = memory.plan(body), (body.graph, *settings)
                if is_repeat := effects is not None and repeats(bodies[-2], body):
                    memory.add_checked(key, effects.data)
                # An exporter has made the thorough check on real tensors, and verifies its file.
                if is_traced() or is_last or is_repeat or memory.is_checked(key):
                    takeover = Takeover(plan, bodies, step - is_repeat, count, self._budget)
                    return takeover.finish(self._site, self._cells)
            if is_last:
                break
            is_thorough = not body.unsteady
        if step == 0:
            raise Unliftable("takes one step in the example, which does not show what the next do")
        raise Unliftable(
            body.unsteady
            or "gets new tensors or numbers at each step from what cannot be followed, such as an "
            "iterator, TorchScript or another kernel"
        )

    def _one_step(self, is_thorough: bool) -> Generator[Any, None, tuple[list[Any], Any]]:
        """Yield the next item, and return the settings of its step and any watch of its effects."""
        site, cells, variables = self._site, self._cells, self._variables
        before = Snapshot({name: cell for name, cell in cells.items() if name in site.carried})
        bound = {name: node.contents[""] for name, node in before.roots.items() if node.contents}
        filled = [cells[n].cell_contents for n in bound if site.list_uses[n] is ListUse.FILLS]
        self._recording = recording = Recording(self._recording, filled)
        effects = Effects(before) if is_thorough else None
        with contextlib.ExitStack() as stack:
            stack.enter_context(_keeping_saved_tensors())
            stack.enter_context(recording.running())
            item = self._steps.item(StepNumber(0, 1, recording.uses), recording.item_of)
            if effects:
                stack.enter_context(effects.watching(variables, site.attributes))
            yield item
        ordered = sorted(cells, key=lambda name: name not in site.carried)
        difference = Difference(before.roots, Snapshot({n: cells[n] for n in ordered}).roots)
        if effects:
            recording.uses.refusal = recording.uses.refusal or effects.reason
        self._bodies.append(Body(site, recording, difference, cells.keys() - bound.keys()))
        return before.settings, effects

    def _is_over_time(self, body: Body) -> bool:
        count, recording = self._steps.count, body.recording
        if type(count) is not int:
            return bool(body.values)
        is_fixed, is_short = self._site.has_fixed_count, count < FEWEST_FIXED_STEPS
        is_fixed |= self._steps.is_list
        looks_up = (recording.uses.refusal or "").startswith(LOOKS_UP)
        if looks_up and (is_fixed or is_short or count in recording.layer_counts):
            return False
        places = [read.place for read in body.reads if read.place]
        weights = [p for p in places if isinstance(p.tensor, nn.Parameter)]
        if weights and len(weights) == len(places) and weights[0].steps().shape[0] == count:
            return False
        collects = bool(body.collected or body.joined or recording.writes)
        carries = _carries(body)
        if is_fixed:
            return carries and not is_short and (collects or bool(body.reads))
        # Without a state, an exporter gains nothing unless the length is dynamic.
        return carries or (collects and not is_short and not is_traced())


def _carries(body: Body) -> bool:
    """Return whether a step may pass more than a sum of scalars to the next."""
    values = [*body.states, *(body.assigned.values() if body.unsteady else ())]
    collects = bool(body.collected or body.joined or body.recording.writes)
    return any(collects or body.values[v].dim() for v in values) or bool(body.unsteady and collects)


def _keeping_saved_tensors() -> contextlib.AbstractContextManager[Any]:
    """Hide a step from activation checkpointing, whose second run may watch fewer steps."""
    if not is_checkpointed():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
