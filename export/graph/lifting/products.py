"""MatMul, Gemm and Einsum, each as a sum over the axes that two tensors have in common."""

import math
import string
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trtrnn.cell.builder import Elements
from trtrnn.cell.errors import Refusal
from trtrnn.cell.program import Op
from trtrnn.export.graph.lifting.lowering import Fixed, Lowering, Rows

Tensor = Rows | Fixed

# Without weights, a product runs as elementwise instructions. That suits a matrix and a vector, but
# two matrices with more terms than this for each row are multiplied faster by ONNX Runtime.
_MOST_TERMS = 16


def matmul(f: Lowering, a: Tensor, b: Tensor) -> Elements:
    first, second = (len(_shape(f, x)) for x in (a, b))
    stack = string.ascii_uppercase[: max(first, second, 2) - 2]
    left, right = (stack + "mk")[-first:], (stack + "kn")[-second:] if second > 1 else "k"
    return _contract(f, a, left, b, right, stack + "m" * (first > 1) + "n" * (second > 1))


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
    if not arrow:
        result = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    # Digits name the axes for which an ellipsis stands, from the last one.
    spans = [
        string.digits[: len(_shape(f, x)) - len(term.replace("...", ""))][::-1]
        for x, term in zip(operands, terms, strict=True)
    ]
    terms = [term.replace("...", span) for term, span in zip(terms, spans, strict=True)]
    result = result.replace("...", max(spans, key=len))
    if len(terms) != 2 or any(len(set(term)) < len(term) for term in terms):
        raise Refusal(f"uses the Einsum {equation!r}, which is no plain product of two tensors")
    return _contract(f, operands[0], terms[0], operands[1], terms[1], result)


class _Axes(NamedTuple):
    """The letters of a product's axes. One of size 1 broadcasts, and so counts as absent."""

    sizes: Mapping[str, int]
    left: list[str]
    right: list[str]
    blocks: list[str]
    """These are in both factors and in the result."""
    lines: list[str]
    """These are in the left factor and the result, as `outputs` are in the right one."""
    outputs: list[str]
    summed: list[str]

    def shape(self, axes: Sequence[str]) -> tuple[int, ...]:
        return tuple(self.sizes[axis] for axis in axes)

    def merged(self, *groups: list[str]) -> tuple[int, ...]:
        return tuple(math.prod(self.shape(group)) for group in groups)

    def arranged(self, elements: Elements, present: list[str], wanted: Sequence[str]) -> Elements:
        order = [present.index(axis) for axis in wanted if axis in present]
        shape = [self.sizes[axis] if axis in present else 1 for axis in wanted]
        return elements.reshape(self.shape(present)).transpose(order).reshape(shape)


def _contract(f: Lowering, a: Tensor, left: str, b: Tensor, right: str, result: str) -> Elements:
    """Multiply two tensors whose axes have these letters, and sum those that the result lacks."""
    if _is_weight(a) and not _is_weight(b):
        a, left, b, right = b, right, a, left
    axes, x = _sort_axes(left, _shape(f, a), right, _shape(f, b), result), f.elements(a)
    product = _by_matrix(f, axes, x, b) if isinstance(b, Fixed) and _is_weight(b) else None
    if product is None:
        product = _by_elements(f, axes, x, f.elements(b))
    return axes.arranged(product, axes.blocks + axes.lines + axes.outputs, result)


def _sort_axes(
    left: str, left_shape: Sequence[int], right: str, right_shape: Sequence[int], result: str
) -> _Axes:
    first = dict(zip(left, left_shape, strict=True))
    second = dict(zip(right, right_shape, strict=True))
    sizes = {axis: max(first.get(axis, 1), second.get(axis, 1)) for axis in first | second}
    if any(size not in (1, sizes[axis]) for axis, size in (*first.items(), *second.items())):
        raise ValueError(f"the shapes {left_shape} and {right_shape} do not fit")
    own, other = ([axis for axis in axes if axes[axis] > 1] for axes in (first, second))
    summed = [axis for axis in dict.fromkeys(own + other) if axis not in result]
    blocks = [axis for axis in result if axis in own and axis in other]
    lines, outputs = ([x for x in axes if x not in blocks + summed] for axes in (own, other))
    return _Axes(sizes, own, other, blocks, lines, outputs, summed)


def _by_matrix(f: Lowering, axes: _Axes, x: Elements, weight: Fixed) -> Elements | None:
    """Return the product as that instruction, or None if it has not that form."""
    _, left, right, blocks, lines, outputs, summed = axes
    if not (outputs and summed and {*summed} <= {*left} & {*right}):
        return None
    x = axes.arranged(x, left, blocks + lines + summed).reshape(axes.merged(blocks, lines, summed))
    # A fixed batch may run along the blocks, which gives each row a matrix of its own.
    if blocks and not f.has_every_row(x[0].ravel(), along=0):
        return None
    perm = [right.index(axis) for axis in blocks + outputs + summed]
    turned = f.scope("Transpose", f.scope("Reshape", weight.value, axes.shape(right)), perm=perm)
    shape = axes.merged(blocks, outputs, summed)
    return f.multiply(x, Fixed(f.scope("Reshape", turned, shape), shape, weight.dtype))


def _by_elements(f: Lowering, axes: _Axes, x: Elements, y: Elements) -> Elements:
    sizes, left, right, blocks, lines, outputs, summed = axes
    if lines and outputs and summed and math.prod(sizes.values()) > _MOST_TERMS * f.batch:
        raise Refusal("would be slower as a node, since it multiplies matrices that are no weights")
    order = blocks + lines + outputs + summed
    terms = f(Op.MUL, axes.arranged(x, left, order), axes.arranged(y, right, order))
    return f.reduce(Op.SUM, terms.reshape(-1, *axes.merged(summed)))


def _shape(f: Lowering, x: Tensor) -> tuple[int, ...]:
    return x.elements.shape if isinstance(x, Rows) else f.shape(x.dims)


def _is_weight(x: Tensor) -> bool:
    return isinstance(x, Fixed) and all(isinstance(size, int) for size in x.dims)
