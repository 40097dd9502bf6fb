"""Running a recorded step through `scan`, which wants the batch first in every tensor."""

import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trtrnn.cell.pytorch.cache import StepCache
from trtrnn.cell.pytorch.functions import Apply
from trtrnn.cell.pytorch.stand_ins import fixed
from trtrnn.cell.pytorch.user_code import standing_for
from trtrnn.loops.graph import Call, constants_in, decoded, tensors_of
from trtrnn.loops.layouts import Layout, batch_of, layouts
from trtrnn.loops.operators import is_elementwise
from trtrnn.loops.report import Unliftable
from trtrnn.loops.sequences import Span
from trtrnn.loops.variables import PLAIN
from trtrnn.ops.layer_calls import run_scan
from trtrnn.ops.scan_kernel import ScanKernel

Values = Mapping[int, Tensor]
_STEP_ERRORS = ValueError, RuntimeError, TypeError, IndexError, AssertionError
_REFUSAL = re.compile(r"scan: the step cannot be compiled, since it (.*?)(?:\. .*)?( \([^(]*\))$")


class Step(NamedTuple):
    calls: list[tuple[Call, str]]
    """Each call, and the user's line."""
    states: dict[int, int]
    frames: list[int]
    constants: list[int]
    outputs: list[int]


class Scanner:
    """Finds a layout in which a step compiles, and remembers it."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self._working: list[_Replay] = []
        self._refusals: dict[str, str] = {}

    def __call__(
        self, example: Sequence[Tensor], sequences: Values, initial: Values, span: Span
    ) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """Return the outputs and the final states. `example` has the values of one step."""
        step = self.step
        shapes = [example[v].shape for v in (*step.states, *step.outputs, *step.frames)]
        fitting = [each for each in self._working if batch_of(each.layout, shapes) is not None]
        errors = []
        for replay in fitting:
            try:
                return replay(example, sequences, initial, span)
            except _STEP_ERRORS as error:
                errors.append(error)
        if (key := str([shapes, [example[v].dtype for v in step.constants]])) in self._refusals:
            raise Unliftable(self._refusals[key])
        count = len(step.states) + len(step.outputs)
        for layout in layouts(shapes[:count], shapes[count:], may_lack_batch=bool(step.states)):
            if all(layout != each.layout for each in fitting):
                try:
                    results = (replay := _Replay(step, layout))(example, sequences, initial, span)
                except _STEP_ERRORS as error:
                    errors.append(error)
                    if _holds_for_any_layout(error):
                        errors = [error]
                        break
                else:
                    self._working.insert(0, replay)
                    return results
        self._refusals[key] = _reason(errors)
        raise Unliftable(self._refusals[key])


def _holds_for_any_layout(error: Exception) -> bool:
    return any(words in str(error) for words in ("programs lack", "random", "complex", "CUDA"))


def _reason(errors: Sequence[Exception]) -> str:
    """Explain the likeliest layout's failure, without the advice that suits a call of `scan`."""
    if not errors:
        return "has results with no batch axis"
    if found := next(filter(None, (_REFUSAL.match(str(error)) for error in errors)), None):
        return "".join(found.groups())
    return f"cannot be compiled: {str(errors[0]).removeprefix('scan: ').splitlines()[0]}"


class _Replay:
    """A step in one layout."""

    def __init__(self, step: Step, layout: Layout) -> None:
        self._step, self.layout = step, layout
        states, outputs = len(step.states), len(step.outputs)
        self._axes = dict(zip(step.states, layout, strict=False))
        self._axes |= zip(step.frames, layout[states + outputs :], strict=True)
        self._output_axes = layout[states : states + outputs]
        self._has_batch = any(axis is not None for axis in layout)
        self._kernels = StepCache(ScanKernel)
        # The cache watches these, since a user's autograd function may read anything in them.
        self._objects = [c.function.kind for c, _ in step.calls if isinstance(c.function, Apply)]
        for call, _ in step.calls:
            self._objects += (x for x in constants_in(call.arguments) if hasattr(x, "__dict__"))
        self._objects = [each for each in self._objects if not isinstance(each, PLAIN)]

    def __call__(
        self, example: Sequence[Tensor], sequences: Values, initial: Values, span: Span
    ) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        step, axes = self._step, self._axes
        shapes = [example[v].shape for v in (*step.states, *step.outputs, *step.frames)]
        batch = batch_of(self.layout, shapes)
        init = [_batch_first(initial[v], axes[v], 0, batch) for v in step.states]
        xs = [_batch_first(sequences[v], axes[v], 1, batch) for v in step.frames]
        xs = xs or [(init or [example[step.outputs[0]]])[0].new_zeros(span.count, batch, 1)]
        moved = tuple(self._axis_of(example[v], batch, example) for v in step.constants)
        constants = [
            example[v].movedim(axis, 0) if axis else example[v]
            for v, axis in zip(step.constants, moved, strict=True)
        ]
        ranks, this = tuple(x.dim() for x in example), weakref.ref(self)

        # The cache follows this function's closure and defaults, and stops at the weak reference.
        def one_step(states: Any, frames: Any, watched: object = self._objects) -> Any:
            replay: Any = this()
            return replay._run(states, frames, list(zip(constants, moved, strict=True)), ranks)

        finals, ys = run_scan(self._kernels, one_step, init, xs, span.is_reverse)
        outputs = zip(step.outputs, ys, self._output_axes, strict=True)
        states = zip(step.states, finals, strict=True)
        return (
            {v: _restored(y, axis, 1) for v, y, axis in outputs},
            {v: _restored(final, axes[v], 0).contiguous() for v, final in states},
        )

    def _axis_of(self, constant: Tensor, batch: Any, example: Sequence[Tensor]) -> int:
        """Return the batch axis of a constant such as a mask, if it has one where a state does."""
        if not isinstance(constant, nn.Parameter):
            for value, axis in self._axes.items():
                is_alike = axis and example[value].dim() == constant.dim()
                if axis and is_alike and fixed(constant.shape[axis]) == fixed(batch):
                    return axis
        return 0

    def _run(
        self, states: Any, frames: Any, constants: list[tuple[Tensor, int]], ranks: tuple[int, ...]
    ) -> Any:
        step, axes = self._step, self._axes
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
            args, kwargs = decoded(call.arguments, operands.__getitem__)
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
        return tensor.squeeze(leading)
    return tensor.movedim(leading, leading + axis) if axis else tensor
