"""The Tile layer.

Pickles store the names of this module and its class, so they must not change.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from trtrnn.ops import tile
from trtrnn.ops.layer_calls import checked_reps


class Tile(nn.Module):
    """A layer that repeats its input as `torch.tile(x, reps)` does."""

    def __init__(self, reps: Sequence[int]) -> None:
        super().__init__()
        self.reps = tuple(checked_reps("Tile", reps))

    def forward(self, x: Tensor) -> Tensor:
        return tile(x, self.reps)

    def extra_repr(self) -> str:
        return f"reps={self.reps}"
