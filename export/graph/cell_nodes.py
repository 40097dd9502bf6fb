"""Reading and making the nodes whose cell is a program: CellRecurrence and CellLayer."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from trtrnn.cell.encoding import Words, decode
from trtrnn.cell.hoisting import phases
from trtrnn.cell.printing import describe
from trtrnn.cell.program import Matrix, Program, Value
from trtrnn.export.graph.queries import attributes_of
from trtrnn.native import DOMAIN, WEIGHT_TYPES, DType, core

RECURRENCE, LAYER = "CellRecurrence", "CellLayer"


class Cell(NamedTuple):
    """The attributes of a cell's node. A recurrence has no `weight_type`."""

    words: Words
    direction: int
    weight_type: int = 0

    @property
    def is_in_int8(self) -> bool:
        return WEIGHT_TYPES[self.weight_type] == DType.INT8


def is_cell(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type in (RECURRENCE, LAYER)


def cell_of(node: ir.Node) -> Cell:
    """Return a node's attributes, or raise a ValueError if the kernels would refuse them."""
    if any(attribute.is_ref() for attribute in node.attributes.values()):
        raise ValueError(
            f"node {node.name!r}: {node.op_type} must have attributes of its own, since its "
            "fallback function is written for them. Inline the function that holds it."
        )
    op = core().nodes[node.op_type]
    op.rules(attributes_of(node, op))  # The words may be decoded only once the core accepts them.
    words, *numbers = (node.attributes[spec.name] for spec in op.attributes)
    return Cell(tuple(words.as_ints()), *(number.as_int() for number in numbers))


def program_of(node: ir.Node) -> Program:
    return decode(cell_of(node).words)


def listing_of(node: ir.Node) -> str:
    """Return the node's program as text, with its inputs named by their kind and position."""
    program = program_of(node)
    kinds: dict[str, Sequence[Value | Matrix]] = {
        "x": program.sequences,
        "state": program.states,
        "constant": program.constants,
        "matrix": program.matrices,
    }
    labels = {item: f"{kind}{i}" for kind, items in kinds.items() for i, item in enumerate(items)}
    return describe(program, labels)


def has_work_to_hoist(node: ir.Node) -> bool:
    """Return whether the node is a CellRecurrence with products that can leave its loop."""
    if not is_cell(node) or node.op_type == LAYER:
        return False
    before, _, after = phases(program_of(node))
    return bool(before or after)


def make_cell_node(
    op_type: str, inputs: Sequence[ir.Value], cell: Cell, name: str | None
) -> ir.Node:
    attributes = [ir.AttrInt64s("program", cell.words), ir.AttrInt64("direction", cell.direction)]
    if op_type == LAYER:
        attributes.append(ir.AttrInt64("weight_type", cell.weight_type))
    else:  # Without this, TensorRT would build the function and ignore the plugin.
        attributes.append(ir.AttrString("plugin_namespace", DOMAIN))
    return ir.Node(DOMAIN, op_type, inputs, attributes, num_outputs=2, name=name)
