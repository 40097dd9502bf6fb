"""A compiled step as a differentiable function of flat tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from trtrnn.cell.program import Value
from trtrnn.cell.pytorch.compiling import Compiled
from trtrnn.cell.pytorch.evaluation import Tensors
from trtrnn.cell.pytorch.stand_ins import isolated
from trtrnn.cell.pytorch.tracing import Trace
from trtrnn.ops.arguments import cast
from trtrnn.ops.launcher import is_gpu
from trtrnn.ops.scan_backward import Backward
from trtrnn.ops.scan_pass import Pass, apart, copied_apart, joined
from trtrnn.ops.tracers import has_values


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

        # The kernels write each distinct output once, and none that is an input.
        self._outputs = [
            (value, value in program.inputs or value in program.outputs[:i])
            for i, value in enumerate(program.outputs)
        ]
        hoists = bool(gradients) or (is_gpu(signature.device) and not signature.exporting)
        with isolated(training=False, autocast=None):
            forward = gradients.passes.forward if gradients else program
            self._forward = Pass(forward, trace, _kernel_type(trace), hoists=hoists)
            self.backward = Backward(trace, gradients, self._forward.dtype) if gradients else None

        self._integers = [
            i
            for i, _ in values
            if trace.source_types[i] in (torch.int32, torch.int64)
            if self._forward.state_type is torch.float32
        ]

    def __call__(self, inputs: Sequence[Tensor], reverse: bool) -> Sequence[Tensor]:
        for i in self._integers:
            _check_exact(inputs[i])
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
        ys = [known[value].clone() if is_copy else known[value] for value, is_copy in self._outputs]
        return [*ys, *finals], known

    def operands(self, inputs: Sequence[Tensor]) -> tuple[Tensors, list[Tensor]]:
        """Return the inputs that are values of the program, and those that all rows share."""
        known: Tensors = {
            value: inputs[i] if i < self._first_closed_over else inputs[i].reshape(-1, value.width)
            for i, value in self._values
        }
        return known, [inputs[i] for i in self._shared]


def _check_exact(integers: Tensor) -> None:
    if has_values(integers) and integers.numel() and (size := int(integers.abs().max())) > 1 << 24:
        raise ValueError(
            f"scan: the step computes in float32, which cannot hold the integer {size}. Subtract "
            "an offset before the scan, or pass the tensor as float64."
        )


def _kernel_type(trace: Trace) -> torch.dtype:
    """Return the type of the kernel's sequences and matrices. Saved states must not be rounded."""
    signature = trace.signature
    types = {leaf.dtype for leaf in (*signature.sequences, *trace.outputs)} - {torch.bool}
    types |= {trace.lowering.matrices[m].meta["val"].dtype for m in trace.program.matrices}
    if torch.float64 in {*types, *trace.final_types}:
        return torch.float64
    is_narrow = types in ({torch.float16}, {torch.bfloat16})
    return types.pop() if is_narrow and not trace.gradients else torch.float32


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: ScanKernel, reverse: bool, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, known = kernel.forward(inputs, reverse)
        assert kernel.backward is not None
        ctx.kernel, ctx.reverse, ctx.count = kernel, reverse, len(inputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *map(known.__getitem__, kernel.backward.saved))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("scan: gradients of gradients (create_graph=True) are not supported")
        kernel, tensors = ctx.kernel, ctx.saved_tensors
        inputs = tensors[: ctx.count]
        known, shared = kernel.operands(inputs)
        known.update(zip(kernel.backward.saved, tensors[ctx.count :], strict=True))
        with torch._C._DisableAutocast():
            found = kernel.backward(known, shared, inputs, cotangents, ctx.reverse)
        return None, None, *map(found.get, range(ctx.count))


# This skips the Python that prepares a call for torch.func, which `scan` has already refused.
_apply: Callable[..., Sequence[Tensor]] = super(torch.autograd.Function, _Scan).apply
