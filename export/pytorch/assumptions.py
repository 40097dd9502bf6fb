"""What PyTorch's tracer assumes about the sizes of the inputs, and at which of the user's lines.

After `if x.size(0) > 100` on an example of 7 steps, the graph holds only up to 100 steps. PyTorch
drops that condition from the file, so verification must try a size that breaks it.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._sympy.printers import PythonPrinter

from trtrnn.export.pytorch.free_axes import Axis, FreeAxis, all_axes
from trtrnn.export.pytorch.user_code import Site, current_line, current_site, is_users_own_test

# A branch on a larger size than this goes unnoticed. A higher limit makes verification slower.
_LARGEST_CHECKED_SIZE = 10_000


class _Guard(NamedTuple):
    test: Callable[..., bool]
    axes: list[Axis]
    """The axes whose sizes `test` takes."""
    line: str
    """The user's line that made the guard, or "" if an operator needed it."""

    def holds(self, *sizes: int) -> bool:
        try:
            return self.test(*sizes)
        except (ArithmeticError, ValueError):
            return True  # The model would raise too.


class Assumptions:
    """Collects the assumptions of any number of traces of one model, even of those that fail.

    Args:
        answers: what to answer where the tracer cannot decide a test of a tensor's value.
    """

    def __init__(self, answers: Mapping[Site, bool]) -> None:
        self._answers = answers
        self._guards: dict[str, _Guard] = {}
        self.fixed_at: dict[Axis, str] = {}
        """The user's "file:line" at which an axis's size became a Python number."""

    def watch(self, inputs: Sequence[Tensor]) -> None:
        """Record from now on what the tracer that owns these inputs assumes.

        The tracer keeps such a record itself, but of lines inside torch.
        """
        sizes: dict[Axis, Any] = {axis: axis.size_in(inputs) for axis in all_axes(inputs)}
        symbols = {n.node.expr: axis for axis, n in sizes.items() if isinstance(n, torch.SymInt)}
        shape_env = inputs[0].fake_mode.shape_env  # type: ignore[attr-defined]
        replace, evaluate = shape_env._set_replacement, shape_env.evaluate_sym_node
        evaluated = set()

        def record_and_replace(symbol: Any, target: Any, *others: Any) -> None:
            if symbol in symbols and target.is_number:
                self.fixed_at.setdefault(symbols[symbol], current_line())
            replace(symbol, target, *others)

        def evaluate_and_record(node: Any, *args: Any, **kwargs: Any) -> Any:
            expression = node.expr
            try:
                result = evaluate(node, *args, **kwargs)
            except GuardOnDataDependentSymNode:
                if (site := current_site()) and site in self._answers and node.is_bool():
                    return self._answers[site]
                raise
            used = expression.free_symbols
            if used and expression not in evaluated and used <= symbols.keys():
                evaluated.add(expression)
                axes = {str(symbol): symbols[symbol] for symbol in used}
                self._add(expression, result, axes, is_number=not node.is_bool())
            return result

        shape_env._set_replacement = record_and_replace
        shape_env.evaluate_sym_node = evaluate_and_record

    def breaking_sizes(self, tensors: Sequence[Tensor], free: FreeAxis) -> list[int]:
        """Return the nearest size that breaks each assumption, the user's own tests first."""
        # Size 1 is checked whatever the tracer assumed.
        changes = sorted(range(2 - free.size, _LARGEST_CHECKED_SIZE), key=abs)
        found = []
        for guard in sorted(self._guards.values(), key=lambda guard: not guard.line):
            if free.rates.keys() & guard.axes:
                starts = [(axis.size_in(tensors), free.rates.get(axis, 0)) for axis in guard.axes]
                columns = ([size + rate * change for change in changes] for size, rate in starts)
                broken = (not holds for holds in map(guard.holds, *columns))
                found += list(itertools.islice(itertools.compress(changes, broken), 1))
        return [free.size + change for change in dict.fromkeys(found) if change]

    def other_branch(self, tensors: Sequence[Tensor]) -> str:
        """Return the user's line that does otherwise for these inputs' sizes, or ""."""
        for guard in self._guards.values():
            if guard.line and not guard.holds(*(axis.size_in(tensors) for axis in guard.axes)):
                return guard.line
        return ""

    def _add(self, expression: Any, result: Any, axes: dict[str, Axis], *, is_number: bool) -> None:
        line = current_line() if is_number or is_users_own_test() else ""
        # After int(size // 2) two sizes remain, and the tracer still calls the axis dynamic.
        for axis in axes.values() if is_number else ():
            self.fixed_at.setdefault(axis, line)
        # PyTorch evaluates its guards in the same way.
        text = f"lambda {', '.join(axes)}: ({PythonPrinter().doprint(expression)}) == {result}"
        test = eval(text, {"math": math, "torch": torch})
        self._guards.setdefault(f"{text} {axes}", _Guard(test, list(axes.values()), line))
