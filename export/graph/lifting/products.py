"""MatMul, Gemm and Einsum, each as a sum over the axes that two tensors have in common."""

import math
import string
from typing import Any

import numpy as np

from trtrnn.cell.builder import Elements
from trtrnn.cell.errors import Refusal
from trtrnn.cell.program import Op
from trtrnn.export.graph.lifting.lowering import Fixed, Lowering, Rows

Tensor = Rows | Fixed

# Without a matrix of weights, a product runs as elementwise instructions. With more terms than
# this for each row, those are slower than ONNX Runtime's product.
_MOST_TERMS = 4096


def matmul(f: Lowering, a: Tensor, b: Tensor) -> Elements:
    ranks = [len(_shape(f, x)) for x in (a, b)]
    stack = string.ascii_uppercase[: max(*ranks, 2) - 2]
    left, right = (stack + "mk")[-ranks[0] :], "k" if ranks[1] == 1 else (stack + "kn")[-ranks[1] :]
    return _contract(f, a, left, b, right, stack + "m" * (ranks[0] > 1) + "n" * (ranks[1] > 1))


def gemm(
    f: Lowering,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    **transposes: int,
) -> Elements:
    left = "km" if transposes.get("transA") else "mk"
    right = "nk" if transposes.get("transB") else "kn"
    product = f(Op.MUL, _contract(f, a, left, b, right, "mn"), alpha)
    return product if c is None or not beta else f(Op.ADD, product, f(Op.MUL, c, beta))


def einsum(f: Lowering, *operands: Tensor, equation: str) -> Elements:
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if not arrow or len(terms) != 2 or any(len(set(term)) < len(term) for term in terms):
        raise Refusal(f"uses the Einsum {equation!r}, which is no plain product of two tensors")
    return _contract(f, operands[0], terms[0], operands[1], terms[1], result)


def _shape(f: Lowering, x: Tensor) -> tuple[int, ...]:
    return x.elements.shape if isinstance(x, Rows) else f.shape(x.dims)


def _is_weight(x: Tensor) -> bool:
    return isinstance(x, Fixed) and all(isinstance(size, int) for size in x.dims)


def _contract(f: Lowering, a: Tensor, left: str, b: Tensor, right: str, result: str) -> Elements:
    """Multiply two tensors whose axes have these letters, and sum those that the result lacks."""
    if _is_weight(a) and not _is_weight(b):
        a, left, b, right = b, right, a, left
    first, second = (
        dict(zip(axes, _shape(f, x), strict=True)) for x, axes in ((a, left), (b, right))
    )
    sizes = {axis: max(first.get(axis, 1), second.get(axis, 1)) for axis in first | second}
    if any(size not in (1, sizes[axis]) for axis, size in (*first.items(), *second.items())):
        raise ValueError(f"the shapes {_shape(f, a)} and {_shape(f, b)} do not fit")
    # An axis of size 1 broadcasts, as one that is absent does.
    own, other = ([axis for axis in axes if axes[axis] > 1] for axes in (first, second))
    elements = f.elements(a).reshape([sizes[axis] for axis in own])
    summed = [axis for axis in dict.fromkeys(own + other) if axis not in result]
    blocks = [axis for axis in result if axis in own and axis in other]
    lines, outputs = ([x for x in axes if x not in blocks + summed] for axes in (own, other))
    order = blocks + lines + outputs

    def arranged(array: Elements, axes: list[str], *groups: list[str]) -> Elements:
        wanted = [axis for group in groups for axis in group]
        array = array.transpose([axes.index(axis) for axis in wanted if axis in axes])
        return array.reshape([sizes[axis] if axis in axes else 1 for axis in wanted])

    def merged(*groups: list[str]) -> tuple[int, ...]:
        return tuple(math.prod(sizes[axis] for axis in group) for group in groups)

    product: Any = None
    if (
        isinstance(b, Fixed)
        and _is_weight(b)
        and outputs
        and summed
        and {*summed} <= {*own} & {*other}
    ):
        x = arranged(elements, own, blocks, lines, summed).reshape(merged(blocks, lines, summed))
        # A fixed batch may run along the blocks, which gives each row a matrix of its own.
        if not blocks or f.has_every_row(x[0].ravel(), along=0):
            weight = f.scope("Reshape", b.value, tuple(sizes[axis] for axis in other))
            perm = [other.index(axis) for axis in blocks + outputs + summed]
            shape = merged(blocks, outputs, summed)
            weight = f.scope("Reshape", f.scope("Transpose", weight, perm=perm), shape)
            product = f.multiply(x, Fixed(weight, shape, b.dtype))
    if product is None:
        if math.prod(sizes.values()) > _MOST_TERMS * f.batch:
            raise Refusal("multiplies two large tensors of which neither is a weight")
        factor = f.elements(b).reshape([sizes[axis] for axis in other])
        terms = f(
            Op.MUL, arranged(elements, own, order, summed), arranged(factor, other, order, summed)
        )
        product = f.reduce(Op.SUM, terms.reshape(*terms.shape[: len(order)], -1))
    product = np.reshape(product, [sizes[axis] for axis in order])
    return arranged(product, order, list(result))
