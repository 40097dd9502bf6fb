"""Recording a model's results before a rewrite, and comparing the rewritten file with them."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import onnx_ir as ir

from trtrnn.export.base.errors import MismatchError
from trtrnn.export.base.specs import Arrays, TensorSpec
from trtrnn.export.base.temporary import temporary_folder
from trtrnn.export.graph.input_hints import InputHints, read_hints
from trtrnn.export.graph.storage import save
from trtrnn.export.runtime.comparison import error_of, is_void, sizes_text
from trtrnn.export.runtime.loading import load
from trtrnn.export.runtime.made_up_inputs import case_values, made_positive, made_up
from trtrnn.export.runtime.runner import Runner
from trtrnn.export.runtime.size_search import (
    USUAL_STEPS,
    Sizes,
    SizeSearch,
    guarded_runner,
    sizes_at,
)

Example = Mapping[str, Any]

_ADVICE = "Give real inputs with verify= or --input, or turn verification off."

# A file that becomes standard is also compared at these (time, batch) sizes, if it takes them.
_OTHER_SIZES = ((1, 1), (7, 3))

# So it is for this many values of the inputs that decide a branch. Each takes a run of both files.
_MOST_CASES = 16


class Baseline(NamedTuple):
    """Inputs, each with the outputs that the model gave for it."""

    results: Sequence[tuple[Example, Arrays]]
    is_made_up: bool
    becomes_standard: bool

    @classmethod
    def of(cls, model: ir.Model, examples: Sequence[Example], parent: Path) -> Self:
        """Run a float32 model that will be narrowed, on made-up inputs if there is no example."""
        with temporary_folder(parent) as folder:
            save(model, file := Path(folder, "wide.onnx"))
            runner = _opened(file)
            chosen = examples or [_usual_inputs(runner, read_hints(file))]
            return cls([(inputs, runner.run(inputs)) for inputs in chosen], not examples, False)

    @classmethod
    def of_a_file(cls, file: Path, examples: Sequence[Example]) -> Self:
        """Run a file that will become standard, on the kernels."""
        runner = _opened(file)
        if examples:
            return cls([(inputs, runner.run(inputs)) for inputs in examples], False, True)
        usual = _usual_inputs(runner, hints := read_hints(file))
        results: list[tuple[Example, Arrays]] = [(usual, runner.run(usual))]
        for inputs in _other_inputs(hints, usual, results[0][1]):
            with contextlib.suppress(ValueError, TypeError, RuntimeError):
                # A sequence that is too short may just vanish, which ONNX's operators refuse.
                if all(map(np.size, (outputs := runner.run(inputs)).values())):
                    results.append((inputs, outputs))
        return cls(results, True, True)

    def check(self, file: Path, tolerance: float) -> float:
        """Return the largest error on each route that the file has, or raise if it is too large."""
        errors: list[float] = []
        if self.becomes_standard:
            errors += self._errors(_opened(file), tolerance)
        else:
            for native in (True, False):
                errors += self._errors(load(file, native=native), tolerance)
        if not errors:
            raise ValueError(f"the model gave no finite numbers to verify it by. {_ADVICE}")
        return max(errors)

    def _errors(self, runner: Runner, tolerance: float) -> Iterator[float]:
        for inputs, wanted in self.results:
            for name, actual in runner.run(inputs).items():
                # An output that is a sequence or a map is no array.
                if not isinstance(actual, np.ndarray) or is_void(wanted[name]):
                    continue
                if (error := error_of(actual, wanted[name])) > tolerance:
                    raise self._mismatch(inputs, name, error, tolerance)
                yield error

    def _mismatch(self, inputs: Example, name: str, error: float, limit: float) -> MismatchError:
        arrays = {name: np.asarray(array) for name, array in inputs.items()}
        reference, remedy = "the float32 one", "Choose a wider type, or a larger tolerance."
        if self.becomes_standard:
            reference = "the original's"
            remedy = "If the model is random or amplifies rounding, choose a larger tolerance."
        noise = f" The inputs were noise. {_ADVICE}" if self.is_made_up else ""
        return MismatchError(
            f"at {sizes_text(arrays)}, output {name!r} differs from {reference} by {error:.2g} "
            f"(the limit is {limit:g}). No file was written. {remedy}{noise}"
        )


def _opened(file: Path) -> Runner:
    try:
        return guarded_runner(file) or load(file)
    except ValueError as error:
        cause = str(error).removeprefix(f"ONNX Runtime cannot load {file}: ")
        raise ValueError(
            f"the file cannot be verified, since ONNX Runtime does not load it: {cause}\n"
            "To write it all the same, give verify=False or --no-verify."
        ) from error


def _inputs_at(hints: InputHints, sizes: Sizes) -> Arrays:
    def shape(spec: TensorSpec) -> tuple[int, ...]:
        return tuple(map(int, spec.with_sizes(sizes).shape or ()))

    return {spec.name: made_up(spec, shape(spec), sizes, hints) for spec in hints.specs}


def _usual_inputs(runner: Runner, hints: InputHints) -> Arrays:
    search = SizeSearch(runner, hints, lambda sizes: _inputs_at(hints, sizes))
    if (sizes := search.nearest({}, USUAL_STEPS, 2)) is None:
        raise ValueError(f"the model refuses the inputs that were made up to verify it. {_ADVICE}")
    return _inputs_at(hints, sizes)


def _other_inputs(hints: InputHints, usual: Arrays, outputs: Arrays) -> Iterator[Arrays]:
    """Yield inputs of other sizes and for other branches, and positive ones if noise gave NaN."""
    for steps, rows in _OTHER_SIZES:
        yield _inputs_at(hints, sizes_at(hints, {}, steps, rows))
    cases = ((spec.name, case) for spec in hints.specs for case in case_values(spec, hints))
    for name, case in itertools.islice(cases, _MOST_CASES):
        if (usual[name] != case).any():
            yield usual | {name: np.full(usual[name].shape, case)}
    if any(isinstance(array, np.ndarray) and is_void(array) for array in outputs.values()):
        yield usual | made_positive({n: a for n, a in usual.items() if a.dtype.kind == "f"})
