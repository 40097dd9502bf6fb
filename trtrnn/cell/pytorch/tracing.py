"""One trace of a step, and of its gradients, at one batch size."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import _engine_run_backward

from trtrnn.cell.errors import DependsOnBatch, MixesRows, Refusal
from trtrnn.cell.program import Op, Program, Value
from trtrnn.cell.pytorch.lowering import Lowering, OuterTotal, Total
from trtrnn.cell.pytorch.recorder import Recorder
from trtrnn.cell.pytorch.signature import Leaf, Signature, flatten
from trtrnn.cell.pytorch.stand_ins import StandIns
from trtrnn.cell.pytorch.user_code import Calls
from trtrnn.cell.training import Training, plan_training

Step = Callable[[Any, Any], tuple[Any, Any]]


@dataclass
class Gradients:
    """The backward pass of a step, and where each input's gradient comes from."""

    passes: Training
    cotangents: tuple[Value, ...]
    """The gradients of the step's outputs, which the backward pass reads as sequences."""
    of_sequences: dict[Value, Value] = field(default_factory=dict)
    of_rows: dict[Value | fx.Node, Value] = field(default_factory=dict)
    """These are summed over time, for the constants that each row has."""
    of_weights: dict[fx.Node, fx.Node] = field(default_factory=dict)
    """These follow from the totals, by the operators of `Weights`."""


