"""Running two models on the same inputs, and keeping the record that `trtrnn verify` prints."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtrnn.export.base.specs import Arrays
from trtrnn.export.runtime.comparison import (
    SMALLEST_SCALE,
    count_lost,
    error_of,
    is_discrete,
    is_void,
)
from trtrnn.export.runtime.coverage import Coverage
from trtrnn.export.runtime.runner import Runner

_OUT_OF_MEMORY = re.compile(r"bad_alloc|(failed|unable) to allocate|out of memory", re.IGNORECASE)


class Check(NamedTuple):
    inputs: str
    output: str
    error: float | None  # This is None if the outputs cannot be compared.
    ok: bool
    problem: str = ""


class Skip(NamedTuple):
    inputs: str
    reason: str


class Outcome(NamedTuple):
    """What the two models made of the same inputs."""

    results: Sequence[Arrays | str]
    """Each model's outputs, or the message of its error."""
    parts: Sequence[set[int]]
    """The conditional parts that ran in each model."""
    lost: int
    """The number of the reference's output elements that NaN may have spoilt."""


@dataclass(frozen=True, eq=False)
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

    Inputs that the `reference` refuses say nothing about the other model, and nor does an output
    that is NaN in both. Without a reference, only inputs that both refuse are skipped.
    """

    def __init__(self, sides: Sequence[Side], reference: Side | None, tolerance: float) -> None:
        self._sides, self.tolerance = sides, tolerance
        self._judges = [reference] if reference else sides
        self._outputs = name_pairs("outputs", *(side.runner.output_names for side in sides))
        self._peaks: dict[str, float] = {}
        self.checks: list[Check] = []
        self.skipped: list[Skip] = []

    @property
    def checks_indices(self) -> bool:
        """Whether the reference refuses an index that is out of range, which no GPU does."""
        return all(side.runner.device == "cpu" for side in self._judges)

    def accepts(self, inputs: Arrays) -> bool:
        """Return whether the reference runs on these inputs."""
        return any(not isinstance(side.attempt(inputs)[0], str) for side in self._judges)

    def run(self, inputs: Arrays) -> Outcome | str:
        """Run both models, or return the reason to skip these inputs."""
        results, parts = zip(*(side.attempt(inputs) for side in self._sides), strict=True)
        judged = [r for side, r in zip(self._sides, results, strict=True) if side in self._judges]
        if all(isinstance(result, str) for result in judged):
            return str(judged[0])
        for result in results:
            if isinstance(result, str) and _OUT_OF_MEMORY.search(result):
                return result
        lost = (0 if isinstance(r, str) else sum(map(count_lost, r.values())) for r in judged)
        return Outcome(results, parts, min(lost))

    def add(self, label: str, outcome: Outcome) -> None:
        """Compare the two models' outputs, and record the checks."""
        ours, theirs = outcome.results
        if isinstance(ours, str) or isinstance(theirs, str):
            which, error = ("second", ours) if isinstance(ours, str) else ("first", theirs)
            self.checks.append(Check(label, "", None, False, f"only the {which} runs: {error}"))
            return
        before = len(self.checks)
        for name, other in self._outputs.items():
            self._add_output(label, name, ours[name], theirs[other])
        for side, ran in zip(self._sides, outcome.parts, strict=True):
            if side.coverage and len(self.checks) > before:
                side.coverage.add(ran)

    def count_never_ran(self) -> int:
        return sum(len(side.coverage.never_ran) for side in self._sides if side.coverage)

    def unchecked_outputs(self) -> dict[str, str]:
        """Return the outputs of which the checks prove nothing, each with the reason."""
        reasons = {}
        for name in self._outputs:
            errors = [check.error or 0 for check in self.checks if check.output == name]
            peak = self._peaks.get(name, math.inf)
            difference = max(errors, default=0) * SMALLEST_SCALE
            if not errors:
                reasons[name] = "had no numbers to compare"
            elif peak < SMALLEST_SCALE and difference > self.tolerance * peak:
                reasons[name] = (
                    f"is at most {peak:.1e}, too small to tell its difference of "
                    f"{difference:.1e} from rounding"
                )
        return reasons

    def _add_output(self, label: str, name: str, ours: NDArray[Any], theirs: NDArray[Any]) -> None:
        error = error_of(ours, theirs)
        ok = error <= self.tolerance
        if not math.isfinite(error):
            problem = (
                "not finite"
                if ours.shape == theirs.shape
                else f"{ours.shape} against {theirs.shape}"
            )
            self.checks.append(Check(label, name, None, False, problem))
        elif ok and is_void(theirs):
            self.skipped.append(Skip(label, f"output {name!r} is NaN or infinite"))
        elif is_discrete(theirs):
            problem = f"{round(error * ours.size)} of {ours.size} differ" if error else ""
            self.checks.append(Check(label, name, error, ok, problem))
        else:
            self.checks.append(Check(label, name, error, ok))
            peak = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            self._peaks[name] = max(float(peak), self._peaks.get(name, 0))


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
