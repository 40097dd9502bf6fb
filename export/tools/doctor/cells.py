"""The programs with which `trtrnn doctor` checks the nodes of users' own cells."""

from trtrnn.cell.program import Matrix, Op, Program, Value, View, instruction


def _apply(op: Op, *operands: Value, matrix: Matrix | None = None) -> Value:
    return instruction(op, *(operand.whole() for operand in operands), matrix=matrix)


def _half(value: Value, index: int) -> View:
    return View(value, index * value.width // 2, 1, value.width // 2, 0, 1)


def _spread(scalar: Value, width: int) -> View:
    return View(scalar, 0, 1, width, 0, 0)


def dense_cell(hidden: int) -> Program:
    """Return a gated cell with a reduction, and with a product before, in and after its loop."""
    x, h, c, bias = (Value(Op.INPUT, count * hidden) for count in (1, 1, 1, 2))
    w_x, w_h, w_y = (Matrix(1, hidden, count * hidden) for count in (2, 2, 1))
    from_x = _apply(Op.ADD, _apply(Op.PRODUCT, x, matrix=w_x), bias)
    gates = _apply(Op.ADD, from_x, _apply(Op.PRODUCT, h, matrix=w_h))
    forget, update = instruction(Op.SIGMOID, _half(gates, 0)), instruction(Op.TANH, _half(gates, 1))
    next_c = _apply(Op.MUL_ADD, forget, c, update)
    mean = _apply(Op.DIV, _apply(Op.SUM, next_c), Value(Op.NUMBER, 1, number=hidden))
    next_h = _apply(Op.TANH, instruction(Op.SUB, next_c.whole(), _spread(mean, hidden)))
    y = _apply(Op.PRODUCT, next_h, matrix=w_y)
    return Program((x,), (h, c), (bias,), (w_x, w_h, w_y), (next_h, next_c), (y,))


def elementwise_cell(hidden: int) -> Program:
    """Return a cell whose units are independent, for which a GPU has another schedule."""
    x, h, bias = (Value(Op.INPUT, hidden) for _ in range(3))
    next_h = _apply(Op.MUL_ADD, _apply(Op.SIGMOID, _apply(Op.ADD, x, bias)), h, x)
    return Program((x,), (h,), (bias,), (), (next_h,), (_apply(Op.TANH, next_h),))
