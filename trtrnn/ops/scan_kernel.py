"""A compiled step as a differentiable function of flat tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from trtrnn.cell.program import Value
from trtrnn.cell.pytorch.compiling import Compiled
from trtrnn.cell.pytorch.evaluation import Tensors
from trtrnn.cell.pytorch.lowering import OuterTotal, Total
from trtrnn.cell.pytorch.stand_ins import isolated
from trtrnn.cell.pytorch.tracing import Gradients, Trace
from trtrnn.ops.arguments import cast
from trtrnn.ops.launcher import is_gpu
from trtrnn.ops.scan_pass import Pass, apart, copied_apart, joined


class ScanKernel:
    """Runs a traced step over time.

    Its inputs are the sequences and masks as (time, batch, width), the initial states as (batch,
    width), those again if there are resets, and the tensors that the step closes over. Its results
    are the outputs and the final states, which are as flat.
    """

    def __init__(self, compiled: Compiled) -> None:
        trace = compiled.trace
        signature, gradients = trace.signature, trace.gradients
        self.outputs, self.output_structure = trace.outputs, trace.output_structure
        self.final_types = trace.final_types
        sources = trace.sources
        self.program = program = trace.program
        self._exporting = signature.exporting
        self._states = [sources.index(state) for state in program.states]
        values = [(i, each) for i, each in enumerate(sources) if isinstance(each, Value)]
        self._values = [(i, value) for i, value in values if value not in program.states]
        self._first_closed_over = len(sources) - len(trace.closure.inputs)
        self._shared = [i for i, each in enumerate(sources) if isinstance(each, fx.Node)]

        hoists = bool(gradients) or (is_gpu(signature.device) and not signature.exporting)
        with isolated(training=False, autocast=None):
            forward = gradients.passes.forward if gradients else program
            self._forward = Pass(forward, trace, _kernel_type(trace), hoists=hoists)
            self.backward = _Backward(trace, gradients, self._forward.dtype) if gradients else None

    def __call__(self, inputs: Sequence[Tensor], reverse: bool) -> Sequence[Tensor]:
        if self.backward:
            return _apply(self, reverse, *inputs)
        return self.forward(inputs, reverse)[0]

    def forward(self, inputs: Sequence[Tensor], reverse: bool) -> tuple[list[Tensor], Tensors]:
        known, shared = self.operands(inputs)
        run = self._forward.emit if self._exporting else self._forward
        with torch._C._DisableAutocast():
            states = cast(joined([inputs[i] for i in self._states]), self._forward.state_type)
            final = run(known, shared, states, reverse)
        # These are copies because truncated backpropagation detaches in place, which views refuse.
        finals = (apart if self._exporting else copied_apart)(final, self.program.states)
        return [*map(known.__getitem__, self.program.outputs), *finals], known

    def operands(self, inputs: Sequence[Tensor]) -> tuple[Tensors, list[Tensor]]:
        """Return the inputs that are values of the program, and those that all rows share."""
        known: Tensors = {
            value: inputs[i] if i < self._first_closed_over else inputs[i].reshape(-1, value.width)
            for i, value in self._values
        }
        return known, [inputs[i] for i in self._shared]


def _kernel_type(trace: Trace) -> torch.dtype:
    """Return the type of the kernel's sequences and matrices. Saved states must not be rounded."""
    signature = trace.signature
    types = {leaf.dtype for leaf in (*signature.sequences, *trace.outputs)} - {torch.bool}
    types |= {trace.lowering.matrices[m].meta["val"].dtype for m in trace.program.matrices}
    if torch.float64 in {*types, *trace.final_types}:
        return torch.float64
    is_narrow = types in ({torch.float16}, {torch.bfloat16})
    return types.pop() if is_narrow and not trace.gradients else torch.float32


