"""Running one program over whole sequences: its loop on the kernels, and the rest in PyTorch."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from trtrnn.cell.encoding import encode
from trtrnn.cell.hoisting import Phases, loop_of, phases
from trtrnn.cell.program import Matrix, Program, Value
from trtrnn.cell.pytorch.evaluation import Tensors, evaluate
from trtrnn.cell.pytorch.tracing import Trace
from trtrnn.native import core
from trtrnn.ops.arguments import cast, state_type
from trtrnn.ops.dispatch import define, is_unobserved
from trtrnn.ops.launcher import launch_unchecked
from trtrnn.ops.onnx_nodes import emit_node

_OP = core().ops["CellSequences"]
_dispatch = define(_OP)
# The op has this many ports for each kind of tensor. The last takes all that remain, joined.
_SLOTS = len(_OP.outputs) - 1


class _Words(tuple[int, ...]):
    """A program that caches find by its identity, since hashing a long one would slow each call."""

    __hash__, __eq__ = object.__hash__, object.__eq__


class Pass:
    """A program with all that it needs to run, apart from the tensors of a call.

    Without `hoists` the kernels run all of it. On the CPU they then hoist the products themselves,
    a few steps at a time, so that memory does not grow with the length.
    """

    def __init__(self, program: Program, trace: Trace, dtype: torch.dtype, *, hoists: bool) -> None:
        self.dtype, self.state_type, self._hoists = dtype, state_type(dtype), hoists
        self._device, f = trace.signature.device, trace.lowering
        constants = [value for value in program.constants if value in f.constants]
        self._shared = {*constants} - f.row_constants
        self._operands: list[Value | Matrix] = [*constants, *program.matrices]
        nodes = [f.constants[value] for value in constants]
        nodes = [
            self._flat(node, self.state_type) if value in self._shared else node
            for value, node in zip(constants, nodes, strict=True)
        ]
        nodes += [self._flat(f.matrices[matrix], None) for matrix in program.matrices]
        self._compute_operands = f.weights.function(
            trace.closure.shared_inputs, nodes, self._device
        )
        self._nothing = torch.empty(0, dtype=dtype, device=self._device)
        self._set_program(program)

    def of(self, program: Program) -> "Pass":
        """Return the pass of another program that has the same constants and matrices."""
        other = copy.copy(self)
        other._set_program(program)
        return other

    def _set_program(self, program: Program) -> None:
        self.program = program
        self._loop = loop = loop_of(program) if self._hoists else program
        self._phases = phases(program) if self._hoists else Phases([], [], [])
        self._words = _Words(encode(loop))
        _OP.rules((self._words, 0))  # This checks the limits.
        self._has_row_constants = not self._shared.issuperset(loop.constants)
        later = {*program.outputs, *(v for each in self._phases.after for v in each.operands)}
        self._last_read_in_loop = [v for v in loop.sequences[: _SLOTS - 1] if v not in later]

    def _flat(self, node: fx.Node, dtype: torch.dtype | None) -> fx.Node:
        example, graph = node.meta["val"], node.graph
        if example.dim() != 1:
            node = graph.call_method("flatten", (node,))
        # PyTorch lets a scalar on the CPU meet tensors on any device.
        if dtype and (example.dtype != dtype or example.dim() == 0):
            node = graph.call_method("to", (node, self._device, dtype))
        return node

    def __call__(
        self,
        known: Tensors,
        closed_over: Sequence[Tensor],
        states: Tensor,
        reverse: bool,
        spare: Collection[Value] = (),
    ) -> Tensor:
        """Add the program's outputs to `known`, and return the final states, joined as `states`.

        `known` has the sequences and each row's constants. Those in `spare` may be overwritten.
        """
        loop, (before, _, after), dtype = self._loop, self._phases, self.dtype
        leading = known[self.program.sequences[0]].shape[:2]
        known.update(zip(self._operands, self._compute_operands(*closed_over), strict=True))
        if before:
            self._evaluate(before, known, leading)
        inputs = [
            *_in_slots([cast(known[value], dtype) for value in loop.sequences]),
            *_in_slots([cast(known[matrix], dtype) for matrix in loop.matrices]),
            self._constants(known, leading[1]),
            states,
        ]
        if is_unobserved(inputs) and not states.is_meta:
            buffers = self._buffers(inputs, [*spare, *before]) if spare or before else {}
            buffers.update(dict.fromkeys(range(len(loop.outputs), _SLOTS), self._nothing))
            *outputs, final = launch_unchecked(_OP.name, inputs, (self._words, reverse), buffers)
        else:
            *outputs, final = _dispatch(*inputs, self._words, int(reverse))
        if len(loop.outputs) > _SLOTS:
            outputs[-1:] = copied_apart(outputs[-1], loop.outputs[_SLOTS - 1 :])
        known.update(zip(loop.outputs, outputs, strict=False))
        if after:
            self._evaluate(after, known, leading)
        return final

    def emit(
        self, known: Tensors, closed_over: Sequence[Tensor], states: Tensor, reverse: bool
    ) -> Tensor:
        """Do what a call does, by adding one node to the graph that is being exported."""
        program, dtype = self.program, self.dtype
        known.update(zip(self._operands, self._compute_operands(*closed_over), strict=True))
        x = joined([cast(known[value], dtype) for value in program.sequences])
        weights = [cast(known[matrix], dtype) for matrix in program.matrices]
        inputs = x, joined(weights) if weights else None, self._constants(known, x.shape[1]), states
        y, final = emit_node("CellRecurrence", inputs, (self._words, int(reverse)))
        known.update(zip(program.outputs, apart(y, program.outputs), strict=True))
        return final

    def _evaluate(self, values: Sequence[Value], known: Tensors, leading: torch.Size) -> None:
        evaluate(values, known, self.state_type, self._device)
        for value in values:
            if known[value].dim() < 3:  # It depends on constants alone.
                known[value] = known[value].expand(*leading, value.width)

    def _constants(self, known: Tensors, batch: Any) -> Tensor | None:
        parts = [known[value] for value in self._loop.constants]
        if self._has_row_constants:
            return joined([cast(part, self.state_type).expand(batch, -1) for part in parts])
        return joined(parts)[None] if parts else None

    def _buffers(self, inputs: Sequence[Any], spare: Collection[Value]) -> dict[int, Tensor]:
        """Choose inputs for outputs to overwrite, by the outputs' slots, which saves memory."""
        loop, buffers = self._loop, {}
        free = [inputs[loop.sequences.index(v)] for v in self._last_read_in_loop if v in spare]
        for slot, value in enumerate(loop.outputs[: _SLOTS - 1]):
            fits = (
                i for i, x in enumerate(free) if x.shape[2] == value.width and x.is_contiguous()
            )
            if value not in loop.states and (index := next(fits, None)) is not None:
                buffers[slot] = free.pop(index)
        return buffers


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), -1)


def apart(tensor: Tensor, values: Sequence[Value]) -> Sequence[Tensor]:
    """Undo `joined`, given the values that the tensor holds."""
    return [tensor] if len(values) == 1 else tensor.split_with_sizes([v.width for v in values], -1)


def copied_apart(tensor: Tensor, values: Sequence[Value]) -> Sequence[Tensor]:
    """Do what `apart` does, and return no views."""
    split: Any = torch.split_with_sizes_copy  # Its annotation says that it returns nothing.
    return [tensor] if len(values) == 1 else split(tensor, [value.width for value in values], -1)


def _in_slots(tensors: list[Tensor]) -> Sequence[Tensor | None]:
    if len(tensors) > _SLOTS:
        return [*tensors[: _SLOTS - 1], joined(tensors[_SLOTS - 1 :])]
    return [*tensors, *[None] * (_SLOTS - len(tensors))]
