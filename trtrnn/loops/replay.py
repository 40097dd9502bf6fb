"""Running a recorded step through `scan`, which wants the batch first in every tensor."""

import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trtrnn.cell.pytorch.cache import StepCache
from trtrnn.cell.pytorch.functions import Apply
from trtrnn.cell.pytorch.stand_ins import fixed
from trtrnn.cell.pytorch.user_code import standing_for
from trtrnn.loops.budget import Budget
from trtrnn.loops.graph import Call, Extent, Operand, decoded, leaves_of, tensors_of
from trtrnn.loops.layouts import Layout, batch_of
from trtrnn.loops.operators import is_elementwise
from trtrnn.loops.sequences import Span
from trtrnn.ops.layer_calls import run_scan
from trtrnn.ops.scan_kernel import ScanKernel
from trtrnn.ops.tracers import is_traced

# These are the outputs at all steps, and the final states.
Results = tuple[dict[int, Tensor], dict[int, Tensor]]


class Step(NamedTuple):
    calls: list[tuple[Call, str]]
    """Each call, and the user's line."""
    states: dict[int, int]
    frames: list[int]
    constants: list[int]
    outputs: list[int]

    def shapes(self, example: Sequence[Tensor]) -> list[torch.Size]:
        """Return the shapes that a layout describes."""
        return [example[v].shape for v in (*self.states, *self.outputs, *self.frames)]


class Run(NamedTuple):
    """What one call of a loop gives its step."""

    example: Sequence[Tensor]
    """The values of one step."""
    numbers: Sequence[Any]
    sequences: Mapping[int, Tensor]
    initial: Mapping[int, Tensor]
    span: Span
    budget: Budget | None


