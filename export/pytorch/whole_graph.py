"""Running a traced graph in ONNX Runtime at a few sizes, and keeping every value."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtrnn.export.base.specs import Arrays
from trtrnn.export.graph.declarations import declare_outputs
from trtrnn.export.graph.fallbacks.attach import attach_functions
from trtrnn.export.graph.storage import save
from trtrnn.export.graph.streaming.measurements import Measurements
from trtrnn.export.pytorch.example import to_numpy
from trtrnn.export.pytorch.free_axes import FreeAxis, resizings
from trtrnn.export.pytorch.source import Source
from trtrnn.export.pytorch.verification import RunError
from trtrnn.export.runtime.loading import load

# A shorter sequence may not show what is a number of steps, and what follows the length.
_USUAL_LENGTH = 16


class WholeGraph:
    """A graph before it is converted, written to `file` and loaded from there."""

    measured: Measurements
    """What `measure` last found."""

    def __init__(
        self,
        model: ir.Model,
        source: Source,
        time: FreeAxis | None,
        batch: FreeAxis | None,
        file: Path,
    ) -> None:
        self._source, self._time, self._batch, self.file = source, time, batch, file
        declare_outputs(model := model.clone())
        attach_functions(model)
        save(model, file)
        graph = model.graph
        graph.outputs.extend([v for node in graph for v in node.outputs if not v.is_graph_output()])
        save(model, exposed := file.with_name(f"exposed.{file.name}"))
        try:
            self.runner, self._exposed = load(file), load(exposed)
        except (ValueError, RuntimeError) as error:
            cause = str(error).replace(str(file), "the graph")
            raise RunError(f"streaming=True must run the model's graph, and {cause}") from error

    def inputs(self, length: int, rows: int) -> Arrays:
        """Return the example at these sizes, as far as its axes are dynamic."""
        sizes = {free: n for free, n in ((self._time, length), (self._batch, rows)) if free}
        tensors = next(resizings(self._source.tensors, sizes))
        return dict(zip(self._source.input_names, map(to_numpy, tensors), strict=True))

    def measure(self, multiple: int, least: int) -> None:
        """Measure at the shortest length that the graph takes, since all values are kept."""
        failures = []
        for length in self._lengths(multiple, least):
            try:
                short = self._run(length, 2, equal_rows=True)
                is_short = self._time is not None and length < self._time.size
                if is_short and not all(map(np.size, short.values())):
                    raise ValueError(f"a length of {length} gives no frames")
                wide = self._run(length, 3) if self._batch else short
                self.measured = Measurements(length, 2, short, self._run(2 * length, 2), wide)
                return
            except (ValueError, RuntimeError) as error:
                failures.append(error)
        raise RunError(
            "the model cannot stream, since its graph does not run at other sizes than the "
            f"example's: {failures[0]}"
        )

    def _lengths(self, multiple: int, least: int) -> Iterator[int]:
        assert self._time is not None
        size, usual = self._time.size, max(least, _USUAL_LENGTH)
        # A model that cuts its input into frames takes a divisor of the example's length.
        fitting = [*divisors(size), *(size * 2**n for n in range(1, 5))]
        longer = sorted(n for n in (usual, 4 * usual, *fitting) if n >= usual)
        shorter = [n for n in (8, *fitting[::-1]) if max(least, 4) <= n < usual]
        yield from dict.fromkeys(n + -n % multiple for n in (*longer, *shorter))

    def _run(self, length: int, rows: int, *, equal_rows: bool = False) -> Arrays:
        inputs = self.inputs(length, rows)
        for index, dim in self._batch.rates if self._batch and equal_rows else ():
            array = inputs[name := self._source.input_names[index]]
            inputs[name] = array.take([0] * array.shape[dim], dim)
        return inputs | self._exposed.run(inputs)


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
