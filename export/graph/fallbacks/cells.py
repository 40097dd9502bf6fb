"""The bodies of the fallback functions of CellRecurrence and CellLayer, for one program each."""

from onnx_ir import Value

from trtrnn.cell.encoding import decode, encode
from trtrnn.cell.program import Matrix, Program
from trtrnn.export.graph.cell_nodes import RECURRENCE, Cell, make_cell_node
from trtrnn.export.graph.emitting.instructions import Emitter
from trtrnn.export.graph.emitting.matrices import Matrices
from trtrnn.export.graph.emitting.outside import Outside
from trtrnn.export.graph.emitting.writer import joined, sliced, split, starts
from trtrnn.export.graph.fallbacks.builder import Builder, Values


def scanned(
    g: Builder,
    cell: Cell,
    x: Value,
    weight: Value,
    constants: Value,
    h0: Value,
    *,
    scale: Value | None = None,
) -> Values:
    """Write the whole program in standard operators, around a Scan. All inputs have one type."""
    program = decode(cell.words)
    # ONNX Runtime's Scan needs the ranks of its inputs, and a file with branches may not give them.
    x = g("Reshape", x, g.ints(0, 0, sum(v.width for v in program.sequences)))
    h0 = g("Reshape", h0, g.ints(0, sum(state.width for state in program.states)))
    constants = g("Reshape", constants, g.ints(0, sum(v.width for v in program.constants) or 1))
    matrices = Matrices(g, program.matrices, weight, scale)
    outside = Outside(g, program, x, constants, matrices.multiply)
    loop, count = outside.loop, len(program.states)
    initial = g("Expand", h0, g("Concat", g.size(x, 1), g.ints(1), axis=0))
    states, around = split(g, initial, [state.width for state in program.states]), g.nodes

    def step(*inputs: Value) -> Values:
        emitter = Emitter(
            g, loop.instructions, rank=1, rows=initial, like=h0, product=matrices.multiply
        )
        emitter.give([*loop.states, *loop.sequences], inputs)
        emitter.give_joined(program.constants, lambda: constants, has_all_rows=False)
        emitter.run(loop.instructions)
        results = list(map(emitter.result, [*loop.next_states, *loop.outputs]))
        if loop.sequences[0] not in loop.values:
            # TensorRT-RTX 1.7 fails on a loop that reads no sequence, so this one pretends to.
            element = sliced(g, inputs[count], 0, 1)
            results[0] = g("Where", g("Less", element, element), element, results[0])
        g.move_invariants(inputs, around)
        return results

    def empty(width: int) -> Value:
        shape = g("Concat", g("Shape", x, end=2), g.ints(width), axis=0)
        return g("Expand", g.number(0, like=h0), shape)

    # A Scan fails on an empty sequence. This asks for the Size, which ONNX Runtime never folds,
    # since it can lose the values that a loop reads when it folds an If around it.
    results = g.unless_empty(
        g("Equal", g("Size", x), g("Constant", value_int=0)),
        lambda: [*states, *(empty(output.width) for output in loop.outputs)],
        lambda: g.scan(step, states, outside.sequences, reverse=bool(cell.direction)),
    )
    return outside.finish(results[count:]), joined(g, results[:count])


def hoisted(
    g: Builder,
    cell: Cell,
    x: Value,
    weight: Value,
    scale: Value,
    constants: Value,
    h0: Value,
    *,
    may_be_narrow: bool = False,
) -> Values:
    """Write the products outside the loop, and a CellRecurrence of the rest.

    The weight has the type of x, and `scale` is read only for a cell in int8. If `may_be_narrow`,
    that type may have 16 bits. The products then have it too, as does all that enters and leaves
    the loop, and the other instructions compute in the type of the state.
    """
    program = decode(cell.words)
    matrices = Matrices(g, program.matrices, weight, scale if cell.is_in_int8 else None)
    originals: dict[Value, Value] = {}

    def widened(narrow: Value) -> Value:
        originals[wide := g("CastLike", narrow, h0) if may_be_narrow else narrow] = narrow
        return wide

    def narrowed(wide: Value) -> Value:
        return originals.get(wide) or (g("CastLike", wide, x) if may_be_narrow else wide)

    def product(operand: Value, matrix: Matrix) -> Value:
        return widened(matrices.multiply(narrowed(operand), matrix))

    outside = Outside(g, program, widened(x), constants, product)
    loop = outside.loop
    is_as_given = loop.sequences == program.sequences
    inputs = [
        x if is_as_given else joined(g, list(map(narrowed, outside.sequences))),
        matrices.flat(loop.matrices) if loop.matrices else _zeros(g, x, 1),
        _constants_of(g, loop, program, constants),
        h0,
    ]
    y, h = g.add(make_cell_node(RECURRENCE, inputs, Cell(encode(loop), cell.direction), None))
    if loop.outputs == program.outputs:
        return y, h
    outputs = split(g, y, [output.width for output in loop.outputs])
    return narrowed(outside.finish(list(map(widened, outputs)))), h


def _constants_of(g: Builder, loop: Program, program: Program, constants: Value) -> Value:
    """Return those of the program's constants that its loop reads."""
    if loop.constants == program.constants:
        return constants
    places = dict(zip(program.constants, starts([v.width for v in program.constants]), strict=True))
    parts = [sliced(g, constants, places[value], value.width) for value in loop.constants]
    return joined(g, parts) if parts else _zeros(g, constants, 1, 1)


def _zeros(g: Builder, like: Value, *shape: int) -> Value:
    return g("Reshape", g.number(0, like=like), g.ints(*shape))
