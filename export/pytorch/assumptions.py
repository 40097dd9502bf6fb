"""What PyTorch's tracer assumes about the sizes of the inputs, and at which of the user's lines.

After `if x.size(0) > 100` on an example of 7 steps, the graph holds only up to 100 steps. PyTorch
drops that condition from the file, so verification must try a size that breaks it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._sympy.printers import PythonPrinter

from trtrnn.export.pytorch.free_axes import Axis, FreeAxis, all_axes, axis_sizes
from trtrnn.export.pytorch.user_code import Site, current_line, current_site, is_users_own_test

# A branch on a larger size than this goes unnoticed. A higher limit makes verification slower.
_LARGEST_CHECKED_SIZE = 10_000

# Takes the size of each input axis, and returns whether the graph holds for them.
_Condition = Callable[[Mapping[Axis, int]], bool]


class Assumptions:
    """Collects the assumptions of any number of traces of one model, even of those that fail.

    Args:
        answers: what to answer where the tracer cannot decide a test of a tensor's value.
    """

    def __init__(self, answers: Mapping[Site, bool]) -> None:
        self._answers = answers
        self._conditions: dict[str, tuple[_Condition, str]] = {}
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
                # After int(size // 2), two sizes remain, and the tracer calls the axis dynamic.
                for symbol in () if node.is_bool() else used:
                    self.fixed_at.setdefault(symbols[symbol], current_line())
                self._add(expression, result, {str(symbol): symbols[symbol] for symbol in used})
            return result

        shape_env._set_replacement = record_and_replace
        shape_env.evaluate_sym_node = evaluate_and_record

    def breaking_sizes(self, tensors: Sequence[Tensor], free: FreeAxis) -> list[int]:
        """Return the nearest size that breaks each assumption, the user's own tests first."""
        example = {axis: axis.size_in(tensors) for axis in all_axes(tensors)}
        candidates = [(n, example | axis_sizes(tensors, {free: n})) for n in _nearest(free.size)]
        found = (
            next((n for n, sizes in candidates if not holds(sizes)), None)
            for holds, _ in sorted(self._conditions.values(), key=lambda entry: not entry[1])
        )
        return list(dict.fromkeys(filter(None, found)))

    def other_branch(self, tensors: Sequence[Tensor]) -> str:
        """Return the user's line that does otherwise for these inputs' sizes, or ""."""
        sizes = {axis: axis.size_in(tensors) for axis in all_axes(tensors)}
        lines = (line for holds, line in self._conditions.values() if line and not holds(sizes))
        return next(lines, "")

    def _add(self, expression: Any, result: Any, axes: Mapping[str, Axis]) -> None:
        text = f"lambda {', '.join(axes)}: ({PythonPrinter().doprint(expression)}) == {result}"
        # The text is PyTorch's own, and this is how it evaluates its guards.
        function = eval(text, {"math": math, "torch": torch})

        def holds(sizes: Mapping[Axis, int]) -> bool:
            try:
                return bool(function(*[sizes[axis] for axis in axes.values()]))
            except (ArithmeticError, ValueError):
                return True  # The model would raise too.

        is_own = expression.is_integer or is_users_own_test()
        self._conditions.setdefault(f"{text} {axes}", (holds, current_line() if is_own else ""))


def _nearest(size: int) -> Iterator[int]:
    """Yield the sizes from 2 on, nearest first. Size 1 is checked whatever the tracer assumed."""
    for distance in range(1, _LARGEST_CHECKED_SIZE):
        if size + distance <= max(_LARGEST_CHECKED_SIZE, 2 * size):
            yield size + distance
        if size - distance >= 2:
            yield size - distance
