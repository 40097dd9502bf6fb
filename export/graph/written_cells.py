"""Recognizing a step of an LSTM or a GRU that is written out in plain operators."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from trtrnn.export.graph.data_flow import DataFlow, copies
from trtrnn.export.graph.queries import is_onnx_op
from trtrnn.export.graph.recurrences import State


class Cell(NamedTuple):
    """One step of a cell, known by the Add that mixes the old state with the candidate."""

    kind: str
    update: ir.Node
    states: list[State]
    results: list[ir.Value]
    """The new c and h of an LSTM, or the new h of a GRU."""


class _Term(NamedTuple):
    """The factors of one operand of an Add, by what computes them."""

    gates: list[ir.Value]
    candidates: list[ir.Value]
    others: list[ir.Value]


def written_cells(flow: DataFlow) -> Iterator[Cell]:
    """Yield each step that has the form f * c + i * g, or any form of z * h + (1 - z) * n."""
    for node in flow.nodes:
        if not is_onnx_op(node, "Add"):
            continue
        terms = [_term(flow, value) for value in node.inputs]
        gates = {gate for term in terms for gate in term.gates}
        kept = [term for term in terms if term.gates and term.others]
        if len(kept) != 1 or len({value for term in terms for value in term.candidates}) != 1:
            continue
        [(own_gates, _, old)] = kept
        multiplied = _multiplied(flow, own_gates[0])
        recurrent = [h for h in old if h in multiplied]
        if len(gates) == 2:
            c = next(iter(_results(node.outputs[0], "LayerNormalization")), node.outputs[0])
            new_h = [h for squashed in _results(c, "Tanh") for h in _results(squashed, "Mul")]
            yield Cell("LSTM", node, _lstm_states(flow, c, new_h, old, multiplied), [c, *new_h])
        # A highway has the form of a GRU's update, but its gate has one product, and not two.
        elif len(gates) == 1 and len(multiplied) > 1 and recurrent:
            yield Cell("GRU", node, [State(h, node.outputs[0]) for h in recurrent], [*node.outputs])


def _term(flow: DataFlow, value: ir.Value | None) -> _Term:
    term = _Term([], [], [])
    for factor in flow.upstream([value], lambda node, _: is_onnx_op(node, "Mul", "Sub")):
        if _is_made_by(factor, "Mul", "Sub") or flow.constant(factor) is not None:
            continue
        whole = factor  # Some cells apply the sigmoid to all gates at once, and split them after.
        while (node := whole.producer()) and is_onnx_op(node, "Split", "Slice") and node.inputs[0]:
            whole = node.inputs[0]
        if _is_made_by(whole, "Sigmoid", "HardSigmoid"):
            term.gates.append(factor)
        else:
            (term.candidates if _is_made_by(whole, "Tanh") else term.others).append(factor)
    return term


def _multiplied(flow: DataFlow, gate: ir.Value) -> list[ir.Value]:
    """Return the values whose products with a matrix add up to the gate: usually x and h."""

    def passes(node: ir.Node, index: int) -> bool:
        first_only = ("Split", "Slice", "Sigmoid", "HardSigmoid", "LayerNormalization")
        is_term = is_onnx_op(node, "Add") or (index == 2 and is_onnx_op(node, "Gemm"))
        return is_term or (index == 0 and is_onnx_op(node, *first_only))

    makers = filter(None, (value.producer() for value in flow.upstream([gate], passes)))
    factors = [x for node in makers if is_onnx_op(node, "MatMul", "Gemm") and (x := node.inputs[0])]
    return [part for x in factors for part in _parts(x)]


def _parts(value: ir.Value) -> list[ir.Value]:
    """Return x and h for their Concat, and any other value alone."""
    node = value.producer()
    return list(filter(None, node.inputs)) if node and is_onnx_op(node, "Concat") else [value]


def _lstm_states(
    flow: DataFlow,
    c: ir.Value,
    new_h: list[ir.Value],
    old: list[ir.Value],
    multiplied: list[ir.Value],
) -> list[State]:
    """Return the cell state, and h too if it can be told from x."""
    states = [State(value, c) for value in old]

    def widths(values: list[ir.Value]) -> set[object]:
        inputs = (value for value in flow.upstream(values, copies) if value in flow.inputs)
        return {value.shape[-1] for value in inputs if value.shape}

    old_h = [value for value in multiplied if widths([value]) & widths(old)]
    return [*states, State(*old_h, *new_h)] if len(old_h) == len(new_h) == 1 else states


def _results(value: ir.Value, op_type: str) -> list[ir.Value]:
    return [node.outputs[0] for node in value.consumers() if is_onnx_op(node, op_type)]


def _is_made_by(value: ir.Value, *op_types: str) -> bool:
    return (node := value.producer()) is not None and is_onnx_op(node, *op_types)
