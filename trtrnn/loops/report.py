"""What became of a loop."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoopReport:
    """A time loop in a model's code, and whether it was lifted onto the kernels."""

    file: str
    line: int
    reason: str | None = None
    """Why the loop stays in Python, or None if it was lifted."""

    def __str__(self) -> str:
        verdict = "was lifted" if self.reason is None else f"was not lifted, since it {self.reason}"
        return f"the loop at {self.file}:{self.line} {verdict}"


class Unliftable(Exception):
    """A loop must stay as it is. The message continues "... since it"."""


class NoTimeLoop(Unliftable):
    """The loop is over layers or the like, so that nobody needs to hear of it."""


class Interrupted(Unliftable):
    """A watched step raised an error, which may well be the caller's own."""