class _Backward:
    def __init__(self, trace: Trace, gradients: Gradients, dtype: torch.dtype) -> None:
        f, forward, program = trace.lowering, trace.program, gradients.passes.backward
        self._pass = Pass(program, trace, dtype, hoists=True)
        self._cotangents, self._sums = gradients.cotangents, gradients.passes.sums
        given = {*gradients.cotangents, *forward.sequences}
        self.saved = [value for value in program.sequences if value not in given]
        self._private = [value for value in self.saved if value not in forward.outputs]
        self._state_count = len(forward.states)
        self._totals = [(total, node.meta["val"].dtype) for node, total in f.totals.items()]
        self._finish = f.weights.function(
            [*trace.closure.shared_inputs, *f.totals],
            list(gradients.of_weights.values()),
            trace.signature.device,
        )
        position = trace.sources.index
        self._of_weights = list(map(position, gradients.of_weights))
        self._of_sequences = [(position(x), d) for x, d in gradients.of_sequences.items()]
        self._of_rows = [
            (position(x), d, isinstance(x, Value)) for x, d in gradients.of_rows.items()
        ]
        self._of_states = list(map(position, forward.states))

    def __call__(
        self,
        known: Tensors,
        shared: Sequence[Tensor],
        shapes: Sequence[torch.Size],
        cotangents: Sequence[Tensor],
        reverse: bool,
    ) -> dict[int, Tensor]:
        """Return the gradients, by the positions of their inputs."""
        count, program, dtype = self._state_count, self._pass.program, self._pass.state_type
        known.update(zip(self._cotangents, cotangents[:-count], strict=True))
        states = [cast(d, dtype) for d in cotangents[-count:]]
        if self._sums:
            width = sum(value.width for value in self._sums)
            states.append(states[0].new_zeros(states[0].shape[0], width))
        is_last_use = not torch._C._autograd._get_current_graph_task_keep_graph()
        spare = self._private if is_last_use else ()
        finals = apart(
            self._pass(known, shared, joined(states), not reverse, spare), program.states
        )
        sums = dict(zip(self._sums, finals[count:], strict=True))

        def over_time(value: Value) -> Tensor:
            return sums[value] if value in sums else known[value].sum(0)

        totals = [
            cast(_outer(t, known, d) if isinstance(t, OuterTotal) else _sum(t, over_time), d)
            for t, d in self._totals
        ]
        found = dict(zip(self._of_weights, self._finish(*shared, *totals), strict=True))
        found.update(zip(self._of_states, finals, strict=False))
        found.update((i, known[value]) for i, value in self._of_sequences)
        for i, value, has_rows in self._of_rows:
            found[i] = (over_time(value).clone() if has_rows else over_time(value).sum(0)).view(
                shapes[i]
            )
        return found


def _sum(total: Total, over_time: Any) -> Tensor:
    result: Tensor = over_time(total.value).sum(0).view(total.shape)
    return result


def _outer(total: OuterTotal, known: Tensors, dtype: torch.dtype) -> Tensor:
    *blocks, rows, columns = total.shape
    left = cast(known[total.left], dtype).reshape(-1, *blocks, rows)
    right = cast(known[total.right], dtype).reshape(-1, *blocks, columns)
    return left.movedim(0, -1) @ right.movedim(0, -2)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: ScanKernel, reverse: bool, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, known = kernel.forward(inputs, reverse)
        assert kernel.backward is not None
        ctx.kernel, ctx.reverse, ctx.count = kernel, reverse, len(inputs)
        ctx.save_for_backward(*inputs, *map(known.__getitem__, kernel.backward.saved))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("scan: gradients of gradients (create_graph=True) are not supported")
        kernel, tensors = ctx.kernel, ctx.saved_tensors
        inputs = tensors[: ctx.count]
        known, shared = kernel.operands(inputs)
        known.update(zip(kernel.backward.saved, tensors[ctx.count :], strict=True))
        with torch._C._DisableAutocast():
            found = kernel.backward(
                known, shared, [x.shape for x in inputs], cotangents, ctx.reverse
            )
        return None, None, *map(found.get, range(ctx.count))


# This skips the Python that prepares a call for torch.func, which `scan` has already refused.
_apply: Callable[..., Sequence[Tensor]] = super(torch.autograd.Function, _Scan).apply
