"""What LSTM, GRU and Elman share: their arguments, time loop and weight gradients."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from trtrnn.ops._columns import DIRECTIONS, Direction
from trtrnn.ops.arguments import Arguments, state_type
from trtrnn.ops.launcher import runs_on_gpu


class DenseArguments(Arguments):
    """Checks the arguments that every dense op has. `common` is the nodes' first six inputs."""

    def __init__(
        self,
        caller: str,
        gate_count: int,
        tensors: tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None],
        direction: Direction,
        *,
        projected: bool = False,
    ) -> None:
        gates, weight_hh, bias_ih, bias_hh, h0, pad = tensors
        size_name = f"directions * {gate_count} * hidden"
        super().__init__(caller, "gates", gates, ("time", "batch", size_name))
        steps, self.batch, size = gates.shape
        way = self.choice("direction", direction, DIRECTIONS)
        self.directions = 2 if direction == "both" else 1
        self.hidden = self.hidden_size(gates, self.directions * gate_count)
        self.check_rank("weight_hh", weight_hh, (size_name, "output size"))
        self.output = weight_hh.shape[1] if projected else self.hidden

        weight_hh = self.weight(
            "weight_hh", weight_hh, f"{size_name}, output size", (size, self.output)
        )
        if bias_ih is not None:
            bias_ih = self.state("bias_ih", bias_ih, size_name, (size,))
        if bias_hh is not None:
            bias_hh = self.state("bias_hh", bias_hh, size_name, (size,))
        if h0 is not None:
            shape = (self.directions, self.batch, self.output)
            h0 = self.state("h0", h0, "directions, batch, output size", shape)
        if pad is not None:
            pad = self.mask("pad", pad, "time, batch", (steps, self.batch))
        self.common = (gates, weight_hh, bias_ih, bias_hh, h0, pad)
        self.attributes = (self.hidden, way)

    def weight(self, name: str, matrix: Tensor, axes: str, shape: tuple[Any, ...]) -> Tensor:
        """Convert as `data` does, but with one cast for all the calls in a GPU's autocast block.

        A loop over a cell would otherwise cast at each step, and keep every copy for its backward
        pass. Only autocast's own operators reach its cache of casts, and einsum is one of them
        that can return its argument.
        """
        if (
            matrix.dtype != self._dtype
            and runs_on_gpu(matrix)
            and self.under_autocast()
            and torch.get_autocast_dtype(matrix.device.type) == self._dtype
        ):
            matrix = torch.einsum("ij->ij", matrix)
        return self.data(name, matrix, axes, shape)


def walk(
    step: Callable[..., Sequence[Tensor]],
    gates: Tensor,
    parameters: Sequence[Tensor | None],
    states: Sequence[tuple[Tensor | None, int]],
    pad: Tensor | None,
    direction: int,
) -> tuple[Tensor, ...]:
    """The references' loop: `h, *others = step(gates at t, *states, *one direction's parameters)`.

    Each state comes with its size. Absent parameters and states are zero. Returns y, then the
    final states.
    """
    steps, batch, _ = gates.shape
    wide, directions = state_type(gates.dtype), 2 if direction == DIRECTIONS["both"] else 1
    padded = (
        gates.new_zeros(steps, batch, 1, dtype=torch.bool) if pad is None else pad.bool()[..., None]
    )
    outputs, finals = [], []
    for d, own in enumerate(gates.to(wide).masked_fill(padded, 0).chunk(directions, 2)):
        zero = own.new_zeros(own.shape[2])
        weights = [zero if p is None else p.to(wide).chunk(directions)[d] for p in parameters]
        now = [own.new_zeros(batch, size) + (0 if s is None else s[d]) for s, size in states]
        ys = [own[:0, :, : states[0][1]]] * (steps + 1)  # the last keeps an empty y in the graph
        for t in (
            reversed(range(steps)) if d or direction == DIRECTIONS["reverse"] else range(steps)
        ):
            updated = step(own[t], *now, *weights)
            ys[t] = updated[0].masked_fill(padded[t], 0)[None]
            now = [torch.where(padded[t], old, new) for old, new in zip(now, updated, strict=True)]
        outputs.append(torch.cat(ys))
        finals.append(now)
    return torch.cat(outputs, 2).to(gates.dtype), *map(torch.stack, zip(*finals, strict=True))


def weight_gradient(blocks: Sequence[Sequence[Tensor]]) -> Tensor:
    """Of a weight whose rows are these blocks: each a product's gradient, and its input."""
    rows = [d_product.shape[1] for d_product, _ in blocks]
    gradient = blocks[0][0].new_empty(sum(rows), blocks[0][1].shape[1])
    for i, (d_product, x) in enumerate(blocks):
        part = gradient if len(blocks) == 1 else gradient.narrow(0, sum(rows[:i]), rows[i])
        part.addmm_(d_product.t(), x, beta=0)
    return gradient


def by_direction(known: dict[str, Any], *names: str) -> Iterable[tuple[Tensor, ...]]:
    """For each direction, its part of these sequences, as (time * batch, size)."""
    matrices = tuple([known[name].reshape(-1, known[name].shape[2]) for name in names])
    if known["d_h0"].shape[0] == 1:
        return [matrices]
    return zip(*(matrix.chunk(2, 1) for matrix in matrices), strict=True)


def bias_gradient(d_product: Tensor) -> Tensor:
    return d_product.sum((0, 1), dtype=state_type(d_product.dtype))


def common_gradient(name: str, known: dict[str, Any]) -> Tensor:
    """For a cell in which both biases and all of weight_hh's product are simply added to gates."""
    if name == "weight_hh":
        return weight_gradient(list(by_direction(known, "d_gates", "entering_h")))
    if "d_bias_ih" not in known:
        return bias_gradient(known["d_gates"])
    # Each parameter needs a tensor of its own, or accumulating into one would change the other.
    copy: Tensor = known["d_bias_ih"].clone()
    return copy
