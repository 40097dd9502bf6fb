"""Dropping the part of a backward pass that follows only from results which the loss ignores.

Multiplying by a zero gradient would not do, because a derivative may be infinite.
"""

from collections.abc import Collection

from trtrnn.cell.program import Op, Program, Value, View, instruction

_ZERO = Value(Op.NUMBER, 1)


def zero_values(backward: Program, absent: Collection[Value]) -> set[Value]:
    """Return the values that are always 0, if these sequences are 0 and these states start so."""
    zeros = {*absent, *(v for v in backward.values if v.op == Op.NUMBER and v.number == 0)}
    for value in backward.instructions:
        if _is_zero(value.op, [operand in zeros for operand in value.operands]):
            zeros.add(value)
    updates = zip(backward.states, backward.next_states, strict=True)
    fed = {state for state, new in updates if state in zeros and new not in zeros}
    return zero_values(backward, {*absent} - fed) if fed else zeros


def _is_zero(op: Op, operands: list[bool]) -> bool:
    match op:
        case Op.JOIN | Op.ADD | Op.SUB:
            return all(operands)
        case Op.MUL:
            return any(operands)
        case Op.MUL_ADD:
            return any(operands[:2]) and operands[2]
        case Op.WHERE:
            return all(operands[1:])
    return op in (Op.SUM, Op.PRODUCT, Op.DIV, Op.SIGMOID_GRAD, Op.TANH_GRAD) and operands[0]


def replacements(backward: Program, zeros: Collection[Value]) -> dict[Value, Value]:
    """Return a new instruction for each that changes when the zeros are no longer computed."""
    new: dict[Value, Value] = {}
    for value in backward.instructions:
        views = tuple(view._replace(value=new.get(view.value, view.value)) for view in value.views)
        if value in zeros:
            new[value] = instruction(Op.JOIN, View(_ZERO, 0, 1, value.width, 0, 0))
        elif value.op == Op.MUL_ADD and any(factor in zeros for factor in value.operands[:2]):
            new[value] = instruction(Op.JOIN, views[2])
        elif views != value.views:
            new[value] = instruction(value.op, *views, matrix=value.matrix)
    return new
