"""Changing a model so that a run shows which of its subgraphs ran, and never aborts in a GRU."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtrnn.export.graph.control_flow import subgraphs
from trtrnn.export.graph.editing import Editor
from trtrnn.export.graph.queries import default_opset, is_onnx_op

# The name of each guard starts with this, and a runtime's error names the node that failed.
GUARD = "trtrnn_sequence_guard"


def add_counters(model: ir.Model, graphs: Sequence[ir.Graph]) -> str:
    """Add an output that counts how often each of these subgraphs ran, and return its name."""
    editor = Editor(model)

    def append(graph: ir.Graph, op_type: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, name=editor.name(op_type))  # type: ignore[arg-type]
        node.outputs[0].name = editor.name("count")
        graph.append(node)
        return node.outputs[0]

    def count(graph: ir.Graph) -> None:
        own = np.array([graph is counted for counted in graphs], np.float32)
        parts = []
        for node in [node for node in graph if is_onnx_op(node, "If", "Loop", "Scan")]:
            inner = [g for child in subgraphs(node) for g in (child, *child.subgraphs())]
            if set(graphs).isdisjoint(inner):
                continue
            for child in subgraphs(node):
                count(child)
            part = _new_output(node, editor.name("count"))
            # A loop stacks the counts of its steps.
            if node.op_type != "If" and default_opset(model) < 13:
                part = append(graph, "ReduceSum", part, axes=[0], keepdims=0)
            elif node.op_type != "If":
                axes = append(graph, "Constant", value=ir.tensor(np.zeros(1, np.int64)))
                part = append(graph, "ReduceSum", part, axes, keepdims=0)
            parts.append(part)
        total = append(graph, "Sum", append(graph, "Constant", value=ir.tensor(own)), *parts)
        total.dtype, total.shape = ir.DataType.FLOAT, ir.Shape(own.shape)
        graph.outputs.append(total)

    count(model.graph)
    return str(model.graph.outputs[-1].name)


def _new_output(node: ir.Node, name: str) -> ir.Value:
    """Give an If, Loop or Scan one more output, for the one that its subgraphs have gained."""
    for key in node.attributes.keys() & {"scan_output_axes", "scan_output_directions"}:
        node.attributes[key] = ir.AttrInt64s(key, [*node.attributes[key].as_ints(), 0])
    node.resize_outputs(len(node.outputs) + 1)
    node.outputs[-1].name = name
    return node.outputs[-1]


def add_guards(model: ir.Model) -> None:
    """Make the model fail with an error before a stock GRU gets an empty sequence.

    ONNX Runtime's GRU would abort the process.
    """
    g = Editor(model)
    for node in [node for node in model.graph.all_nodes() if is_onnx_op(node, "GRU")]:
        g.before(node)
        x, axis = node.inputs[0], node.attributes.get_int("layout", 0)
        assert x is not None
        zero = g("Constant", value=ir.tensor(np.zeros(1, np.int64)))
        [first] = g.add(ir.node("Gather", [x, zero], {"axis": axis}, name=g.name(GUARD))).outputs
        node.replace_input_with(0, g("Add", x, g("Sub", first, first)))
