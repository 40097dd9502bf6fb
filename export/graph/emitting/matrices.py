"""Cutting a program's matrices out of the flat weight of a node."""

from collections.abc import Sequence

import onnx_ir as ir

from trtrnn.cell.program import Matrix
from trtrnn.export.graph.emitting.writer import Writer, joined, sliced, starts


class Matrices:
    """The matrices that follow each other in `weight`.

    `scale`, if there is one, has a factor for each output of each block of each matrix.
    """

    def __init__(
        self, g: Writer, matrices: Sequence[Matrix], weight: ir.Value, scale: ir.Value | None = None
    ) -> None:
        self._g, self._weight, self._scale = g, weight, scale
        self._starts = dict(zip(matrices, starts([m.size for m in matrices]), strict=True))
        scales = [m.blocks * m.outputs for m in matrices]
        self._scale_starts = dict(zip(matrices, starts(scales), strict=True))
        self._operands: dict[Matrix, ir.Value] = {}

    def flat(self, matrices: Sequence[Matrix]) -> ir.Value:
        """Return the weight of a node that has only these matrices, of which there are some."""
        g = self._g
        if self._scale is None:
            return joined(g, list(map(self._elements, matrices)))
        return joined(g, [g("Reshape", self._stored(m), g.ints(m.size)) for m in matrices])

    def multiply(self, x: ir.Value, matrix: Matrix) -> ir.Value:
        """Return x times a matrix of (inputs, outputs), or of (blocks, inputs, outputs)."""
        if matrix not in self._operands:
            stored, order = self._stored(matrix), [1, 0] if matrix.blocks == 1 else [0, 2, 1]
            self._operands[matrix] = (
                stored if matrix.transposed else self._g("Transpose", stored, perm=order)
            )
        return self._g("MatMul", x, self._operands[matrix])

    def _elements(self, matrix: Matrix) -> ir.Value:
        return sliced(self._g, self._weight, self._starts[matrix], matrix.size)

    def _stored(self, matrix: Matrix) -> ir.Value:
        g, first_axis = self._g, int(matrix.blocks == 1)
        stored = g("Reshape", self._elements(matrix), g.ints(*matrix.shape[first_axis:]))
        if self._scale is None:
            return stored
        blocks, outputs = matrix.blocks, matrix.outputs
        factors = sliced(g, self._scale, self._scale_starts[matrix], blocks * outputs)
        shape = (blocks, 1, outputs) if matrix.transposed else (blocks, outputs, 1)
        return g("Mul", stored, g("Reshape", factors, g.ints(*shape[first_axis:])))
