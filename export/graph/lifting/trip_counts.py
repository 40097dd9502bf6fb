"""The number of a Loop's steps, as a function of the sizes around it."""

import functools
from dataclasses import dataclass

import onnx_ir as ir

from trtrnn.cell.errors import Refusal
from trtrnn.export.graph.data_flow import reads_elements
from trtrnn.export.graph.lifting.integers import ONE, STEP, Condition, Linear, NotLinear
from trtrnn.export.graph.lifting.scope import Scope
from trtrnn.export.graph.lifting.shapes import Size
from trtrnn.export.graph.lifting.tensors import Tensors
from trtrnn.export.graph.queries import constant

# Exporters write a limit of this size or more for a loop that only its condition ends.
_NO_LIMIT = 2**31 - 1


@dataclass(frozen=True)
class TripCount:
    limit: Linear | None
    entry: frozenset[Linear]
    """The loop starts if these are all above 0."""
    margins: frozenset[Linear]
    """Another step follows if these are all above 0. Each falls with every step."""

    @staticmethod
    def of(t: Tensors, loop: ir.Node, body: ir.Graph) -> "TripCount":
        """Read the count from a Loop whose body has been lowered, or refuse it."""
        refusal = Refusal("ends on a value, and not after a number of steps that a shape gives")
        try:
            ends = (*loop.inputs[:2], body.outputs[0])
            limit, entry, goes_on = (t.integers(x).item() if x else None for x in ends)
        except (NotLinear, Refusal):
            raise refusal from None
        entry, goes_on = entry or Condition(), goes_on or Condition()
        if limit and limit.is_constant and limit.offset >= _NO_LIMIT:
            limit = None
        count = TripCount(limit, entry.margins, goes_on.margins - entry.margins)
        parts = [*filter(None, [limit]), *count.entry, *count.margins]
        unknowns = [x for part in parts for x, _ in part.terms if isinstance(x, ir.Value)]
        counts_down = all(margin.stride < 0 for margin in count.margins)
        if not ((limit or count.margins) and counts_down and _follow_from_shapes(unknowns)):
            raise refusal
        return count

    @functools.cached_property
    def exact(self) -> Linear | None:
        """The count, if it is plainly a constant or the size of an axis."""
        if any(margin.stride != -1 for margin in self.margins):
            return None
        ends = [*filter(None, [self.limit]), *(margin.start + ONE for margin in self.margins)]
        first = min(ends, key=lambda end: end.offset)
        if any(end.terms != first.terms for end in ends):
            return None
        if first.is_constant:
            return first if first.offset > 0 and not self.entry else None
        is_size = any(isinstance(x, Size) and first == Linear.of(x) for x, _ in first.terms)
        # Only the limit and the entry can keep a loop from taking its first step.
        may_be_empty = self.entry == {first} or (first == self.limit and not self.entry)
        return first if is_size and may_be_empty else None

    def is_all_of(self, size: int | Size, position: Linear) -> bool:
        """Return whether an index goes through the whole of an axis, in order."""
        return position == STEP and self.exact == Linear.of(size)

    def value(self, s: Scope) -> ir.Value:
        if self.exact:
            return s.scalar(self.exact)
        zero, one = s.scalar(Linear()), s.scalar(ONE)
        ends = [s.scalar(self.limit)] if self.limit else []
        for margin in self.margins:
            fall = Linear(-margin.stride)
            later_steps = s("Div", s.scalar(margin + fall - ONE), s.scalar(fall))
            ends.append(s("Add", s("Max", later_steps, zero), one))
        count = s("Max", functools.reduce(functools.partial(s, "Min"), ends), zero)
        for margin in self.entry:
            count = s("Mul", count, s("Max", s("Min", s.scalar(margin), one), zero))
        return count

    def positions(self, s: Scope, position: Linear) -> ir.Value:
        """Compute an index for all steps."""
        # ONNX Runtime makes a Slice of a Range and its Gather, which is wrong if it ends below 0.
        return _at(s, position, s("Range", s.scalar(Linear()), self.value(s), s.scalar(ONE)))

    def after(self, s: Scope, counter: Linear) -> ir.Value:
        """Compute a counter's value after the last step."""
        return _at(s, counter, self.value(s))


def _at(s: Scope, number: Linear, steps: ir.Value) -> ir.Value:
    return s("Add", s("Mul", steps, s.scalar(Linear(number.stride))), s.scalar(number))


def _follow_from_shapes(values: list[ir.Value]) -> bool:
    for value in values:
        if constant(value) is not None:
            continue
        node = value.producer()
        if node is None or any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values()):
            return False
        operands = (x for i, x in enumerate(node.inputs) if x and reads_elements(node, i))
        values += [x for x in operands if x not in values]
    return True
