"""What Scan and Loop share: the work that leaves their body, and the variables that they carry."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from trtrnn.cell.errors import Refusal
from trtrnn.export.graph.control_flow import subgraphs
from trtrnn.export.graph.data_flow import carried
from trtrnn.export.graph.editing import UNFOLDED_OPS, Editor
from trtrnn.export.graph.lifting.lowering import Rows
from trtrnn.export.graph.lifting.shapes import Dims, Shapes
from trtrnn.export.graph.lifting.tensors import Tensors
from trtrnn.export.graph.queries import constant, is_onnx_op, values_of


class Variable(NamedTuple):
    """A value that a loop carries: before the loop, in the body, after a step, and at the end."""

    initial: ir.Value
    value: ir.Value
    update: ir.Value
    final: ir.Value

    @property
    def is_invariant(self) -> bool:
        return self.update is self.value

    @property
    def operands(self) -> list[ir.Value]:
        """The inputs of the node that computes the update."""
        node = self.update.producer()
        return [_without_identities(x) for x in node.inputs if x] if node else []

    def dims(self, shapes: Shapes) -> Dims:
        return shapes.completed(shapes.dims(self.initial, self.value), self.initial, self.value)

    def as_state(self, t: Tensors) -> Rows:
        shapes = t.f.scope.shapes
        return t.f.state(self.initial, self.dims(shapes), shapes.dtype(self.initial))


def body_of(node: ir.Node) -> tuple[ir.Graph, list[Variable]]:
    """Return a Scan's or a Loop's body and variables. The node gets the outputs that it omits."""
    ins, outs = (2, 1) if node.op_type == "Loop" else (0, 0)
    bodies = subgraphs(node)
    if len(bodies) != 1 or len(bodies[0].inputs) != len(node.inputs):
        raise Refusal("has no body that fits its inputs")
    [body] = bodies
    if len(body.outputs) != outs + len(node.outputs) or not all(node.inputs[ins:]):
        raise Refusal("has no body that fits its outputs")
    variables = [
        Variable(initial, value, _without_identities(update), final)
        for (initial, final), value, update in zip(
            carried(node), body.inputs[ins:], body.outputs[outs:], strict=False
        )
        if initial
    ]
    if all(variable.is_invariant for variable in variables):
        raise Refusal("carries no state, and so is no recurrence")
    return body, variables


def _without_identities(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and is_onnx_op(node, "Identity") and node.inputs[0]:
        value = node.inputs[0]
    return value


def hoist(g: Editor, body: ir.Graph, variables: Sequence[Variable]) -> dict[ir.Value, ir.Value]:
    """Copy out of the body all that is the same at every step, and return each value's copy."""
    hoisted = {v.value: v.initial for v in variables if v.is_invariant}
    graphs = [body, *body.subgraphs()]
    inner = {value for graph in graphs for value in values_of(graph)}
    for value in (value for graph in graphs for value in graph.initializers.values()):
        if (array := constant(value)) is not None:
            hoisted[value] = g.weight(array, "weight")
    for node in body.all_nodes():
        is_pure = not node.domain and node.op_type not in UNFOLDED_OPS
        if is_pure and all(value in hoisted or value not in inner for value in node.inputs):
            inputs = [value and hoisted.get(value, value) for value in node.inputs]
            attributes, count = node.attributes.values(), len(node.outputs)
            copy = g.add(ir.Node("", node.op_type, inputs, attributes, num_outputs=count))
            hoisted.update(zip(node.outputs, copy.outputs, strict=True))
    return hoisted
