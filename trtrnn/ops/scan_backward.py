"""The backward pass of a scan: a program in the other direction, then the weights' gradients."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trtrnn.cell.program import Value
from trtrnn.cell.pytorch.evaluation import Tensors
from trtrnn.cell.pytorch.lowering import OuterTotal, Total
from trtrnn.cell.pytorch.tracing import Gradients, Trace
from trtrnn.cell.zeros import replacements, zero_values
from trtrnn.ops.arguments import cast
from trtrnn.ops.scan_pass import Pass, apart, joined


class _Variant(NamedTuple):
    """The pass for a loss that ignores some results."""

    run: Pass
    zeros: set[Value]
    unreached: set[int]
    """The positions of the inputs that then get no gradient."""


class Backward:
    def __init__(self, trace: Trace, gradients: Gradients, dtype: torch.dtype) -> None:
        f, forward, program = trace.lowering, trace.program, gradients.passes.backward
        self._pass = Pass(program, trace, dtype, hoists=True)
        self._variants: dict[tuple[Value, ...], _Variant] = {}
        self._cotangents, self._sums = gradients.cotangents, gradients.passes.sums
        given = {*gradients.cotangents, *forward.sequences}
        self.saved = [value for value in program.sequences if value not in given]
        self._private = [value for value in self.saved if value not in forward.outputs]
        self._totals = [(total, node.meta["val"].dtype) for node, total in f.totals.items()]
        self._finish = f.weights.function(
            [*trace.closure.shared_inputs, *f.totals],
            list(gradients.of_weights.values()),
            trace.signature.device,
        )
        position = trace.sources.index
        self._of_weights = {
            position(weight): [f.totals[n] for n in f.weights.needed_for([d]) & f.totals.keys()]
            for weight, d in gradients.of_weights.items()
        }
        self._of_sequences = {position(x): d for x, d in gradients.of_sequences.items()}
        self._of_rows = {position(x): d for x, d in gradients.of_rows.items()}
        self._of_states = dict(zip(map(position, forward.states), program.states, strict=False))

    def __call__(
        self,
        known: Tensors,
        shared: Sequence[Tensor],
        inputs: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        reverse: bool,
    ) -> dict[int, Tensor]:
        """Return the gradients, by the positions of their inputs."""
        program, dtype, x = self._pass.program, self._pass.state_type, inputs[0]
        given = dict(zip((*self._cotangents, *program.states), cotangents, strict=False))
        absent = tuple(v for v in (*self._cotangents, *program.states) if given.get(v) is None)
        run, zeros, unreached = self._variants.get(absent) or self._add_variant(absent)
        for value in self._cotangents:
            d = given[value]
            known[value] = x.new_zeros(*x.shape[:2], value.width, dtype=dtype) if d is None else d
        states = [
            x.new_zeros(x.shape[1], v.width, dtype=dtype) if d is None else cast(d, dtype)
            for v, d in zip(program.states, map(given.get, program.states), strict=True)
        ]
        is_last_use = not torch._C._autograd._get_current_graph_task_keep_graph()
        final = run(
            known, shared, joined(states), not reverse, self._private if is_last_use else ()
        )
        known.update(zip(program.outputs, [known[v] for v in run.program.outputs], strict=True))
        finals = dict(zip(program.states, apart(final, program.states), strict=True))

        def over_time(value: Value) -> Tensor:
            return finals[self._sums[value]] if value in self._sums else known[value].sum(0)

        def computed(total: Total | OuterTotal, dtype: torch.dtype) -> Tensor:
            if _is_zero(total, zeros):
                return x.new_zeros(total.shape, dtype=dtype)
            if isinstance(total, OuterTotal):
                return _outer(total, known, dtype)
            return cast(over_time(total.value).sum(0).view(total.shape), dtype)

        totals = [computed(*pair) for pair in self._totals]
        found = dict(zip(self._of_weights, self._finish(*shared, *totals), strict=True))
        found.update((i, finals[state]) for i, state in self._of_states.items())
        found.update((i, known[value]) for i, value in self._of_sequences.items())
        found.update((i, over_time(v).view(inputs[i].shape)) for i, v in self._of_rows.items())
        return {i: gradient for i, gradient in found.items() if i not in unreached}

    def _add_variant(self, absent: tuple[Value, ...]) -> _Variant:
        run, program = self._pass, self._pass.program
        zeros = zero_values(program, absent)
        if new := replacements(program, zeros):
            next_states, outputs = (
                tuple(new.get(value, value) for value in values)
                for values in (program.next_states, program.outputs)
            )
            run = run.of(dataclasses.replace(program, next_states=next_states, outputs=outputs))
        values = self._of_states | self._of_sequences | self._of_rows
        unreached = {i for i, value in values.items() if value in zeros}
        for i, totals in self._of_weights.items():
            if totals and all(_is_zero(total, zeros) for total in totals):
                unreached.add(i)
        return self._variants.setdefault(absent, _Variant(run, zeros, unreached))


def _is_zero(total: Total | OuterTotal, zeros: set[Value]) -> bool:
    return not zeros.isdisjoint(total[:-1])


def _outer(total: OuterTotal, known: Tensors, dtype: torch.dtype) -> Tensor:
    *blocks, rows, columns = total.shape
    left, right = cast(known[total.left], dtype), cast(known[total.right], dtype)
    if not blocks:
        return left.reshape(-1, rows).T @ right.reshape(-1, columns)
    left, right = left.reshape(-1, *blocks, rows), right.reshape(-1, *blocks, columns)
    return left.movedim(0, -1) @ right.movedim(0, -2)
