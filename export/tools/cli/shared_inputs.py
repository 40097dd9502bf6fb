"""Making up inputs that two models both accept, for `trtrnn bench A B`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from trtrnn.export.base.specs import Arrays, TensorSpec, shape_text
from trtrnn.export.runtime.runner import Runner
from trtrnn.export.runtime.size_search import Sizes
from trtrnn.export.tools.cli.accepted_inputs import accepted_inputs
from trtrnn.export.tools.cli.comparing import name_pairs
from trtrnn.export.tools.cli.inputs import Given, input_words


def shared_inputs(
    files: Sequence[Path], runners: Sequence[Runner], given: Given, sizes: Sizes
) -> list[Arrays]:
    """Return the same inputs for both files, each under its own names and in its own types.

    `given` and `sizes` go by the first file's names.
    """
    names = _paired_names(files, runners)
    first = accepted_inputs(files[0], runners[0], given, sizes)
    try:
        return [first, _taken(files[1], runners[1], {names[n]: a for n, a in first.items()})]
    except (ValueError, TypeError, RuntimeError) as error:
        refusal = " ".join(str(error).split())

    # The second file may fix an axis that the first leaves free.
    with contextlib.suppress(ValueError, TypeError, RuntimeError):
        theirs = {spec.name: spec.shape or () for spec in runners[1].inputs}
        axes = [
            (axis, other)
            for spec in runners[0].inputs
            for axis, other in zip(spec.shape or (), theirs[names[spec.name]], strict=False)
            if isinstance(axis, str) and axis in sizes
        ]
        if all(isinstance(other, str) or other == sizes[axis] for axis, other in axes):
            asked = {other: sizes[axis] for axis, other in axes if isinstance(other, str)}
            renamed = {names[name]: value for name, value in given.items()}
            second = accepted_inputs(files[1], runners[1], renamed, asked)
            return [_taken(files[0], runners[0], {n: second[o] for n, o in names.items()}), second]
    raise ValueError(
        f"the files must take the same inputs, but {files[1]} refuses "
        f"{' '.join(input_words(first))}: {refusal}"
    )


def _taken(file: Path, runner: Runner, arrays: Arrays) -> Arrays:
    """Return the arrays in the model's types, or raise if it refuses them."""
    arrays = accepted_inputs(file, runner, arrays, {})
    runner.run(arrays)
    return arrays


def _paired_names(files: Sequence[Path], runners: Sequence[Runner]) -> dict[str, str]:
    """Match the inputs as `verify` does, or raise if their number, kinds or shapes differ."""
    first, second = ({spec.name: spec for spec in runner.inputs} for runner in runners)
    if len(first) == len(second):
        names = name_pairs("inputs", list(first), list(second))
        if all(_agree(first[name], second[other]) for name, other in names.items()):
            return names
    described = (
        f"{file} takes {', '.join(map(_described, runner.inputs)) or 'none'}"
        for file, runner in zip(files, runners, strict=True)
    )
    raise ValueError(f"the files must take the same inputs, but {', and '.join(described)}")


def _agree(first: TensorSpec, second: TensorSpec) -> bool:
    if (first.dtype.kind in "fV") != (second.dtype.kind in "fV"):  # The kind of bfloat16 is V.
        return False
    if first.shape is None or second.shape is None:
        return True
    return len(first.shape) == len(second.shape) and all(
        isinstance(a, str) or isinstance(b, str) or a == b
        for a, b in zip(first.shape, second.shape, strict=True)
    )


def _described(spec: TensorSpec) -> str:
    return (
        f"{spec.name}: {spec.dtype} {'' if spec.shape is None else shape_text(spec.shape)}".strip()
    )
