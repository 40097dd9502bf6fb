"""Lifting all of a model's loops and written-out steps, and noting why the others stay."""

import contextlib
from typing import NamedTuple

import onnx_ir as ir

from trtrnn.cell.errors import Refusal
from trtrnn.export.graph.cell_nodes import is_cell
from trtrnn.export.graph.control_flow import nodes_inside, subgraphs
from trtrnn.export.graph.data_flow import DataFlow, reads_elements
from trtrnn.export.graph.editing import Editor, inline_functions, make_names_unique
from trtrnn.export.graph.lifting.chains import chain_from
from trtrnn.export.graph.lifting.loops import lift_loop
from trtrnn.export.graph.lifting.scans import lift_scan
from trtrnn.export.graph.lifting.scope import MALFORMED, scope_before
from trtrnn.export.graph.lifting.shapes import Declared, Shapes
from trtrnn.export.graph.lifting.unrolled import lift_chain
from trtrnn.export.graph.opset import upgraded
from trtrnn.export.graph.queries import (
    all_nodes,
    custom_nodes,
    functions_containing,
    is_fallback,
    is_loop,
    is_onnx_op,
    is_used,
    name_of,
)
from trtrnn.export.graph.written_cells import Cell, written_cells

_INVALID = "the file is not valid ONNX"
IN_A_MAP = "is in a SequenceMap, where ONNX Runtime cannot load a fallback"
_LIFTS = {"Scan": lift_scan, "Loop": lift_loop}


class Lifted(NamedTuple):
    model: ir.Model
    replaced: list[str]
    """The names of the new nodes."""
    left: list[tuple[str, str]]
    """The name of each recurrence that stays, and the reason."""


def lift_recurrences(source: ir.Model, declared: Declared, *, quantizes: bool) -> Lifted:
    """Return a copy of the model with cell nodes, or the model itself if nothing can be lifted.

    `quantizes` says that the cells' weights will be narrowed, which makes more of them faster.
    """
    found = [*filter(is_loop, all_nodes(source)), *(cell.update for cell in _cells(source))]

    # A function may hold a loop, or the candidate of a written-out step.
    def is_wanted(node: ir.Node) -> bool:
        return is_loop(node) or is_onnx_op(node, "Tanh")

    if not (found or functions_containing(source, is_wanted, skip=_must_stay)):
        return Lifted(source, [], [])
    try:
        model = source.clone()
        inline_functions(model, functions_containing(model, is_wanted, skip=_must_stay))
        make_names_unique(model := upgraded(model))
    except MALFORMED as error:
        reason = str(error).removesuffix(".") if type(error) is ValueError else _INVALID
        return Lifted(source, [], [(name_of(node), reason) for node in found])
    lifted, g = Lifted(model, [], []), Editor(model)
    _lift_loops(lifted, g, declared, model.graph)
    _lift_steps(lifted, g, Shapes(model, declared), quantizes=quantizes)
    for function in (f for f in model.functions.values() if not is_fallback(f)):
        for node in filter(is_loop, function.all_nodes()):
            reason = f"it is in the function {function.name}, for which a plugin may stand"
            lifted.left.append((name_of(node), reason))
    if not lifted.replaced:
        return lifted._replace(model=source)
    # ONNX Runtime runs a loop despite an example's sizes before it, but not a cell's fallback.
    operands = [x for node in filter(is_cell, custom_nodes(model)) for x in node.inputs if x]
    with contextlib.suppress(Refusal):
        Shapes(model, declared).forget_examples(DataFlow(model).upstream(operands, reads_elements))
    return lifted


def nodes_in_maps(model: ir.Model) -> set[ir.Node]:
    maps = (node for node in model.graph.all_nodes() if is_onnx_op(node, "SequenceMap"))
    return {inner for node in maps for inner in nodes_inside(node)}


def _must_stay(function: ir.Function) -> bool:
    return is_fallback(function) or "plugin_namespace" in function.attributes


def _lift_loops(lifted: Lifted, g: Editor, declared: Declared, graph: ir.Graph) -> None:
    """Lift a graph's loops, and look for more inside those that stay and inside branches."""
    for node in list(graph):
        if is_loop(node) and any(map(is_used, node.outputs)):
            name, lift = node.name or g.name(node.op_type), _LIFTS[node.op_type]
            try:
                if node in nodes_in_maps(lifted.model):
                    raise Refusal(IN_A_MAP)
                with scope_before(node, g, Shapes(lifted.model, declared)) as s:
                    lift(s, node, name)
                lifted.replaced.append(name)
            except Refusal as refusal:
                lifted.left.append((name_of(node), f"it is a {node.op_type} that {refusal}"))
        for inner in subgraphs(node) if node.graph is not None else ():
            _lift_loops(lifted, g, declared, inner)


def _lift_steps(lifted: Lifted, g: Editor, shapes: Shapes, *, quantizes: bool) -> None:
    cells, tried = _cells(lifted.model), set[ir.Node | None]()
    left: dict[object, tuple[str, str]] = {}
    in_maps = nodes_in_maps(lifted.model)
    while first := next((cell for cell in cells if cell.update not in tried), None):
        graph, name = first.update.graph, first.update.name or g.name(first.kind)
        assert graph is not None
        chain = None
        tried.add(first.update)
        try:
            with scope_before(first.update, g, shapes) as s:
                chain = chain_from(s, first, cells)
                if first.update in in_maps:
                    raise Refusal(IN_A_MAP)
                lift_chain(s, chain, name, quantizes=quantizes)
        except Refusal as refusal:
            tried.update(chain.nodes if chain else ())
            count = len(chain.matches) if chain else 1
            steps = f"{count} {first.kind} steps" if count > 1 else f"one {first.kind} step"
            reason = f"it is part of {steps} in plain operators that {refusal}"
            # Steps that share their weights and form no chain are one layer to the user.
            weights = chain and frozenset(node.inputs[1] for node in chain.step.products)
            left.setdefault(weights or first.update, (name_of(first.update), reason))
        else:
            graph.sort()
            lifted.replaced.append(name)
            cells = _cells(lifted.model)
    lifted.left.extend(left.values())


def _cells(model: ir.Model) -> list[Cell]:
    """Return the written-out steps, but for those in loops and those that only give a shape."""
    flow = DataFlow(model)
    in_loops = {inner for node in filter(is_loop, flow.nodes) for inner in nodes_inside(node)}
    needed = set(flow.upstream(flow.outputs, reads_elements))
    cells = (cell for cell in written_cells(flow) if cell.update not in in_loops)
    return [cell for cell in cells if cell.update.outputs[0] in needed]
