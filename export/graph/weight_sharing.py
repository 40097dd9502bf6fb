"""Storing once the weights that layer nodes in different branches share."""

from collections import defaultdict

import onnx_ir as ir

from trtrnn.export.graph.control_flow import subgraphs
from trtrnn.export.graph.editing import Editor, fingerprint, rewire
from trtrnn.export.graph.layers import (
    CONSTANT_WEIGHTS,
    PACKED,
    layer_nodes,
    named_inputs,
    port_index,
    set_attribute,
)
from trtrnn.export.graph.queries import constant

# A branch takes time for each outer value that it reads, so smaller arrays keep their copies.
SMALLEST_SHARED = 4096


def share_weights(model: ir.Model) -> None:
    """Move equal weights of layers in several graphs to the innermost graph around them all."""
    owners = {graph: node for node in model.graph.all_nodes() for graph in subgraphs(node)}
    if not owners:
        return
    users = defaultdict(list)
    for layer in layer_nodes(model):
        inputs = named_inputs(layer)
        arrays = {name: constant(inputs[name]) for name in inputs if name.startswith(PACKED)}
        if all(array is not None for array in arrays.values()):
            for name, array in arrays.items():
                if array is not None and array.nbytes >= SMALLEST_SHARED:
                    users[fingerprint(array)].append((layer, name, array))

    def path_to(node: ir.Node) -> list[ir.Node]:
        return [*path_to(owners[node.graph]), node] if node.graph in owners else [node]

    g = Editor(model)
    for group in users.values():
        if len({layer.graph for layer, _, _ in group}) == 1:
            continue
        levels = zip(*(path_to(layer) for layer, _, _ in group), strict=False)
        g.before(
            [first for first, *rest in levels if all(n.graph is first.graph for n in rest)][-1]
        )
        weight = g.weight(group[0][2], group[0][1])
        for layer, name, _ in group:
            rewire(layer, port_index(layer, name), weight)
            set_attribute(layer, CONSTANT_WEIGHTS, 1)
