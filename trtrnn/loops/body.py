"""Sorting the tensors of a recorded step into states, frames, constants and results."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils import _pytree as pytree

from trtrnn.loops.graph import Call, Graph, decoded
from trtrnn.loops.recording import Recording
from trtrnn.loops.sequences import Draw, Read, memory_of
from trtrnn.loops.sites import JOINS, ListUse, Site
from trtrnn.loops.step_numbers import StepNumber
from trtrnn.loops.variables import ABSENT, PLAIN, Change, Difference, Growth, Path, name_of
from trtrnn.loops.writes import TensorWrite, positions_of


class Collected(NamedTuple):
    """What each step adds to a list."""

    growth: Growth
    values: list[int]
    nesting: pytree.TreeSpec


class Joined(NamedTuple):
    """A step of `y = torch.cat([y, value], dim)`."""

    start: Tensor
    value: int
    dim: int


class Body:
    """One step. It is steady if the next step would find its variables as this one did.

    `unbound` are the variables that had no value before the step, or none that it could read.
    """

    def __init__(
        self, site: Site, recording: Recording, difference: Difference, unbound: set[str]
    ) -> None:
        self.recording, self.values = recording, recording.values
        self._site, self._unbound, self._unchanged = site, unbound, difference.unchanged
        self.refusal = recording.uses.refusal
        self.unsteady = "treats its first step apart" if recording.uses.is_first_special else None
        self.states: dict[int, int] = {}
        self.frames = dict(recording.frames)
        self.numbers: dict[Path, StepNumber] = {}
        self.assigned: dict[Path, int] = {}
        self.joined: dict[Path, Joined] = {}
        changes = [change for change in difference.changes if not self._note_join(change)]
        for path, _, new in changes:
            if isinstance(new, Tensor):
                self.assigned[path] = recording.number_of(new)
        self.collected = [self._collected(growth) for growth in difference.growths.values()]
        if not recording.tails <= difference.growths.keys():
            self._unsteady("reads a list beyond its end")
        # A change of another kind explains more than its consequences for the tensors do.
        for change in sorted(changes, key=lambda change: isinstance(change.old, Tensor)):
            self._note(change)
        for growth, *_ in self.collected:
            self._note_neighbour(growth)
        self.in_place = [number for number in recording.before_change if number not in self.states]
        self.states |= {number: number for number in self.in_place}
        self._note_writes()

        outputs = [value for each in self.collected for value in each.values]
        outputs += [each.value for each in (*recording.writes, *self.joined.values())]
        self._check_functions_were_seen()
        if recording.before_change:
            self._check_collected_stay(outputs)
        self.graph = Graph(
            tuple(recording.calls),
            tuple(self.frames),
            tuple(self.states.items()),
            tuple(dict.fromkeys(outputs)),
            tuple(dict.fromkeys(self.assigned.values())),
            tuple(value.dim() for value in self.values),
        )

    @property
    def reads(self) -> list[Read]:
        return [source for source in self.frames.values() if isinstance(source, Read)]

    @property
    def draws(self) -> list[int]:
        return [number for number, source in self.frames.items() if isinstance(source, Draw)]

    def initial(self, state: int) -> Tensor:
        """Return a state's value before this step."""
        return self.recording.before_change.get(state, self.values[state])

    def _refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def _unsteady(self, reason: str) -> None:
        self.unsteady = self.unsteady or reason

    def _collected(self, growth: Growth) -> Collected:
        name, use = name_of(growth.path), self._site.list_uses.get(growth.path[0])
        leaves, nesting = pytree.tree_flatten(growth.items)
        if not growth.is_local or not all(isinstance(leaf, Tensor) for leaf in leaves):
            self._refuse(f"has a side effect: it adds to {name}")
            leaves = []
        elif use is ListUse.READS:
            self._refuse(f"adds to {name}, and also reads that list or passes it on")
        elif use is ListUse.PEEKS and self.recording.uses.step == 0:
            # In a list with one item, the first is also the last.
            self._unsteady("reads the list that it fills")
        return Collected(growth, list(map(self.recording.number_of, leaves)), nesting)

    def _note_join(self, change: Change) -> bool:
        (name, *path), old, new = change
        recording, is_filled = self.recording, self._site.list_uses.get(name) is ListUse.FILLS
        if not (is_filled and path == [""] and recording.knows(old) and recording.knows(new)):
            return False
        before, after = map(recording.number_of, (old, new))
        match [call for call in recording.calls if {before, after} & {*call.operands}]:
            case [Call(operands=(first, value), results=results) as call] if call.name in JOINS:
                args, kwargs = decoded(call.arguments, lambda number: number, ())
                if (first, *results) == (before, after) and before != value:
                    self.joined[change.path] = Joined(old, value, [*args, *kwargs.values(), 0][1])
        return change.path in self.joined

    def _note(self, change: Change) -> None:
        path, old, new = change
        if path[0] in self._unbound:
            if type(new) is StepNumber:
                self.numbers[path] = new
            elif not (isinstance(new, (Tensor, nn.Module, *PLAIN)) or callable(new)):
                self._refuse(f"leaves a {type(new).__name__} in {name_of(path)} for later code")
        elif isinstance(old, Tensor) and isinstance(new, Tensor):
            self._note_state(old, new, name_of(path))
        elif type(new) is StepNumber or old is ABSENT or not isinstance(new, PLAIN):
            self._unsteady(f"has a side effect: it changes {name_of(path)} at each step")
        else:
            self._unsteady(f"keeps a Python value in {name_of(path)} that changes at each step")

    def _note_state(self, old: Tensor, new: Tensor, name: str) -> None:
        if (old.dim(), old.dtype) != (new.dim(), new.dtype) or old.shape != new.shape:
            self._unsteady(f"changes the shape or the type of {name} at each step")
            return
        # A tensor in two places may be a state in one of them, and something else in the other.
        is_ambiguous = id(old) in self._unchanged
        if self.recording.knows(old):
            before, after = map(self.recording.number_of, (old, new))
            is_ambiguous |= self.states.setdefault(before, after) != after
        if is_ambiguous:
            self._unsteady(f"starts {name} with a tensor that it also holds elsewhere")

    def _note_neighbour(self, growth: Growth) -> None:
        """Treat the last item of a list as a state, if the step reads it."""
        if self._site.list_uses.get(growth.path[0]) is not ListUse.PEEKS:
            return
        name, newest = name_of(growth.path), growth.items[0 if growth.at_front else -1]
        (olds, nesting), (news, other) = map(pytree.tree_flatten, (growth.neighbour, newest))
        if nesting != other or not all(isinstance(x, Tensor) for x in (*olds, *news)):
            self._unsteady(f"reads items of different kinds from {name}")
            return
        for old, new in zip(olds, news, strict=True):
            self._note_state(old, new, name)

    def _note_writes(self) -> None:
        """Treat `y[:, t - 1]` as a state if the step assigns `y[:, t]`. Refuse other reads of y."""
        recording = self.recording
        for indexing, value in (w for w in recording.writes if isinstance(w, TensorWrite)):
            place, (start, stride) = indexing.place, indexing.positions
            storage = memory_of(place.tensor)
            others = [self.values[number] for number in recording.outside]
            previous = place.identity, (start - stride, stride)
            for number, read in list(self.frames.items()):
                if isinstance(read, Read) and read.place:
                    if (read.identity, read.positions) == previous:
                        self.states[number] = value
                        recording.before_change[number] = self.values[number].clone()
                        del self.frames[number]
                    else:
                        others.append(read.place.tensor)
            if recording.knows(place.tensor) or storage in map(memory_of, others):
                self._unsteady(reason := "assigns to one step of a tensor, and reads other steps")
                self._refuse(reason)
        targets = [(write.target, positions_of(write)) for write in recording.writes]
        if any(a == c and b != d for a, b in targets for c, d in targets):
            self._refuse("assigns to several steps of one tensor")

    def _check_functions_were_seen(self) -> None:
        """A call that drops gradients has results with one only inside an autograd function."""
        calls = (call for call in self.recording.calls if call.drops_gradient)
        made = (
            self.values[number].grad_fn
            for call in calls
            for number in {*call.results} - {*call.operands}
        )
        if any(isinstance(node, BackwardCFunction) for node in made):
            self._refuse(
                "calls an autograd function through a stored `apply`, which hides the call"
            )

    def _check_collected_stay(self, outputs: list[int]) -> None:
        changed = {number for call in self.recording.calls for number in call.changed}
        later = {memory_of(self.values[new]) for old, new in self.states.items() if old in changed}
        if any(memory_of(self.values[number]) in later for number in outputs):
            self._refuse("collects a tensor that the next step changes in place")


def repeats(earlier: Body, later: Body) -> bool:
    """Return whether two steady steps compute the same from the same constants and sequences."""
    if earlier.unsteady or earlier.graph != later.graph:
        return False
    if earlier.recording.numbers != later.recording.numbers:
        return False
    starts = {later.recording.number_of(each.start) for each in later.joined.values()}
    constants = {*later.recording.outside} - later.states.keys() - starts
    return all(earlier.values[n] is later.values[n] for n in constants) and all(
        same_sequence(earlier, a, later, b) for a, b in zip(earlier.reads, later.reads, strict=True)
    )


def same_sequence(body: Body, read: Any, other_body: Body, other: Any) -> bool:
    """A sequence that the step itself computes, as in `x.flip(0)[t]`, is known by its number."""

    def identity(body: Body, read: Read) -> Any:
        if read.place is None or not body.recording.knows(read.place.tensor):
            return read.identity
        number = body.recording.number_of(read.place.tensor)
        is_outside = number in body.recording.outside
        return read.identity if is_outside else (number, str(read.place[1:]))

    if isinstance(read, Draw) or isinstance(other, Draw):
        return type(read) is type(other)
    is_same = identity(body, read) == identity(other_body, other)
    return bool(is_same and read.positions == other.positions)