class Replay:
    """A step in one layout."""

    def __init__(self, step: Step, layout: Layout, numbers: Sequence[Any]) -> None:
        self._step, self.layout = step, layout
        states, outputs = len(step.states), len(step.outputs)
        self._axes = dict(zip(step.states, layout, strict=False))
        self._axes |= zip(step.frames, layout[states + outputs :], strict=True)
        self._output_axes = layout[states : states + outputs]
        self._has_batch = any(axis is not None for axis in layout)
        self._kernels = StepCache(ScanKernel)
        leaves = [leaf for call, _ in step.calls for leaf in leaves_of(call.arguments)]
        self._extents = [index for kind, index in leaves if kind is Extent]
        self._literals = {index: numbers[index] for kind, index in leaves if kind is Operand}
        """The operands that have had one value so far. A program takes the others as tensors."""
        self._operands = list(self._literals)
        # The cache watches these, since a user's autograd function may read anything in them.
        self._objects = [c.function.kind for c, _ in step.calls if isinstance(c.function, Apply)]
        self._objects += (x for _, x in leaves if hasattr(x, "__dict__") and not is_traced())

    def __call__(self, run: Run, before_compiling: Callable[[Hashable], None]) -> Results:
        step, axes, example = self._step, self._axes, run.example
        batch = batch_of(self.layout, step.shapes(example))
        init = [_batch_first(run.initial[v], axes[v], 0, batch) for v in step.states]
        xs = [_batch_first(run.sequences[v], axes[v], 1, batch) for v in step.frames]
        xs = xs or [(init or [example[step.outputs[0]]])[0].new_zeros(run.span.count, batch, 1)]
        moved = tuple(self._axis_of(example[v], batch, example) for v in step.constants)
        constants = [
            example[v].movedim(axis, 0) if axis else example[v]
            for v, axis in zip(step.constants, moved, strict=True)
        ]
        numbers, ranks = self._numbers(run.numbers, batch), tuple(x.dim() for x in example)
        this = weakref.ref(self)

        # The cache follows this function's closure and defaults, and stops at the weak reference.
        def one_step(states: Any, frames: Any, watched: object = self._objects) -> Any:
            replay: Any = this()
            return replay._run(
                states, frames, [*zip(constants, moved, strict=True)], numbers, ranks
            )

        def announce() -> None:
            sizes = [numbers[index] for index in self._extents]
            before_compiling(str([sizes, [x.shape[1:] for x in (*init, *constants)]]))

        kernels = functools.partial(self._kernels, before_compiling=announce)
        finals, ys = run_scan(kernels, one_step, init, xs, run.span.is_reverse)
        outputs = zip(step.outputs, ys, self._output_axes, strict=True)
        states = zip(step.states, finals, strict=True)
        return (
            {v: _restored(y, axis, 1) for v, y, axis in outputs},
            {v: _restored(final, axes[v], 0).contiguous() for v, final in states},
        )

    def _numbers(self, given: Sequence[Any], batch: Any) -> list[Any]:
        """Return the step's Python numbers in a form that suits many calls. None is the batch."""
        numbers: list[Any] = [0] * len(given)
        for index in self._extents:
            is_batch = self._has_batch and not is_traced() and given[index] == batch
            numbers[index] = None if is_batch else given[index]
        for index in self._operands:
            numbers[index] = number = given[index]
            if type(number) not in (int, float):
                numbers[index] = torch.scalar_tensor(number, dtype=torch.float32)
            elif self._literals.get(index) != number:
                self._literals.pop(index, None)
                numbers[index] = torch.scalar_tensor(number, dtype=torch.float64)
        return numbers

    def _axis_of(self, constant: Tensor, batch: Any, example: Sequence[Tensor]) -> int:
        """Return the batch axis of a constant such as a mask, if it has one where a state does."""
        if not isinstance(constant, nn.Parameter):
            for value, axis in self._axes.items():
                is_alike = axis and example[value].dim() == constant.dim()
                if axis and is_alike and fixed(constant.shape[axis]) == fixed(batch):
                    return axis
        return 0

    def _run(
        self,
        states: Any,
        frames: Any,
        constants: list[tuple[Tensor, int]],
        numbers: list[Any],
        ranks: tuple[int, ...],
    ) -> Any:
        step, axes = self._step, self._axes
        numbers = [len(frames[0]) if number is None else number for number in numbers]
        values = {
            v: x.movedim(0, axis) if axis else x
            for v, (x, axis) in zip(step.constants, constants, strict=True)
        }
        # A frame with no batch is repeated for each row, and then broadcast wherever it is used.
        repeated = {v for v in step.frames if axes[v] is None and self._has_batch}
        for v, x in zip([*step.states, *step.frames], [*states, *frames], strict=False):
            values[v] = x if v in repeated else _restored(x, axes[v], 0).contiguous()
        for call, line in step.calls:
            operands = {v: values[v] for v in call.operands}
            for v in repeated & operands.keys():
                if not is_elementwise(call.name) or ranks[call.results[0]] <= ranks[v]:
                    raise ValueError(f"a sequence with no batch goes to {call.name} (at {line})")
                operands[v] = values[v][:, *[None] * (ranks[call.results[0]] - ranks[v] - 1)]
            args, kwargs = decoded(call.arguments, operands.__getitem__, numbers)
            has_gradient = torch.is_grad_enabled() and not call.drops_gradient
            with standing_for(line), torch.set_grad_enabled(has_gradient):
                # The tracer must see the arguments of an autograd function too.
                function = call.function
                function = function.kind.apply if isinstance(function, Apply) else function
                results = tensors_of(function(*args, **kwargs))
            values.update(zip(call.results, results, strict=True))
        outputs = zip(step.outputs, self._output_axes, strict=True)
        return (
            [_batch_first(values[new], axes[old], 0, 1) for old, new in step.states.items()],
            [_batch_first(values[v], axis, 0, 1) for v, axis in outputs],
        )


def _batch_first(tensor: Tensor, axis: int | None, leading: int, batch: Any) -> Tensor:
    """Move the batch to just after the `leading` axes, or make one there."""
    if axis is None:
        sizes = tensor.shape
        return tensor.unsqueeze(leading).expand(*sizes[:leading], batch, *sizes[leading:])
    return tensor.movedim(leading + axis, leading) if axis else tensor


def _restored(tensor: Tensor, axis: int | None, leading: int) -> Tensor:
    if axis is None:
        # This fails at any other batch size than 1, so `scan` compiles for that one alone.
        return tensor.reshape((*tensor.shape[:leading], *tensor.shape[leading + 1 :]))
    return tensor.movedim(leading, leading + axis) if axis else tensor
