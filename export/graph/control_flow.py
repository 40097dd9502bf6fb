"""Finding what encloses a node and what decides a branch, and moving nodes out of subgraphs."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from trtrnn.export.graph.queries import is_onnx_op


class Dependencies(NamedTuple):
    """The model's inputs that a value is computed from."""

    values: list[ir.Value]
    """The inputs whose elements it depends on."""
    shapes: list[ir.Value]
    """The inputs that it depends on through a Shape or Size node."""


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def nodes_inside(node: ir.Node) -> list[ir.Node]:
    """Return the nodes in this node's subgraphs, at any depth."""
    return [inner for graph in subgraphs(node) for inner in graph.all_nodes()]


def enclosing_nodes(model: ir.Model) -> dict[ir.Node, tuple[ir.Node, ...]]:
    """Map each node to the If, Loop and Scan nodes around it, outermost first."""

    def walk(
        graph: ir.Graph, around: tuple[ir.Node, ...]
    ) -> Iterator[tuple[ir.Node, tuple[ir.Node, ...]]]:
        for node in graph:
            yield node, around
            for inner in subgraphs(node):
                yield from walk(inner, (*around, node))

    return dict(walk(model.graph, ()))


def condition_dependencies(model: ir.Model, branching: ir.Node) -> Dependencies:
    """Trace the condition of an If node back to the model's inputs."""
    owners = {graph: node for node in model.graph.all_nodes() for graph in subgraphs(node)}
    seen: set[tuple[ir.Value, bool]] = set()
    pending = [(branching.inputs[0], False)]
    while pending:
        value, through_shape = pending.pop()
        if value is None or (value, through_shape) in seen:
            continue
        seen.add((value, through_shape))
        node = value.producer()
        if value.is_graph_input() and isinstance(value.graph, ir.Graph):
            # A loop's variable depends on everything that the loop reads.
            node = owners.get(value.graph)
        if node is not None:
            sources = [*node.inputs, *(v for graph in subgraphs(node) for v in graph.outputs)]
            pending += [(v, through_shape or is_onnx_op(node, "Shape", "Size")) for v in sources]
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    return Dependencies(*([v for v in inputs if (v, flag) in seen] for flag in (False, True)))


def move_before(anchor: ir.Node, nodes: Iterable[ir.Node]) -> None:
    """Move nodes out of the anchor's subgraphs, with the weights of those subgraphs that they read.

    The nodes must be in order, and none may produce an output of its subgraph.
    """
    target = anchor.graph
    assert isinstance(target, ir.Graph)
    inner = _graphs_inside(anchor)
    for node in list(nodes):
        assert node.graph is not None
        left = inner - _graphs_inside(node)
        for value in (v for reader in (node, *nodes_inside(node)) for v in reader.inputs):
            if value is not None and value.is_initializer() and value.graph in left:
                move_weight(value, target)
        node.graph.remove(node)
        target.insert_before(anchor, node)


def _graphs_inside(node: ir.Node) -> set[ir.Graph]:
    return {graph for owner in (node, *nodes_inside(node)) for graph in subgraphs(owner)}


def move_weight(value: ir.Value, target: ir.Graph) -> None:
    assert isinstance(value.graph, ir.Graph)
    del value.graph.initializers[str(value.name)]
    target.register_initializer(value)
