"""What a value of the whole graph becomes in the streaming one.

Say that the input has had t steps, and a chunk brings n more. A value that has `rate * t + extra`
frames in the whole graph is a track. Its frames below `rate * t + ready` are known by then, and a
chunk's tensor holds those from `rate * t + min(ready, 0)` up to `rate * (t + n) + ready`. So:

- If `ready` is positive, as after padding on the left, the tensor overlaps the previous chunk's.
- If it is negative, as after a convolution with no padding, the tensor lags behind the input. Its
  frames before frame 0 are meaningless.
- If it is below `extra`, as after padding on the right, the last frames of the whole value depend
  on where the sequence ends. A stream never computes them, so the model must cut them off.
"""

import dataclasses
import enum
from fractions import Fraction

import onnx_ir as ir


class Why(enum.StrEnum):
    """What a node does that a stream cannot. Each text follows the node's name in a message."""

    BACKWARDS = "runs backwards through time"
    AHEAD = "looks ahead in time"
    ACROSS = "computes across all of time"
    PAIRS = "relates every step to every other"
    LENGTH = "computes with the length of the whole sequence"
    LAST = "gives the last step, which the model then uses at earlier ones"
    LONGER = "adds steps to the sequence"
    SHORTER = "drops steps from the sequence"
    MOVES = "moves steps in a way that depends on the whole sequence"
    FOLDED = "gives an output in which the rows' sequences lie end to end"
    CONTROL = "is a branch or a loop that reads the sequence"


class Obstacle(Exception):
    """A value that no stream can compute. It matters only if an output depends on it."""

    def __init__(self, node: ir.Node, why: Why) -> None:
        self.node, self.why = node, why


class Size(Obstacle):
    """A number that follows the length. It may shape a tensor, and then follows the chunk's."""

    def __init__(self, node: ir.Node) -> None:
        super().__init__(node, Why.LENGTH)


class Final(Obstacle):
    """A function of the last step. It may be an output, which the last chunk then gets right."""

    def __init__(self, node: ir.Node) -> None:
        super().__init__(node, Why.LAST)


@dataclasses.dataclass(frozen=True)
class Track:
    value: ir.Value
    """The value of the whole graph, which has measurements."""
    tensor: ir.Value
    axis: int
    rate: Fraction
    extra: int
    ready: int
    outer: int
    """The number of sequences that lie end to end in the axis, as in (batch * time, width)."""
    is_folded: bool
    """Whether time shares its axis. Only operators that take each frame alone can then read it."""
    cause: ir.Node | None
    """The node to blame if `ready` or `extra` is not what an output needs."""

    @property
    def overlap(self) -> int:
        return max(self.ready, 0)

    @property
    def start(self) -> int:
        return min(self.ready, 0)

    @property
    def is_regular(self) -> bool:
        """Whether the tensor has the shape that the whole graph would give it for a chunk."""
        return self.extra == self.overlap

    def obstacle(self, why: Why) -> Obstacle:
        assert self.cause is not None
        return Obstacle(self.cause, why)