class Trace:
    """Runs a step once. Its members say what the step was, and stay readable if `run` fails."""

    def __init__(
        self, signature: Signature, batch: int, per_row: Collection[int], *, is_only_batch: bool
    ) -> None:
        self.signature, self.calls = signature, Calls()
        self.lowering = Lowering(
            batch, is_only_batch=is_only_batch, transposes=not signature.exporting
        )
        self.recorder = Recorder(self.lowering)
        self.closure = StandIns(self.recorder, per_row, signature)
        self.gradients: Gradients | None = None

    def run(self, step: Step) -> None:
        signature, f = self.signature, self.lowering
        masks = [Leaf((), torch.bool)] * (signature.has_padding + signature.has_resets)
        frames, sequences = self._inputs([*signature.sequences, *masks])
        # A state has a gradient even if the initial one has none.
        old, states = self._inputs(
            [leaf._replace(requires_grad=leaf.dtype.is_floating_point) for leaf in signature.states]
        )
        initial, self.initial_states = self._inputs(signature.states * signature.has_resets)
        self.closure.states.update(states)
        with self._recording():
            new, outputs = self._masked_step(step, frames, old, initial)
        self.final_types = [state.dtype for state in new]
        self.outputs = [Leaf(tuple(y.shape[1:]), y.dtype) for y in outputs]
        next_states, results = self._values_of(new), self._values_of(outputs)
        self.program = Program(
            sequences,
            states,
            self._constants(),
            tuple(f.matrices),
            next_states,
            results or (f.values.number(0),),
        ).pruned()
        self._given = [*sequences, *states, *self.initial_states]
        tensors = (*frames, *old, *initial, *self.closure.stand_ins)
        self.source_types = [tensor.dtype for tensor in tensors]
        wanted: tuple[Leaf | Tensor, ...] = (
            *signature.sequences,
            *signature.states,
            *self.closure.stand_ins,
        )
        if signature.training and any(each.requires_grad for each in wanted):
            self._differentiate(dict(zip(self.sources, tensors, strict=True)), new, outputs)

    @property
    def sources(self) -> list[Value | fx.Node]:
        """What the sequences, the states, the reset states and the step's own tensors became."""
        return [*self._given, *self.closure.inputs]

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        with self.closure.replacing(), self.calls.watching():
            yield

    def _inputs(self, leaves: Sequence[Leaf]) -> tuple[list[Tensor], tuple[Value, ...]]:
        pairs = [self.closure.row_input(*leaf) for leaf in leaves]
        return [tensor for tensor, _ in pairs], tuple(value for _, value in pairs)

    def _constants(self) -> tuple[Value, ...]:
        closed_over = [each for each in self.closure.inputs if isinstance(each, Value)]
        return *self.lowering.constants, *self.initial_states, *closed_over

    def _values_of(self, tensors: Sequence[Tensor]) -> tuple[Value, ...]:
        return tuple(self.lowering.value_of(self.lowering.elements(tensor)) for tensor in tensors)

    def _masked_step(
        self, step: Step, frames: list[Tensor], old: list[Tensor], initial: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Run the step between the selections that padding and resets need."""
        count, states = len(self.signature.sequences), old
        xs, masks = frames[:count], frames[count:]
        if self.signature.has_resets:
            states = [_where(masks[-1], *pair) for pair in zip(initial, old, strict=True)]
        if self.signature.has_padding:
            # These change no value. They keep the NaN of a padded step out of the gradients.
            states, xs = ([_where(masks[0], t.detach(), t) for t in ts] for ts in (states, xs))
        new, outputs = self._checked_step(step, states, xs)
        if self.signature.has_padding:
            new = [_where(masks[0], a.to(b.dtype), b) for a, b in zip(old, new, strict=True)]
            outputs = [_where(masks[0], y.new_zeros(()), y) for y in outputs]
        return new, outputs

    def _checked_step(
        self, step: Step, states: list[Tensor], xs: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        structure = self.signature.state_structure
        # The step gets copies, which it may change in place.
        result = step(
            structure.nest([state.clone() for state in states]),
            self.signature.sequence_structure.nest([x.clone() for x in xs]),
        )
        self.recorder.raise_deferred()
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise Refusal(f"must return a pair (state, output), and returns {_kind(result)}")
        if (new := structure.tensors_of(result[0])) is None:
            raise Refusal(f"returns a state that is not nested as init is: {_kind(result[0])}")
        ys, self.output_structure = flatten(result[1], "the step's output")
        # A tensor from outside may be returned as it is, and this replaces it.
        new, outputs = ([t.view_as(t) for t in group] for group in (new, ys))
        for number, (before, after) in enumerate(zip(states, new, strict=False)):
            self._check_state(number, before, after)
        for y in outputs:
            if y.shape[:1] != (self.lowering.batch,) or y.numel() == 0:
                raise DependsOnBatch(
                    f"returns an output of shape {self._shape(y)}, not (batch, ...)"
                )
        return new or states, outputs

    def _check_state(self, number: int, before: Tensor, after: Tensor) -> None:
        name = f"state {number}" if len(self.signature.states) > 1 else "the state"
        if before.shape != after.shape:
            shapes = f"{self._shape(before)} to {self._shape(after)}"
            raise DependsOnBatch(f"changes the shape of {name} from {shapes}")
        may_differ = self.signature.autocast and before.is_floating_point()
        if before.dtype != after.dtype and not may_differ:
            raise Refusal(f"changes the type of {name} from {before.dtype} to {after.dtype}")

    def _shape(self, tensor: Tensor) -> str:
        sizes = list(map(str, tensor.shape))
        if tensor.shape[:1] == (self.lowering.batch,):
            sizes[0] = "batch"
        return f"({', '.join(sizes)})"

    def _differentiate(
        self, sources: dict[Value | fx.Node, Tensor], new: list[Tensor], outputs: list[Tensor]
    ) -> None:
        f, forward = self.lowering, self.program
        f.is_backward, f.values.instruction_count = True, 0
        d_new, d_states = self._inputs([Leaf(tuple(t.shape[1:]), t.dtype) for t in new])
        d_outputs, cotangents = self._inputs(self.outputs or [Leaf((), torch.float32)])
        ends = [(t, d) for t, d in zip(new + outputs, d_new + d_outputs) if t.requires_grad]  # noqa: B905
        sources = {key: tensor for key, tensor in sources.items() if tensor.requires_grad}
        found: dict[Value | fx.Node, Tensor] = {}
        if ends and sources:
            (tensors, seeds), inputs = zip(*ends, strict=True), tuple(sources.values())
            # torch.autograd.grad would leave the mode that a user's backward function needs.
            with torch.autocast("cpu", enabled=False), self._recording():
                results = _engine_run_backward(
                    tensors,
                    seeds,
                    False,
                    False,
                    inputs,
                    allow_unreachable=True,
                    accumulate_grad=False,
                )
            self.recorder.raise_deferred()
            found = {key: d for key, d in zip(sources, results, strict=True) if d is not None}

        of_sequences = {
            x: self._values_of([found.pop(x)])[0] for x in forward.sequences if x in found
        }
        next_states = self._values_of(
            [found.pop(s, torch.zeros(f.batch, s.width)) for s in forward.states]
        )
        of_rows, of_weights = {}, {}
        for source, gradient in found.items():
            if isinstance(source, fx.Node) and not f.has_rows(gradient):
                of_weights[source] = f.weights.node_of(gradient)
            elif isinstance(source, fx.Node) and f.batch > 1:
                raise MixesRows
            else:
                of_rows[source] = self._unpadded(f.value_of(f.elements(gradient)))
        for node, total in f.totals.items():
            fields: list[Any] = [*map(self._unpadded, total[:-1]), total.shape]
            f.totals[node] = type(total)(*fields)
        self._check_linear(list(of_weights.values()))
        totals = [*of_rows.values(), *(t.value for t in f.totals.values() if isinstance(t, Total))]
        factors = [v for t in f.totals.values() if isinstance(t, OuterTotal) for v in t[:2]]
        step = Program(
            cotangents,
            d_states,
            self._constants(),
            tuple(f.matrices),
            next_states,
            tuple(dict.fromkeys((*of_sequences.values(), *factors))),
        )
        passes = plan_training(forward, step, list(dict.fromkeys(totals)))
        self.gradients = Gradients(passes, cotangents, of_sequences, of_rows, of_weights)

    def _unpadded(self, value: Value) -> Value:
        """Return a term of a sum over time, as 0 where the row is padded."""
        if not self.signature.has_padding:
            return value
        f, padding = self.lowering, self._given[len(self.signature.sequences)]
        return f.shared_value_of(f(Op.WHERE, f.shared(padding), 0, f.shared(value)))

    def _check_linear(self, gradients: list[fx.Node]) -> None:
        """Refuse what must happen to each step's gradient of a weight, and not to their sum."""
        f, shared = self.lowering, self.closure.shared_inputs
        targets = (n.target for n in f.weights.needed_for(gradients) if n.op == "call_function")
        if all(getattr(target, "is_view", False) for target in targets):
            return
        finish = f.weights.function([*shared, *f.totals], gradients, torch.device("cpu"))
        weights, random = [node.meta["val"].detach() for node in shared], torch.Generator()
        totals = [
            torch.empty_like(n.meta["val"]).uniform_(-1, 1, generator=random) for n in f.totals
        ]
        # A power of two scales a linear function with no rounding, unless it leaves a type's range.
        small, large = (finish(*weights, *(scale * t for t in totals)) for scale in (1, -64))
        if any(
            ((64 * a + b).abs() > 1e-3 + b.abs() / 64).any()
            for a, b in zip(small, large, strict=True)
        ):
            raise Refusal(
                "changes a weight's gradient at each step in a way that is not linear, such as "
                "clipping it. Apply that function to the weight before the scan"
            )


def _where(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(mask.view(-1, *[1] * (other.dim() - 1)), chosen, other)


def _kind(result: object) -> str:
    count = f" of {len(result)}" if isinstance(result, tuple | list | dict) else ""
    return f"a {type(result).__name__}{count}"
