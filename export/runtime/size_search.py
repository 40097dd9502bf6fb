"""Finding sizes that an ONNX file accepts, by running it in ONNX Runtime.

A model may need a least length, a multiple of a stride or one batch size. Its file says none of it.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from trtrnn.export.base.specs import Arrays
from trtrnn.export.graph.derived_axes import derived_sizes
from trtrnn.export.graph.editing import inline_functions
from trtrnn.export.graph.input_hints import InputHints
from trtrnn.export.graph.probes import add_guards
from trtrnn.export.graph.queries import all_nodes, functions_containing, is_onnx_op
from trtrnn.export.graph.storage import read_model, read_outline
from trtrnn.export.runtime.onnxruntime import OnnxRunner
from trtrnn.export.runtime.runner import Runner

Sizes = dict[str, int]

USUAL_STEPS = 128

# These are multiples of the usual strides and frames, up to a few seconds of audio.
ROUND_SIZES = sorted(
    size for odd in (1, 3, 5, 15, 25, 125) for shift in range(17) if (size := odd << shift) <= 2**16
)

_MOST_ROWS = 64  # Every batch size up to this one is tried.

# Larger inputs are not tried, since the system may kill a process that asks for too much memory.
_MOST_ELEMENTS = 2**24

# After this long, every size that has not been tried counts as refused.
_MOST_SECONDS = 30


def sizes_at(hints: InputHints, known: Mapping[str, int], steps: int, rows: int) -> Sizes:
    """Return a size for every dynamic axis, which is the known one if there is any."""
    if steps % (frame := hints.axes.frame):
        # A long sequence gets several frames however long they are, or no state would be carried.
        steps = frame * math.ceil(steps / min(frame, USUAL_STEPS))
    sizes = dict.fromkeys(hints.axes.time, steps) | dict.fromkeys(hints.axes.batch, rows)
    sizes |= {**hints.axes.sizes, **known}
    return sizes | derived_sizes(sizes.keys() - known.keys(), sizes)


def size_of_kind(axes: Iterable[str], known: Mapping[str, int], default: int) -> int:
    """Return the first known size among these axes, since the others are likely to share it."""
    return next((known[axis] for axis in axes if axis in known), default)


class SizeSearch:
    """Tries a model at one size after another. `inputs_at` makes the inputs for given sizes."""

    def __init__(
        self, runner: Runner, hints: InputHints, inputs_at: Callable[[Sizes], Arrays]
    ) -> None:
        self._runner, self._hints, self._inputs_at = runner, hints, inputs_at
        self._deadline = time.monotonic() + _MOST_SECONDS
        self._verdicts: dict[frozenset[tuple[str, int]], bool] = {}

    def verdict(self, sizes: Sizes) -> bool | None:
        """Return whether the model runs at these sizes, or None if they cannot be tried."""
        if (key := frozenset(sizes.items())) not in self._verdicts:
            shapes = (spec.with_sizes(sizes).shape or () for spec in self._hints.specs)
            count = sum(math.prod(map(int, shape)) for shape in shapes)
            if count > _MOST_ELEMENTS or time.monotonic() > self._deadline:
                return None
            self._verdicts[key] = self._runs(sizes)
        return self._verdicts[key]

    def _runs(self, sizes: Sizes) -> bool:
        try:
            outputs = self._runner.run(self._inputs_at(sizes))
        except (ValueError, TypeError, RuntimeError):
            return False
        # A sequence that is too short may just vanish, but so may a list of detections.
        return any(np.size(output) for output in outputs.values())

    def nearest(self, known: Mapping[str, int], steps: int, rows: int) -> Sizes | None:
        """Return accepted sizes near `steps` and `rows` that keep the known ones, or else None."""
        return next(filter(self.verdict, self._candidates(known, steps, rows)), None)

    def _candidates(self, known: Mapping[str, int], steps: int, rows: int) -> Iterator[Sizes]:
        hints, frame = self._hints, self._hints.axes.frame
        batches = [rows, *hints.axes.state_rows, 1, 2]
        for length in (frame * math.ceil(near / frame) for near in _lengths_near(steps)):
            yield from (sizes_at(hints, known, length, batch) for batch in batches)
        yield from (sizes_at(hints, known, steps, batch) for batch in range(1, _MOST_ROWS + 1))
        # An axis that was taken for time may count something else, such as layers.
        for axis in (axis for axis in hints.axes.time if axis not in known):
            for size in _lengths_near(1):
                yield sizes_at(hints, {**known, axis: size}, steps, rows)


def _lengths_near(steps: int) -> list[int]:
    """Return the lengths to try, likeliest first. Long ones come last, since they are slow."""
    close = range(steps, steps + 17)
    round_ones = (size for size in ROUND_SIZES if steps < size <= max(4 * steps, 512))
    shorter = range(min(steps, USUAL_STEPS), 0, -1)
    longer = range(steps, steps + USUAL_STEPS)
    return list(dict.fromkeys([*close, *round_ones, *shorter, *longer, *ROUND_SIZES]))


def guarded_runner(path: Path) -> Runner | None:
    """Load a copy in which a stock GRU raises where it would abort the process, if there is one."""
    if not any(is_onnx_op(node, "GRU") for node in all_nodes(read_outline(path))):
        return None
    model = read_model(path)
    inline_functions(model, functions_containing(model, lambda node: is_onnx_op(node, "GRU")))
    add_guards(model)
    return OnnxRunner(path, native=True, threads=None, edited=model)
