"""Running the steps of a loop on the kernels, and leaving its variables as the loop would have."""

import contextlib
import functools
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trtrnn.loops import whole_sequences
from trtrnn.loops.body import Body, Collected
from trtrnn.loops.budget import Budget
from trtrnn.loops.first_step import initial_states
from trtrnn.loops.frames import Block, Frames, parts_of
from trtrnn.loops.plan import Plan
from trtrnn.loops.replay import Run
from trtrnn.loops.report import Unliftable
from trtrnn.loops.scanning import STEP_ERRORS
from trtrnn.loops.sequences import Draw, Read, Span
from trtrnn.loops.sites import Site
from trtrnn.loops.step_numbers import Size
from trtrnn.loops.variables import assign, found_at
from trtrnn.ops.arguments import cast
from trtrnn.ops.tracers import has_values, is_traced


class Takeover:
    """Computes all steps of a loop, of which the first few have run already.

    `bodies` are those steps. From the one numbered `steady` on, they are alike. If an earlier one
    cannot be had from a fitting initial state, its results stay, and the kernels take the rest.
    """

    def __init__(
        self, plan: Plan, bodies: Sequence[Body], steady: int, count: Size, budget: Budget | None
    ) -> None:
        self._plan, self._bodies, self._body, self._count = plan, bodies, bodies[-1], count
        body, reads = self._body, self._body.reads
        if any(_is_computed_from(read, body, plan.varying) for read in reads):
            raise Unliftable("indexes its own results by the step's number")
        initial = initial_states(bodies[0], bodies[1]) if steady == 1 else None
        first = 0 if initial is not None else steady
        initial = initial or {state: bodies[steady].initial(state) for state in body.states}
        is_reverse = bool(reads) and all(read.positions.stride < 0 for read in reads)
        self._span = span = Span(first, count - first, is_reverse)
        for write in body.recording.writes:
            write.check(span)

        device = body.values[-1].device
        self._finals: dict[int, Tensor] = {}
        with _undoing_on_failure(device, draws=bool(body.draws)):
            self._steps = self._draws() | {
                number: source.sequence(span, device)
                for number, source in body.frames.items()
                if isinstance(source, Read)
            }
            self._run(initial, budget)

    def _draws(self) -> dict[int, Tensor]:
        """Draw the remaining random numbers in the loop's order, so that a seed gives the same."""
        body, span = self._body, self._span
        draws = [source for source in body.frames.values() if isinstance(source, Draw)]
        if not draws:
            return {}
        if is_traced():
            raise Unliftable("draws random numbers")
        rows = [[each.values[v] for v in each.draws] for each in self._bodies[span.first :]]
        rows += ([draw.again() for draw in draws] for _ in range(span.count - len(rows)))
        columns = zip(*(reversed(rows) if span.is_reverse else rows), strict=True)
        return dict(zip(body.draws, map(torch.stack, columns), strict=True))

    def _run(self, initial: Mapping[int, Tensor], budget: Budget | None) -> None:
        body, steps, values = self._body, self._steps, self._body.values

        def value(number: int) -> Any:
            if number in steps:
                return whole_sequences.Sequence(steps[number])
            return initial.get(number, values[number])

        for call in self._plan.whole:
            result = call.results[0]
            if call.name in whole_sequences.CELLS:
                y, finals = whole_sequences.run_cell(call, value, self._span.is_reverse)
                self._finals |= zip(call.results, map(torch.clone, finals), strict=True)
            else:
                y = whole_sequences.run(call, value, body.recording.numbers, values[result].dim())
            steps[result] = cast(y, values[result].dtype)
        if self._plan.scanner:
            run = Run(values, body.recording.numbers, steps, initial, self._span, budget)
            outputs, states = self._plan.scanner(run)
            _check_exact([*outputs.values(), *states.values()])
            steps |= {number: cast(y, values[number].dtype) for number, y in outputs.items()}
            self._finals |= {body.states[state]: final for state, final in states.items()}

    def finish(self, site: Site, cells: Mapping[str, types.CellType]) -> None:
        """Give the loop's variables, lists and tensors their final values."""
        body, span = self._body, self._span
        final = functools.cache(self._final)
        body.recording.unwritten.write_out(before_step=span.first)
        for write in body.recording.writes:
            write.store(self._steps[write.value], span)
        for number in body.in_place:
            body.values[number].copy_(final(number))
        for path, number in body.assigned.items():
            if number not in body.in_place:
                assign(cells[path[0]], path[1:], final(number))
        for path, step_number in body.numbers.items():
            assign(cells[path[0]], path[1:], step_number.at(self._count - 1))
        for path, (_, value, dim) in body.joined.items():
            earlier = self._bodies[span.first].joined.get(path)
            parts = [earlier.start] if earlier else []
            joined = torch.cat(
                Frames([*parts, Block(self._steps[value], span.count, span.is_reverse)]), dim
            )
            assign(cells[path[0]], path[1:], joined)
        for collected in body.collected:
            name, path = collected.growth.path[0], collected.growth.path[1:]
            old = found_at(cells[name], path)
            items = self._list(old, collected)
            if name in site.private:
                assign(cells[name], path, items)
            else:
                old[:] = items

    def _final(self, number: int) -> Tensor:
        like = self._body.values[number]
        if number in self._finals:
            return cast(self._finals[number], like.dtype)
        if number in self._plan.varying:
            return self._steps[number][0 if self._span.is_reverse else -1].clone()
        return like

    def _list(self, old: list[Any], collected: Collected) -> Frames:
        """Return a list with the items of all steps in place of those of the watched ones."""
        growth, values, nesting = collected
        span, at_front = self._span, growth.at_front
        watched = len(growth.items) * (len(self._bodies) - span.first)
        kept = parts_of(old)[watched:] if at_front else parts_of(old)[:-watched]
        items = nesting.unflatten([self._steps[value] for value in values])
        new: list[Any] = [Block(item, span.count, span.is_reverse != at_front) for item in items]
        if len(new) > 1:
            new = [item for step in zip(*map(Block.items, new), strict=True) for item in step]
        return Frames([*new, *kept] if at_front else [*kept, *new])


def _is_computed_from(read: Read, body: Body, varying: set[int]) -> bool:
    tensor = read.place and read.place.tensor
    return (
        tensor is not None
        and body.recording.knows(tensor)
        and (body.recording.number_of(tensor) in varying)
    )


def _check_exact(results: Iterable[Tensor]) -> None:
    for x in results:
        is_wide = x.dtype in (torch.int32, torch.int64) and has_values(x) and x.numel()
        if is_wide and x.double().abs().max() >= 1 << 24:
            raise Unliftable("computes integers that float32 cannot hold")


@contextlib.contextmanager
def _undoing_on_failure(device: torch.device, *, draws: bool) -> Iterator[None]:
    """The plain loop goes on after a failure, and must get the random numbers that were next."""
    generator = torch.default_generator
    if device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
    state = generator.get_state() if draws and not is_traced() else None
    try:
        yield
    except (Unliftable, *STEP_ERRORS) as error:
        if state is not None:
            generator.set_state(state)
        if isinstance(error, Unliftable):
            raise
        raise Unliftable(f"cannot run on whole sequences: {error}") from error
