"""Dividing a step and its gradients into a program for the forward pass and one for the backward.

The forward pass saves the states and the results of products. The backward pass computes all else
again, which takes less time than writing and reading it would.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from trtrnn.cell.hoisting import phases
from trtrnn.cell.program import Op, Program, Value, instruction


class Training(NamedTuple):
    forward: Program
    """Its outputs are the step's, followed by those that only the backward pass reads."""
    backward: Program
    sums: dict[Value, Value]
    """These extra states of the backward pass start at 0, and each sums its key over time."""


def plan_training(forward: Program, gradients: Program, totals: Sequence[Value]) -> Training:
    """Return the two passes.

    `gradients` is the backward step, which may read any value of the forward step. `totals` are
    values of it whose sums over time are wanted. Those that get no state become outputs.
    """
    joint = dataclasses.replace(gradients, outputs=(*gradients.outputs, *totals))
    candidates = (*forward.sequences, *forward.states, *_worth_saving(forward, joint))
    joint = dataclasses.replace(joint, sequences=(*gradients.sequences, *candidates))
    hoisted = set(phases(joint).after)
    sums = {total: Value(Op.INPUT, total.width) for total in totals if total not in hoisted}
    added = [instruction(Op.ADD, state.whole(), total.whole()) for total, state in sums.items()]
    backward = dataclasses.replace(
        joint,
        states=(*gradients.states, *sums.values()),
        next_states=(*gradients.next_states, *added),
        outputs=(*gradients.outputs, *(total for total in totals if total in hoisted)),
    ).pruned()
    known = {*gradients.sequences, *forward.sequences, *forward.outputs}
    saved = [value for value in backward.sequences if value not in known]
    return Training(
        dataclasses.replace(forward, outputs=(*forward.outputs, *saved)), backward, sums
    )


def _worth_saving(forward: Program, gradients: Program) -> list[Value]:
    """Return each product's result, or the last of the values that merely follow from it.

    For `x @ W + h @ U + b` that is the sum, which is half the size of the two products.
    """
    own = set(forward.instructions)
    readers = collections.defaultdict(set)
    for value in {*own, *gradients.instructions}:
        for operand in value.operands:
            readers[operand].add(value)

    def last(value: Value) -> Value:
        while len(readers[value]) == 1 and value not in gradients.outputs:
            [reader] = readers[value]
            if reader not in own or not reader.op.is_elementwise or reader.width != value.width:
                break
            value = reader
        return value

    return list(dict.fromkeys(last(value) for value in forward.instructions if value.matrix))
