"""Tile as a layer."""

from collections.abc import Sequence

from torch import Tensor, nn

from trtrnn.ops._tile import checked_reps, tile


class Tile(nn.Module):
    """Repeats its input as `torch.tile(x, reps)` does."""

    def __init__(self, reps: Sequence[int]) -> None:
        super().__init__()
        self.reps = tuple(checked_reps("Tile", reps))

    def forward(self, x: Tensor) -> Tensor:
        return tile(x, self.reps)

    def extra_repr(self) -> str:
        return f"reps={self.reps}"
