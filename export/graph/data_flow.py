"""Following values through a model's nodes, and into and out of its subgraphs."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import onnx_ir as ir
from numpy.typing import NDArray

from trtrnn.export.graph.control_flow import subgraphs
from trtrnn.export.graph.onnx_api import MOST_SHAPE_ELEMENTS
from trtrnn.export.graph.queries import LAYOUT_OPS, is_onnx_op

# Whether a walk may go between this input of a node and the node's outputs.
Passes = Callable[[ir.Node, int], bool]

_COPYING_OPS = LAYOUT_OPS | {
    *("Cast", "CastLike", "Flatten", "Split", "Tile", "GatherElements", "GatherND"),
    *("SplitToSequence", "SequenceAt", "ConcatFromSequence"),
}


def copies(node: ir.Node, index: int) -> bool:
    """Return whether the node's outputs hold elements of this input, at most in another type."""
    if is_onnx_op(node, "Where"):
        return index > 0
    joins = is_onnx_op(node, "Concat", "SequenceConstruct")
    return joins or (index == 0 and is_onnx_op(node, *_COPYING_OPS))


def reads_elements(node: ir.Node, index: int) -> bool:
    """Return whether the node's outputs depend on more of this input than its shape or type."""
    return not (is_onnx_op(node, "Shape", "Size") or (is_onnx_op(node, "CastLike") and index > 0))


def anything(node: ir.Node, index: int) -> bool:
    return True


class Edge(NamedTuple):
    """A step from one value to another. It has no node if it only enters or leaves a subgraph."""

    source: ir.Value
    target: ir.Value
    node: ir.Node | None = None
    operand: int = 0


class DataFlow:
    """The edges between the values of a model from `read_structure`."""

    def __init__(self, model: ir.Model) -> None:
        self.nodes = list(model.graph.all_nodes())
        self.inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        self.outputs = list(model.graph.outputs)
        loops = (node for node in self.nodes if is_onnx_op(node, "Loop"))
        self.step_numbers = {v for n in loops for body in subgraphs(n) for v in body.inputs[:1]}
        self._leaving: dict[ir.Value, list[Edge]] = defaultdict(list)
        self._entering: dict[ir.Value, list[Edge]] = defaultdict(list)
        for edge in (edge for node in self.nodes for edge in _edges(node)):
            self._leaving[edge.source].append(edge)
            self._entering[edge.target].append(edge)

    def walk(self, start: ir.Value, passes: Passes) -> Iterator[Edge]:
        """Yield the edge by which each value is first reached from `start`, nearest first."""
        seen, pending = {start}, deque([start])
        while pending:
            for edge in self._leaving[pending.popleft()]:
                if edge.target not in seen and _is_open(edge, passes):
                    seen.add(edge.target)
                    pending.append(edge.target)
                    yield edge

    def downstream(self, start: ir.Value, passes: Passes) -> set[ir.Value]:
        """Return `start` and the values that it reaches."""
        return {start, *(edge.target for edge in self.walk(start, passes))}

    def upstream(self, ends: Iterable[ir.Value | None], passes: Passes) -> list[ir.Value]:
        """Return `ends` and the values that reach them, nearest first."""
        found = [value for value in ends if value is not None]
        seen = set(found)
        for value in found:
            for edge in self._entering[value]:
                if edge.source not in seen and _is_open(edge, passes):
                    seen.add(edge.source)
                    found.append(edge.source)
        return found

    def constant(self, value: ir.Value | None) -> NDArray[Any] | None:
        """Return the small constant that `value` is a copy of, or None if it is anything else."""
        origins = [
            origin
            for origin in self.upstream([value], copies)
            if not any(_is_open(edge, copies) for edge in self._entering[origin])
        ]
        if len(origins) != 1 or origins[0] in self.inputs:
            return None
        tensor = ir.convenience.get_const_tensor(origins[0])
        if tensor is None or not 0 < tensor.size <= MOST_SHAPE_ELEMENTS:
            return None
        return None if tensor.dtype == ir.DataType.STRING else tensor.numpy()


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """Return an input of the node, or None if the node omits it."""
    return node.inputs[index] if index < len(node.inputs) else None


def carried(node: ir.Node) -> list[tuple[ir.Value | None, ir.Value]]:
    """Return the initial and the final value of each variable that a Loop or a Scan carries."""
    if is_onnx_op(node, "Loop"):
        initial = node.inputs[2:]
    elif is_onnx_op(node, "Scan"):
        initial = node.inputs[: len(node.inputs) - node.attributes.get_int("num_scan_inputs", 0)]
    else:
        return []
    return list(zip(initial, node.outputs, strict=False))


def _is_open(edge: Edge, passes: Passes) -> bool:
    return edge.node is None or passes(edge.node, edge.operand)


def _edges(node: ir.Node) -> Iterator[Edge]:
    for index, value in enumerate(node.inputs):
        if value is not None:
            yield from (Edge(value, output, node, index) for output in node.outputs)
    # The body of a Loop also takes the step's number and a condition, and returns the condition.
    ins, outs = (2, 1) if is_onnx_op(node, "Loop") else (0, 0)
    for graph in subgraphs(node):
        results, variables = graph.outputs[outs:], graph.inputs[ins:]
        for sources, targets in (
            (node.inputs[ins:], variables),
            (results[: len(carried(node))], variables),
            (results, node.outputs),
        ):
            pairs = zip(sources, targets, strict=False)
            yield from (Edge(source, target) for source, target in pairs if source is not None)
