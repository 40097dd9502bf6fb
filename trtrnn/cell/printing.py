"""A program as text for people."""

import itertools
from collections.abc import Mapping

from trtrnn.cell.hoisting import phases
from trtrnn.cell.program import Matrix, Op, Program, Value, View


def describe(program: Program, labels: Mapping[Value | Matrix, str]) -> str:
    """List what runs before, inside and after the loop. `labels` names the inputs and matrices."""
    before, inside, after = phases(program)
    names = dict(labels)
    for number, value in zip(itertools.count(), (*before, *inside, *after)):
        names[value] = f"v{number}"

    def name_of(value: Value) -> str:
        return names.get(value, f"{value.number:g}")

    def view_text(view: View) -> str:
        name, end = name_of(view.value), view.offset + view.size
        if view.is_whole or view.value.width == 1:
            return name
        if view.is_contiguous:
            return f"{name}[{view.offset}:{end}]"
        shape, strides = f"{view.outer}x{view.inner}", f"{view.outer_stride},{view.inner_stride}"
        return f"{name}[{view.offset}: as {shape} by {strides}]"

    def line(value: Value) -> str:
        operands = list(map(view_text, value.views))
        if value.op == Op.PRODUCT and value.matrix:
            operands.append(names[value.matrix])
        return f"{names[value]} = {value.op.name.lower()}({', '.join(operands)}): {value.width}"

    updates = zip(program.states, program.next_states, strict=True)
    sections = {
        "inputs, with their sizes for one row": [
            *(f"{names[v]}: {v.width}" for v in (*program.sequences, *program.states)),
            *(f"{names[v]}: {v.width}, constant" for v in program.constants),
            *(f"{names[m]}: {_matrix_text(m)}" for m in program.matrices),
        ],
        "before the loop": list(map(line, before)),
        "inside the loop": [
            *map(line, inside),
            *(f"next {names[old]} = {name_of(new)}" for old, new in updates),
        ],
        "after the loop": list(map(line, after)),
        "outputs": list(map(name_of, program.outputs)),
    }
    return "\n".join(
        "\n  ".join([f"{title}:", *(lines or ["nothing"])]) for title, lines in sections.items()
    )


def _matrix_text(matrix: Matrix) -> str:
    blocks = f"{matrix.blocks} blocks of " if matrix.blocks > 1 else ""
    return f"{blocks}{matrix.inputs} -> {matrix.outputs}"
