"""Finding what encloses a node and what decides a branch, and moving nodes out of subgraphs."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from trtrnn.export.graph.editing import Editor, all_values, is_stock


class Dependencies(NamedTuple):
    """The model's inputs that a value is computed from."""

    values: list[ir.Value]
    shapes: list[ir.Value]
    """Those of which it reads the shape, or the shape of something computed from them."""


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def nodes_inside(node: ir.Node) -> list[ir.Node]:
    """Return those of its subgraphs, at any depth."""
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
            node = owners.get(value.graph)  # a loop's variable comes from all that the loop reads
        if node is not None:
            sources = [*node.inputs, *(v for graph in subgraphs(node) for v in graph.outputs)]
            pending += [(v, through_shape or is_stock(node, "Shape", "Size")) for v in sources]
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    return Dependencies(*([v for v in inputs if (v, flag) in seen] for flag in (False, True)))


def make_names_unique(model: ir.Model) -> None:
    """Sibling subgraphs may share names, which would collide once their nodes move out."""
    for graph in model.graphs():
        for value in graph.outputs:
            if value.producer() is None and not (value.is_graph_input() or value.is_initializer()):
                raise ValueError(
                    f"the model is not valid ONNX: its graph {graph.name!r} returns "
                    f"{value.name!r}, which it does not compute"
                )
    editor, seen = Editor(model), set[str | None]()
    for value in dict.fromkeys(all_values(model)):
        if value.name and value.name in seen:
            value.name = editor.name(value.name)
        seen.add(value.name)
    seen.clear()
    for node in model.graph.all_nodes():
        if node.name and node.name in seen:
            node.name = editor.name(node.name)
        seen.add(node.name)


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
