"""Running a step's calls on all steps at once, where there is a rule for that.

A rule takes the call's function and arguments, in which each `Sequence` is (time, *frame).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from trtrnn.loops.graph import Call, decoded
from trtrnn.loops.operators import is_elementwise
from trtrnn.ops.layer_calls import run_elman, run_gru, run_lstm

CELLS = frozenset(["lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"])
# These treat the axes of their first argument alike, or all but its last.
_ANY_RANK = {"embedding", "one_hot", "linear"}
# These treat the rows of a batch alike. Each has the rank that a batch must have.
_BATCHED = {
    f"{name}{axes}d": axes + 2
    for name in ("conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_avg_pool")
    for axes in (1, 2, 3)
}
NOT_IN_PROGRAMS = frozenset(["embedding", "one_hot", *_BATCHED])


class Sequence(NamedTuple):
    steps: Tensor


def has_rule(call: Call, varying: set[int], ranks: tuple[int, ...]) -> bool:
    if call.changed or call.drops_gradient or len(call.results) != 1:
        return False
    name, (_, ((_, args), _)) = call.name, call.arguments
    if is_elementwise(name):
        return True
    first = call.operands[0] if args and args[0][0] is Tensor else None
    if first not in varying or not varying.isdisjoint(call.operands[1:]):
        return False
    if name in ("unsqueeze", "squeeze"):
        return len(args) == 2 and args[1][0] is int
    if name == "__getitem__":
        return len(call.operands) == 1 and "list" not in str(args[1])
    return name in _ANY_RANK or _BATCHED.get(name) == ranks[call.operands[0]]


def run(
    call: Call, value: Callable[[int], Tensor | Sequence], numbers: list[Any], rank: int
) -> Any:
    """Return the call's result at all steps. At one step it has this rank."""
    name, function = call.name, call.function
    if is_elementwise(name):
        args, kwargs = decoded(
            call.arguments, lambda number: _aligned(value(number), rank), numbers
        )
        return function(*args, **kwargs)
    ((steps,), *rest), kwargs = decoded(call.arguments, value, numbers)
    if name in ("unsqueeze", "squeeze"):
        rest = [rest[0] + (rest[0] >= 0)]
    elif name == "__getitem__":
        rest = [(slice(None), *(rest[0] if isinstance(rest[0], tuple) else rest))]
    if name in _BATCHED:
        rows = function(steps.flatten(0, 1), *rest, **kwargs)
        return rows.reshape(*steps.shape[:2], *rows.shape[1:])
    return function(steps, *rest, **kwargs)


def _aligned(operand: Tensor | Sequence, rank: int) -> Tensor:
    if not isinstance(operand, Sequence):
        return operand
    missing = rank + 1 - operand.steps.dim()
    return operand.steps[:, *[None] * missing] if missing > 0 else operand.steps


def run_cell(
    call: Call, value: Callable[[int], Any], is_reverse: bool
) -> tuple[Tensor, list[Tensor]]:
    """Run one of torch.nn's cells as a layer. Return h at all steps, and the final states."""
    ((x,), hx, weight_ih, weight_hh, *biases), _ = decoded(call.arguments, value, ())
    states = [state[None] for state in (hx if call.name == "lstm_cell" else [hx])]
    weights = weight_ih, weight_hh, *(*biases, None, None)[:2]
    direction = "reverse" if is_reverse else "forward"
    y, *finals = run_layer(call.name.removesuffix("_cell"), direction, x, *weights, *states)
    return y, [final[0] for final in finals]


def run_layer(kind: str, direction: Any, x: Tensor, weight_ih: Any, *rest: Any) -> Any:
    """Run a built-in layer."""
    hidden, gates = rest[0].shape[1], linear(x, weight_ih)
    if kind == "lstm":
        return run_lstm("LSTMCell", hidden, 0, gates, *rest, direction=direction)
    if kind == "gru":
        return run_gru("GRUCell", hidden, True, gates, *rest, direction=direction)
    activation: Any = kind.removeprefix("rnn_")
    return run_elman("RNNCell", hidden, activation, gates, *rest, direction=direction)


def state_operands(call: Call) -> tuple[int, ...]:
    return call.operands[1 : 3 if call.function is torch.lstm_cell else 2]
