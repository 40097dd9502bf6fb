"""Running two models on the same inputs, and keeping the record that `trtrnn verify` prints."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trtrnn.export.base.specs import Arrays
from trtrnn.export.runtime.comparison import error_of
from trtrnn.export.runtime.coverage import Coverage
from trtrnn.export.runtime.runner import Runner

_OUT_OF_MEMORY = re.compile(r"bad_alloc|(failed|unable) to allocate|out of memory", re.IGNORECASE)


class Check(NamedTuple):
    inputs: str
    output: str
    error: float | None  # This is None if the outputs cannot be compared.
    ok: bool
    problem: str = ""


@dataclass(frozen=True)
class Side:
    """One of the two models of a comparison."""

    runner: Runner
    names: Mapping[str, str]
    """Its own name for each input of the first model."""
    constants: Arrays
    """The values of the inputs that an engine has as constants."""
    coverage: Coverage | None

    @property
    def names_in_first(self) -> dict[str, str]:
        return {own: name for name, own in self.names.items()}

    def attempt(self, inputs: Arrays) -> tuple[Arrays | str, set[int]]:
        """Return the outputs or the message of an error, and the conditional parts that ran."""
        own = {other: inputs[name] for name, other in self.names.items()} | self.constants
        try:
            parts = self.coverage.try_out(own) if self.coverage else set()
            return self.runner.run({name: own[name] for name in self.runner.input_names}), parts
        except MemoryError:
            return "out of memory", set()
        except (ValueError, TypeError, RuntimeError) as error:
            return _cause(error), set()


class Comparison:
    """The checks so far of one model against another.

    Inputs that the `reference` refuses say nothing about the other model. Without a reference, only
    those that both refuse are skipped.
    """

    def __init__(self, sides: Sequence[Side], reference: Side | None, tolerance: float) -> None:
        self._sides, self._reference, self._tolerance = sides, reference, tolerance
        self._outputs = name_pairs("outputs", *(side.runner.output_names for side in sides))
        self.checks: list[Check] = []

    def check(self, label: str, inputs: Arrays) -> str | None:
        """Compare the models on these inputs, or return the reason to skip them."""
        results, parts = zip(*(side.attempt(inputs) for side in self._sides), strict=True)
        errors = [result for result in results if isinstance(result, str)]
        for side, result in zip(self._sides, results, strict=True):
            decides = side is self._reference or (self._reference is None and len(errors) == 2)
            if isinstance(result, str) and (decides or _OUT_OF_MEMORY.search(result)):
                return result
        if errors:
            which = "second" if isinstance(results[0], str) else "first"
            self.checks.append(Check(label, "", None, False, f"only the {which} runs: {errors[0]}"))
            return None
        self.checks += self._compared(label, *results)
        for side, ran in zip(self._sides, parts, strict=True):
            if side.coverage:
                side.coverage.add(ran)
        return None

    def count_never_ran(self) -> int:
        return sum(len(side.coverage.never_ran) for side in self._sides if side.coverage)

    def _compared(self, label: str, ours: Arrays, theirs: Arrays) -> Iterator[Check]:
        for name, other in self._outputs.items():
            if math.isfinite(error := error_of(ours[name], theirs[other])):
                yield Check(label, name, error, error <= self._tolerance)
            else:
                shapes = ours[name].shape, theirs[other].shape
                problem = "not finite" if len(set(shapes)) == 1 else "{} against {}".format(*shapes)
                yield Check(label, name, None, False, problem)


def name_pairs(kind: str, first: Sequence[str], second: Sequence[str]) -> dict[str, str]:
    """Match the first file's names to the second's: by name if they agree, or else by position."""
    if len(first) != len(second):
        raise ValueError(f"the files must have the same {kind}, got {first} and {second}")
    return dict(zip(first, first if set(first) == set(second) else second, strict=True))


def _cause(error: Exception) -> str:
    """Return the message in one line, without the nodes around the one that failed."""
    *_, innermost = str(error).split("Non-zero status code returned while running ")
    without_source = re.sub(r"\S+\.(cc|h|cpp):\d+ .*? was false\. ", "", innermost)
    return " ".join(without_source.replace(" Status Message:", ":").split())
