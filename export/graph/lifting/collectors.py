"""The variables in which a Loop collects outputs: a list, or a tensor that it extends or fills."""

from typing import NamedTuple

import onnx_ir as ir

from trtrnn.cell.errors import Refusal
from trtrnn.export.graph.data_flow import operand
from trtrnn.export.graph.lifting.bodies import Variable
from trtrnn.export.graph.lifting.frames import written_frame
from trtrnn.export.graph.lifting.integers import STEP, Linear, NotLinear
from trtrnn.export.graph.lifting.lowering import Layout, Rows
from trtrnn.export.graph.lifting.scope import Scope
from trtrnn.export.graph.lifting.tensors import Tensors
from trtrnn.export.graph.lifting.trip_counts import TripCount
from trtrnn.export.graph.lifting.writing import flipped, merged_steps, moved_axis
from trtrnn.export.graph.queries import is_onnx_op, is_used

Results = dict[ir.Value, ir.Value]


class Collector(NamedTuple):
    variable: Variable
    node: ir.Node
    """The SequenceInsert, Concat or ScatterND that adds a step's output."""

    @staticmethod
    def of(variable: Variable, is_stepping: set[ir.Value]) -> "Collector | None":
        """Recognize a collector. `is_stepping` holds all that depends on the step's number."""
        node, own = variable.update.producer(), variable.value
        if node is None or own not in variable.operands:
            return None
        is_joined = is_onnx_op(node, "SequenceInsert", "Concat") and len(node.inputs) == 2
        is_filled = (
            is_onnx_op(node, "ScatterND")
            and variable.operands[0] is own
            and operand(node, 1) in is_stepping
            and node.attributes.get_string("reduction", "none") == "none"
        )
        return Collector(variable, node) if is_joined or is_filled else None

    def frame(self, t: Tensors) -> tuple[Rows, tuple[int, Linear]]:
        """Return a step's output, with the axis and the index at which it is written."""
        if self.node.op_type != "ScatterND":
            [item] = (x for x in self.variable.operands if x is not self.variable.value)
            return t.rows(item), (self.node.attributes.get_int("axis", 0), STEP)
        try:
            rows, axis, position = written_frame(t, self.node, self.variable.dims(t.f.scope.shapes))
        except NotLinear:
            raise Refusal("writes something else than one whole frame at each step") from None
        return rows, (axis, position)

    def results(
        self, s: Scope, steps: ir.Value, layout: Layout, place: tuple[int, Linear], count: TripCount
    ) -> Results:
        """Return what takes the place of the final variable, given the outputs of all steps."""
        initial, final, (axis, position) = self.variable.initial, self.variable.final, place
        if self.node.op_type == "SequenceInsert":
            return self._lists(s, steps, layout)
        if self.node.op_type == "Concat":
            if self.variable.operands[0] is self.variable.value:
                return {
                    final: s("Concat", initial, merged_steps(s, steps, layout, axis), axis=axis)
                }
            joined = merged_steps(s, flipped(s, steps, 0), layout, axis)
            return {final: s("Concat", joined, initial, axis=axis)}
        rank = layout.rank + 1
        if not count.is_all_of(self.variable.dims(s.shapes)[axis], position):
            indices = s("Unsqueeze", count.positions(s, position), (1,))
            steps = s("ScatterND", moved_axis(s, initial, rank, axis, 0), indices, steps)
        return {final: moved_axis(s, steps, rank, 0, axis)}

    def _lists(self, s: Scope, steps: ir.Value, layout: Layout) -> Results:
        start, final = self.variable.initial.producer(), self.variable.final
        if not (start and is_onnx_op(start, "SequenceEmpty", "SequenceConstruct")):
            raise Refusal("appends to a list that other nodes have filled")
        # The items with which a list starts need not have the shape of a step's.
        items, listed = list(filter(None, start.inputs)), s("SplitToSequence", steps, keepdims=0)
        for item in reversed(items):
            listed = s("SequenceInsert", listed, item, s.scalar(Linear()))
        # Lists are slow, and TensorRT has none. So the nodes that join this one are replaced too.
        results = {final: listed}
        for user in final.consumers():
            if (
                is_onnx_op(user, "ConcatFromSequence")
                and is_used(user.outputs[0])
                and user.graph is final.graph
            ):
                axis = user.attributes.get_int("axis", 0)
                if user.attributes.get_int("new_axis"):
                    first = [s("Unsqueeze", item, (axis,)) for item in items]
                    joined = moved_axis(s, steps, layout.rank + 1, 0, axis)
                else:
                    first, joined = items, merged_steps(s, steps, layout, axis)
                if first:
                    joined = s("Concat", *first, joined, axis=axis)
                results[user.outputs[0]] = s.g("Identity", joined)
        return results
