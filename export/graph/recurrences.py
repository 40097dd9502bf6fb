"""One description for every kind of recurrent node: ONNX's, ONNX Runtime's and trtrnn's."""

from typing import NamedTuple

import onnx_ir as ir

from trtrnn.export.graph.cell_nodes import is_cell
from trtrnn.export.graph.data_flow import carried, operand
from trtrnn.export.graph.queries import is_onnx_op
from trtrnn.export.graph.stock import STOCK
from trtrnn.native import DOMAIN, core

# ONNX Runtime's own recurrent operators, whose first seven inputs and all outputs are an LSTM's.
CONTRIB_DOMAIN, CONTRIB_LSTMS = "com.microsoft", ("DynamicQuantizeLSTM", "AttnLSTM")


class State(NamedTuple):
    """A state of a recurrence. Either end is None if the node omits it."""

    initial: ir.Value | None
    final: ir.Value | None


class Layer(NamedTuple):
    """A node that runs a cell over a sequence."""

    sequence: ir.Value | None
    batch_first: bool
    lengths: ir.Value | None
    states: list[State]
    state_batch_axis: int


def layer_of(node: ir.Node) -> Layer | None:
    """Describe a recurrent node. Return None for any other, and for a loop."""
    if is_onnx_op(node, *STOCK) or (
        node.domain == CONTRIB_DOMAIN and node.op_type in CONTRIB_LSTMS
    ):
        finals = dict(enumerate(node.outputs))
        states = [State(operand(node, 5 + i), finals.get(1 + i)) for i in range(2)]
        batch_first = _is_set(node, "layout")
        return Layer(operand(node, 0), batch_first, operand(node, 4), states, int(not batch_first))
    if node.domain == DOMAIN and (op := core().nodes.get(node.op_type)):
        # The op table names the initial states h0 and c0, and lists the final ones in their order.
        ports = {port.name: value for port, value in zip(op.inputs, node.inputs, strict=False)}
        initial = [value for name, value in ports.items() if name.endswith("0")]
        if states := list(map(State, initial, node.outputs[1:])):
            states = _parts(*states) if is_cell(node) else states
            lengths = ports.get("padding") if _is_set(node, "padding_form") else None
            return Layer(operand(node, 0), _is_set(node, "batch_first"), lengths, states, -2)
    return None


def states_of(node: ir.Node) -> list[State]:
    """Return the states of a recurrent node or of a loop. No other node has any."""
    layer = layer_of(node)
    return layer.states if layer else [State(*ends) for ends in carried(node)]


def _parts(joined: State) -> list[State]:
    """Return each state of a cell, if the graph joins them for its node and then splits them."""
    join = joined.initial and joined.initial.producer()
    while join and is_onnx_op(join, "Cast"):
        join = join.inputs[0] and join.inputs[0].producer()
    readers = joined.final.consumers() if joined.final else ()
    if join and is_onnx_op(join, "Concat") and len(readers) == 1:
        [split] = readers
        axes = {node.attributes.get_int("axis", 0) for node in (join, split)}
        if (
            is_onnx_op(split, "Split")
            and len(split.outputs) == len(join.inputs)
            and axes <= {1, -1}
        ):
            return list(map(State, join.inputs, split.outputs))
    return [joined]


def _is_set(node: ir.Node, name: str) -> bool:
    return name in node.attributes and bool(node.attributes[name].value)
