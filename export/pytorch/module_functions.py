"""One function for all nodes of a registered module, whose instances may compute differently."""

import collections
import functools
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from trtrnn.export.graph.editing import all_values
from trtrnn.export.graph.fallbacks.builder import Builder, Values
from trtrnn.export.pytorch.registration import VARIANT


def attach_variants(model: ir.Model, bodies: Mapping[ir.Node, ir.Model]) -> None:
    """TensorRT-RTX ignores overloads, so bodies that differ become branches on an attribute."""
    groups = collections.defaultdict(list)
    for node in bodies:
        groups[node.op_identifier()].append(node)
    for (domain, op_type, _), nodes in groups.items():
        counts = {(len(node.inputs), len(node.outputs)) for node in nodes}
        if len(counts) > 1:
            raise ValueError(
                f"all {op_type} nodes must have the same numbers of inputs and outputs, got "
                f"{sorted(counts)}. Register a class of its own for each form."
            )
        forms = {node: _form(bodies[node], "value") for node in nodes}
        distinct = {repr(form): bodies[node] for node, form in forms.items()}
        for node in nodes:
            del node.attributes[VARIANT]
            if len(distinct) > 1:
                node.attributes.add(ir.AttrInt64(VARIANT, list(distinct).index(repr(forms[node]))))

        g = Builder()
        branches = [
            functools.partial(_emit, g, *_form(body, f"variant{i}"))
            for i, body in enumerate(distinct.values())
        ]
        opsets = {d: v for body in distinct.values() for d, v in body.opset_imports.items()}
        inputs = [f"in{i}" for i in range(len(nodes[0].inputs))]
        outputs = {f"out{i}": value for i, value in enumerate(g.choose(VARIANT, *branches))}
        attributes = sorted({name for node in nodes for name in node.attributes})
        proto = g.function(domain, op_type, inputs, outputs, attributes, opsets)
        function = ir.serde.deserialize_function(proto)
        model.functions[function.identifier()] = function
        model.opset_imports.update(opsets)


def _form(body: ir.Model, prefix: str) -> tuple[Sequence[onnx.NodeProto], Values]:
    """Its nodes and outputs, with weights as nodes, and names that depend only on their order."""
    graph = body.graph
    for i, value in enumerate(list(all_values(body))):
        value.name = f"in{i}" if i < len(graph.inputs) else f"{prefix}_{i}"
    for node in graph.all_nodes():
        node.name = None
    proto = ir.to_proto(graph)
    weights = [onnx.helper.make_node("Constant", [], [t.name], value=t) for t in proto.initializer]
    return [*weights, *proto.node], [output.name for output in proto.output]


def _emit(g: Builder, nodes: Sequence[onnx.NodeProto], outputs: Values) -> Values:
    g.nodes.extend(nodes)
    return outputs
