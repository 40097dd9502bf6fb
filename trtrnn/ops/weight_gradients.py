"""The gradients of the parameters of LSTM, GRU and Elman, computed after the backward kernel.

`known` holds the saved tensors and the gradients so far, by the names of the table's ports.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from trtrnn.ops.arguments import state_type


def weight_gradient(blocks: Sequence[Sequence[Tensor]]) -> Tensor:
    """Return the gradient of a weight, one block of rows at a time.

    Each block is a pair: the gradient of the product with those rows, and that product's input.
    """
    rows = [d_product.shape[1] for d_product, _ in blocks]
    gradient = blocks[0][0].new_empty(sum(rows), blocks[0][1].shape[1])
    for i, (d_product, x) in enumerate(blocks):
        part = gradient if len(blocks) == 1 else gradient.narrow(0, sum(rows[:i]), rows[i])
        part.addmm_(d_product.t(), x, beta=0)
    return gradient


def by_direction(known: dict[str, Any], *names: str) -> Iterable[tuple[Tensor, ...]]:
    """Return each direction's part of the named sequences, as (time * batch, size) matrices."""
    matrices = tuple([known[name].reshape(-1, known[name].shape[2]) for name in names])
    if known["d_h0"].shape[0] == 1:
        return [matrices]
    return zip(*(matrix.chunk(2, 1) for matrix in matrices), strict=True)


def bias_gradient(d_product: Tensor) -> Tensor:
    return d_product.sum((0, 1), dtype=state_type(d_product.dtype))


def common_gradient(name: str, known: dict[str, Any]) -> Tensor:
    """Return the gradient of weight_hh or a bias, for a cell that adds their terms to its gates."""
    if name == "weight_hh":
        return weight_gradient(list(by_direction(known, "d_gates", "entering_h")))
    if "d_bias_ih" not in known:
        return bias_gradient(known["d_gates"])
    # Each parameter needs a tensor of its own, or accumulating into one would change the other.
    copy: Tensor = known["d_bias_ih"].clone()
    return copy
