"""Choosing the axis that serves a step as its batch, and checking that its program would pay."""

import math
from collections.abc import Callable
from typing import TypeVar

from trtrnn.cell.errors import Refusal
from trtrnn.cell.program import Op, Program
from trtrnn.export.graph.lifting.lowering import Lowering
from trtrnn.export.graph.lifting.scope import Scope
from trtrnn.export.graph.lifting.shapes import Dims
from trtrnn.export.graph.lifting.tensors import UsesBatchSize

T = TypeVar("T")

# Equal programs from these two batch sizes serve every size. Other axes seldom have them.
# Where one seems to, the next pair is tried.
_PROBES, _OTHER_PROBES = (7, 11), (13, 17)
# Each instruction takes some time for each row, so narrower rows are better run as a single one.
_NARROWEST_ROW = 16
# Threads share a program's work by rows, so a larger state that mixes them is better left alone.
_WIDEST_SINGLE_ROW = 4096
# A program transposes one element at a time. ONNX Runtime is faster where a row has more such
# elements than this, and they are more than this share of the step's work.
_MOST_TRANSPOSED, _LARGEST_TRANSPOSED_SHARE = 512, 0.25
# This many multiplications of a product take as long as an element of another instruction.
_PRODUCT_RATE = 16


def lower(scope: Scope, state: Dims, trace: Callable[[Lowering], T]) -> tuple[Lowering, T]:
    """Lower a step with `trace`, which must call `finish`. `state` is the shape of any state."""

    def traced(batch: int, *, is_dynamic: bool) -> tuple[Lowering, T]:
        result = trace(f := Lowering(scope, batch, is_dynamic=is_dynamic))
        if _mostly_transposes(f.program):
            raise Refusal("would be slower as a node, since much of its work is to transpose")
        return f, result

    def for_any_batch(probes: tuple[int, int]) -> tuple[Lowering, T]:
        (f, result), (other, again) = (traced(batch, is_dynamic=True) for batch in probes)
        if (f.signature(), result) != (other.signature(), again):
            raise UsesBatchSize
        if f.squeezes_batch and other.squeezes_batch and not keeps_ranks(f):
            raise Refusal("has a Squeeze with no axes, which would drop a batch of 1")
        f.find_batch_axes()
        return f, result

    def keeps_ranks(f: Lowering) -> bool:
        try:
            single, _ = traced(1, is_dynamic=True)
        except Refusal:
            return False
        return [x.rank for x in single.outputs] == [x.rank for x in f.outputs]

    sizes = [size for size in state if isinstance(size, int)]
    if len(sizes) < len(state):
        try:
            return for_any_batch(_PROBES)
        except UsesBatchSize:
            return for_any_batch(_OTHER_PROBES)
    # Where all axes are fixed, any that the step does not mix may serve as the batch.
    batch, *rest = [size for size in sizes if size > 1] or [1]
    if math.prod(rest) >= _NARROWEST_ROW:
        try:
            return traced(batch, is_dynamic=False)
        except Refusal:
            if math.prod(sizes) > _WIDEST_SINGLE_ROW:
                raise
    return traced(1, is_dynamic=False)


def _mostly_transposes(program: Program) -> bool:
    views = (view for value in program.instructions if value.op == Op.JOIN for view in value.views)
    transposed = sum(view.size for view in views if view.inner_stride not in (0, 1))
    work = sum(
        value.width * (value.matrix.inputs / _PRODUCT_RATE if value.matrix else 1)
        for value in program.instructions
    )
    return transposed > max(_MOST_TRANSPOSED, _LARGEST_TRANSPOSED_SHARE * work)
