"""Doing without the lengths by which a model packs its batch, since a stream has no padding."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from trtrnn.export.graph.declarations import shape_of
from trtrnn.export.graph.editing import Editor
from trtrnn.export.pytorch.free_axes import Axis, FreeAxis


class FullRows:
    """The inputs that hold each row's length, in steps or as a fraction of the longest."""

    def __init__(self, tensors: Sequence[Tensor], time: Axis, batch: FreeAxis | None) -> None:
        self._time, steps = time, time.size_in(tensors)
        self.inputs = [
            index
            for index, tensor in enumerate(tensors)
            if tensor.dim() == 1
            and index != time.input
            and (batch is None or Axis(index, 0) in batch.rates)
            and (batch is None or time.input in (axis.input for axis in batch.rates))
            and tensor.dtype != torch.bool
            and tensor.min() > 0
            and (tensor.max() == 1 if tensor.is_floating_point() else tensor.max() <= steps)
        ]
        # Of several vectors, such as speakers and lengths, the lengths reach the last step.
        self.inputs = [i for i in self.inputs if tensors[i].max() == steps] or self.inputs[:1]

    def fill(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the tensors with lengths that leave no padding."""
        steps = self._time.size_in(tensors)
        return [
            torch.full_like(t, 1 if t.is_floating_point() else steps) if i in self.inputs else t
            for i, t in enumerate(tensors)
        ]

    def compute_in(self, model: ir.Model) -> None:
        """Make the graph compute those lengths, and leave its inputs for them unused."""
        g, inputs = Editor(model), model.graph.inputs
        g.before(model.graph[0])
        x, dim = inputs[self._time.input], self._time.dim
        for value in (inputs[index] for index in self.inputs):
            assert value.dtype is not None
            if value.dtype.is_floating_point():
                length = g.weight(np.ones(1, value.dtype.numpy()))
            else:
                length = g("Cast", g("Shape", x, start=dim, end=dim + 1), to=int(value.dtype))
            full = g("Expand", length, self._rows(g, value, x))
            value.replace_all_uses_with(full)

    @staticmethod
    def _rows(g: Editor, lengths: ir.Value, x: ir.Value) -> ir.Value:
        [rows] = shape_of(lengths)
        if isinstance(rows, int):
            return g.ints(rows)
        axis = shape_of(x).index(rows)
        return g("Shape", x, start=axis, end=axis + 1)
