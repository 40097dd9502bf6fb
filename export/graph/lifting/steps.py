"""Finding the nodes of an LSTM or GRU step in plain operators, and the steps that repeat it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtrnn.export.graph.data_flow import operand
from trtrnn.export.graph.lifting.scope import Scope
from trtrnn.export.graph.queries import is_onnx_op
from trtrnn.export.graph.written_cells import Cell

_PRODUCTS = ("MatMul", "Gemm")
_WITHIN_A_STEP = (
    *("Add", "Sub", "Mul", "Sigmoid", "HardSigmoid", "Tanh", "Clip", "LayerNormalization"),
    *("Split", "Slice", "Identity"),
)

Match = dict[ir.Value, ir.Value]
"""Maps the values of one step to those of another."""


class Step(NamedTuple):
    nodes: list[ir.Node]
    """These are in order."""
    inputs: list[ir.Value]
    """What they read from other nodes, without the constants."""
    results: list[ir.Value]

    @property
    def products(self) -> list[ir.Node]:
        return [node for node in self.nodes if is_onnx_op(node, *_PRODUCTS)]

    def nodes_in(self, match: Match) -> set[ir.Node | None]:
        return {twin.producer() for value, twin in match.items() if value.producer() in self.nodes}

    def is_closed(self, match: Match) -> bool:
        """Return whether other nodes read nothing of a matching step but its results."""
        nodes, results = self.nodes_in(match), {match[value] for value in self.results}
        inner = (value for node in nodes if node for value in node.outputs if value not in results)
        return all(not v.is_graph_output() and nodes.issuperset(v.consumers()) for v in inner)


def step_of(s: Scope, cell: Cell, other_results: set[ir.Value]) -> Step:
    """Return the nodes from a cell's products to its results, short of the other cells' results."""
    ends = {state.initial for state in cell.states} | other_results - {*cell.results}
    found = _upstream(cell.results, ends, cell.update.graph)
    inside: dict[ir.Node, None] = {}
    for node in found:
        makers = [value.producer() for value in filter(None, node.inputs)]
        if is_onnx_op(node, *_PRODUCTS) and _serves_only(node, found):
            inside |= dict.fromkeys(m for m in makers if m in found and is_onnx_op(m, "Concat"))
            inside[node] = None
        elif any(maker in inside for maker in makers):
            inside[node] = None
    reads = dict.fromkeys(value for node in inside for value in filter(None, node.inputs))
    inputs = [v for v in reads if v.producer() not in inside and s.array(v) is None]
    return Step(list(inside), inputs, cell.results)


def _upstream(
    results: Sequence[ir.Value], ends: set[ir.Value | None], graph: object
) -> dict[ir.Node, None]:
    """Return, in order, the nodes that may be of one step with these results."""
    order: dict[ir.Node, None] = {}

    def visit(value: ir.Value | None, op_types: Sequence[str]) -> None:
        node = value and value.producer()
        if not node or node in order or value in ends or node.graph is not graph:
            return
        if is_onnx_op(node, *op_types):
            for index, each in enumerate(node.inputs):
                if node.op_type != "Concat" and (node.op_type not in _PRODUCTS or index == 2):
                    visit(each, (*_WITHIN_A_STEP, *_PRODUCTS))
                # Before a product lie the Concat of x and h, and a GRU's reset of h.
                elif _is_reset(each, ends):
                    visit(each, ["Mul"])
                elif node.op_type != "Concat" and index == 0:
                    visit(each, ["Concat"])
            order[node] = None

    for result in results:
        visit(result, _WITHIN_A_STEP)
    return order


def _is_reset(value: ir.Value | None, ends: set[ir.Value | None]) -> bool:
    node = value and value.producer()
    return bool(node and is_onnx_op(node, "Mul") and not ends.isdisjoint(node.inputs))


def _serves_only(product: ir.Node, nodes: Iterable[ir.Node]) -> bool:
    """Return whether a product is this step's alone, unlike one that is split among all steps."""
    pending = [product]
    for node in pending:
        for user in (user for value in node.outputs for user in value.consumers()):
            if user not in nodes:
                return False
            if is_onnx_op(user, "Add", "Split", "Slice") and node.op_type not in ("Split", "Slice"):
                pending.append(user)
    return True


def matched(s: Scope, step: Step, results: Sequence[ir.Value]) -> Match | None:
    """Return each of a step's values in the step with these results, if the two are alike."""
    if len(results) != len(step.results):
        return None
    match: Match = {}
    pending = list(zip(step.results, results, strict=True))
    for own, other in pending:
        if own in match:
            if match[own] is not other and not _are_equal(s, match[own], other):
                return None
            continue
        match[own] = other
        node, twin = own.producer(), other.producer()
        if node not in step.nodes:
            if own not in step.inputs and not _are_equal(s, own, other):
                return None
        elif twin is None or node is None or _form(node, own) != _form(twin, other):
            return None
        else:
            pending += [(x, y) for i, x in enumerate(node.inputs) if x and (y := operand(twin, i))]
    return match


def _form(node: ir.Node, value: ir.Value) -> object:
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    ports = [each is None for each in node.inputs], len(node.outputs), value.index()
    return node.op_identifier(), node.graph, attributes, ports


def _are_equal(s: Scope, a: ir.Value, b: ir.Value) -> bool:
    if a is b:
        return True
    first, second = s.array(a), s.array(b)
    return first is not None and second is not None and np.array_equal(first, second)
