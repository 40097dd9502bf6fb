"""The inputs and outputs that carry a stream's state, with their first values."""

import dataclasses
import itertools
import re
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from trtrnn.export.graph.editing import Editor
from trtrnn.export.graph.streaming.measurements import Rows


@dataclasses.dataclass(eq=False)
class State:
    """A state that the graph gets if an output turns out to need it."""

    hint: str
    input: ir.Value
    batch_axis: int | None
    initial: NDArray[Any]
    """The first value of one row."""
    output: ir.Value | None = None


class Carried:
    """A state in the shape in which a node takes it.

    In the file the batch has an axis of its own, even if the node folds it together with another.
    """

    def __init__(
        self, g: Editor, hint: str, initial: NDArray[Any], rows: Rows | None, batch: int | str
    ) -> None:
        """`initial` has the measured batch size, and `batch` is the name of the graph's."""
        self._g, shape, axis = g, list(initial.shape), None
        sizes: list[int | str] = list(shape)
        self._port_shape = None
        if rows:
            axis = rows.axis + (rows.before > 1)
            parts = [rows.before] * (rows.before > 1) + [-1] + [rows.after] * (rows.after > 1)
            port = [*shape[: rows.axis], *parts, *shape[rows.axis + 1 :]]
            self._port_shape = port if len(parts) > 1 else None
            sizes = [batch if n < 0 else n for n in port]
            initial = initial.reshape(port)
        self.value = ir.val(g.name("state"), ir.DataType.from_numpy(initial.dtype), sizes)
        first = initial if axis is None else initial.take([0], axis)
        self.rows_start_alike = bool((initial == first).all())
        self.state = State(hint, self.value, axis, first)
        if rows and self._port_shape:
            shape[rows.axis] = -1
            self.value = g("Reshape", self.value, g.ints(*shape))
            self.value.type = self.state.input.type

    def update(self, value: ir.Value) -> None:
        """Make this value the state's next."""
        g, shape = self._g, self._port_shape
        output = g("Reshape", value, g.ints(*shape)) if shape else g("Identity", value)
        output.type, output.shape = self.state.input.type, self.state.input.shape
        self.state.output = output


def state_names(hints: list[str], taken: set[str]) -> list[str]:
    """Return a name such as state_encoder_rnn_h for each hint, with a number if it repeats."""
    names = []
    for hint in hints:
        stem = re.sub(r"[\W_]+", "_", f"state_{hint}")
        numbered = (f"{stem}_{n}" if n > 1 else stem for n in itertools.count(1))
        names.append(next(n for n in numbered if taken.isdisjoint((n, next_name(n)))))
        taken = taken | {names[-1], next_name(names[-1])}
    return names


def next_name(name: str) -> str:
    return f"next_{name}"


def compact(initial: NDArray[Any]) -> NDArray[Any] | None:
    """Return a first value as the record holds it: flat, once if it repeats, or None for zeros."""
    flat = initial.ravel()
    if not flat.any():
        return None
    return flat[:1] if (flat == flat[0]).all() else flat
