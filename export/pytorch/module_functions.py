"""Writing the one function that all nodes of a registered module class share."""

import collections
import functools
from collections.abc import Mapping

import onnx_ir as ir

from trtrnn.export.graph.fallbacks.builder import Builder, Values, function_attribute
from trtrnn.export.graph.queries import all_values
from trtrnn.export.graph.storage import serialized
from trtrnn.export.pytorch.registration import VARIANT


def attach_variants(model: ir.Model, bodies: Mapping[ir.Node, ir.Model]) -> None:
    """Add a function for each operator, given the traced `forward` of each of its nodes.

    Instances of one class may compute different things. TensorRT-RTX ignores function overloads,
    so bodies that differ become branches on an attribute. The bodies are taken apart.
    """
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
        keys = {node: _comparison_key(bodies[node]) for node in nodes}
        distinct = {key: bodies[node] for node, key in keys.items()}
        for node in nodes:
            del node.attributes[VARIANT]
            if len(distinct) > 1:
                node.attributes.add(ir.AttrInt64(VARIANT, list(distinct).index(keys[node])))

        g, inputs = Builder(), [ir.Value(name=f"in{i}") for i in range(len(nodes[0].inputs))]
        branches = [
            functools.partial(_move_nodes, g, body, inputs, f"variant{i}")
            for i, body in enumerate(distinct.values())
        ]
        opsets = {d: v for body in distinct.values() for d, v in body.opset_imports.items()}
        outputs = {f"out{i}": value for i, value in enumerate(g.choose(VARIANT, *branches))}
        names = sorted({name for node in nodes for name in node.attributes})
        attributes = map(function_attribute, names)
        function = g.function(domain, op_type, inputs, outputs, attributes, opsets)
        model.functions[function.identifier()] = function
        model.opset_imports.update(opsets)


def _comparison_key(body: ir.Model) -> bytes:
    """Return bytes that are equal for bodies that differ only in names, types and shapes."""
    _normalize(body, "value")
    return serialized(body)


def _normalize(body: ir.Model, prefix: str) -> None:
    """Name the values by their order, and drop the nodes' names and the example's shapes."""
    for i, value in enumerate(list(all_values(body))):
        value.name = f"{prefix}_{i}"
        if value.graph is body.graph:
            value.type = value.shape = None
    for node in body.graph.all_nodes():
        node.name = ""


def _move_nodes(g: Builder, body: ir.Model, inputs: Values, prefix: str) -> Values:
    """Move the body's nodes into the builder, connect them to `inputs`, and return the outputs."""
    _normalize(body, prefix)
    graph = body.graph
    replacements = dict(zip(graph.inputs, inputs, strict=True))
    for name, weight in graph.initializers.items():  # A function cannot have initializers.
        replacements[weight] = output = ir.Value(name=name)
        attributes = {"value": weight.const_value}
        g.nodes.append(ir.node("Constant", [], attributes, outputs=[output], name=""))
    outputs, nodes = [replacements.get(value, value) for value in graph.outputs], list(graph)
    graph.outputs.clear()
    ir.convenience.replace_all_uses_with(list(replacements), list(replacements.values()))
    graph.remove(nodes)
    g.nodes.extend(nodes)
    return outputs
