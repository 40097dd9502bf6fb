"""Writing the instructions that run before and after a program's loop, on whole sequences."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from trtrnn.cell.hoisting import loop_of, phases
from trtrnn.cell.program import Matrix, Program
from trtrnn.export.graph.emitting.instructions import Emitter
from trtrnn.export.graph.emitting.writer import Writer, joined


class Outside:
    """The part of a program that is outside its loop, which the caller writes.

    `x` and `constants` are a node's inputs, both in the type in which to compute.
    """

    def __init__(
        self,
        g: Writer,
        program: Program,
        x: ir.Value,
        constants: ir.Value,
        product: Callable[[ir.Value, Matrix], ir.Value],
    ) -> None:
        before, _, self._after = phases(program)
        self._g, self._program = g, program
        self._emitter = emitter = Emitter(
            g, [*before, *self._after], rank=2, rows=x, like=constants, product=product
        )
        emitter.give_joined(program.sequences, lambda: x, has_all_rows=True)
        emitter.give_joined(
            program.constants, lambda: g("Unsqueeze", constants, g.ints(0)), has_all_rows=False
        )
        emitter.run(before)
        self.loop = loop_of(program)
        self.sequences = list(map(emitter.result, self.loop.sequences))
        """A tensor of (time, batch, width) for each sequence of the loop."""

    def finish(self, outputs: Sequence[ir.Value]) -> ir.Value:
        """Return the program's joined outputs, given a tensor for each output of the loop."""
        self._emitter.give(self.loop.outputs, outputs)
        self._emitter.run(self._after)
        return joined(self._g, list(map(self._emitter.result, self._program.outputs)))
