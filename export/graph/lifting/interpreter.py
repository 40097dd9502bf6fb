"""Taking a step's nodes through a lowering, each by the kinds of its inputs."""

import contextlib
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from trtrnn.cell.errors import Refusal
from trtrnn.export.graph.control_flow import subgraphs
from trtrnn.export.graph.data_flow import carried
from trtrnn.export.graph.lifting import integers
from trtrnn.export.graph.lifting.batch_sizes import check_move, check_on_sizes
from trtrnn.export.graph.lifting.frames import read_frame
from trtrnn.export.graph.lifting.integers import NotLinear, from_array
from trtrnn.export.graph.lifting.lowering import Fixed, Rows
from trtrnn.export.graph.lifting.moves import data_of, is_move, moved
from trtrnn.export.graph.lifting.rules import PREDICATES, RULES
from trtrnn.export.graph.lifting.scope import MALFORMED, sizes
from trtrnn.export.graph.lifting.stock_cells import StockStep
from trtrnn.export.graph.lifting.tensors import READS_OUTPUTS, Tensor, Tensors, Unread
from trtrnn.export.graph.onnx_api import evaluate_node
from trtrnn.export.graph.queries import is_onnx_op
from trtrnn.export.graph.stock import STOCK, StockNode

# Exporters compute shapes with these, beside the operators that keep integers linear.
_ON_SHAPES = ("Equal", "Where", "Range", "ConstantOfShape", "Mul", "Div", "ReduceProd", "Cast")
# A program computes in floating point, which holds whole numbers exactly up to here.
_LARGEST_EXACT = 2**24
# An inner loop, such as an ODE solver's, is written out if it has at most this many steps.
_MOST_INNER_STEPS = 64


def run(t: Tensors, nodes: Iterable[ir.Node]) -> None:
    """Lower the nodes. One that cannot be lowered is refused only if its result is asked for."""
    for node in (node for node in nodes if not t.is_hoisted(node)):
        lacking = Refusal(f"uses a further output of {node.op_type}, which programs lack")
        results: Sequence[Tensor] = ()
        try:
            results = _results(t, node)
        except Refusal as refusal:
            lacking = refusal
        except MALFORMED as error:
            lacking = Refusal(f"has a {node.op_type} node whose inputs do not fit it: {error}")
        t.known |= dict.fromkeys(node.outputs, lacking)
        t.known.update(zip(node.outputs, results, strict=False))


def _results(t: Tensors, node: ir.Node) -> Sequence[Tensor]:
    if (frame := read_frame(t, node)) is not None:
        return [frame]
    if is_onnx_op(node, "Identity"):  # This keeps a weight a weight.
        return [t[value] for value in filter(None, node.inputs)]
    if is_onnx_op(node, "Shape", "Size"):
        return [_shape(t, node)]
    if is_onnx_op(node, "If"):
        return _branch(t, node)
    if is_onnx_op(node, "Loop"):
        return _inner_loop(t, node)
    if is_onnx_op(node, *STOCK):
        return _stock_node(t, node)
    if not (is_move(node) or is_onnx_op(node, *RULES, *_ON_SHAPES)):
        name = f"{node.domain}::{node.op_type}".removeprefix("::")
        raise Refusal(f"uses {name}, which programs lack")
    data = [t[value] for value in (data_of(node) if is_move(node) else filter(None, node.inputs))]
    if any(isinstance(x, np.ndarray) for x in data) and not any(isinstance(x, Rows) for x in data):
        with contextlib.suppress(NotLinear):
            return _on_integers(t, node)
    if not is_move(node):
        return [_by_rule(t, node)]
    if isinstance(data[0], Unread):
        return [_all_of(t, node, data[0])]
    check_move(t, node)
    results = moved(node, lambda value: t.rows(value).elements, t.array, t.f.scope.g.opset)
    return [Rows(elements, t.operand(data_of(node)[0]).dtype) for elements in results]


def _by_rule(t: Tensors, node: ir.Node) -> Rows:
    if node.op_type not in RULES:
        raise Refusal(f"uses {node.op_type}, which programs lack")
    operands = [t.operand(value) if value else None for value in node.inputs]
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    typed = operands[node.op_type in ("Where", "CastLike")]
    assert typed is not None
    dtype = ir.DataType(attributes["to"]) if node.op_type == "Cast" else typed.dtype
    if dtype.is_integer() and node.op_type not in ("Cast", "CastLike", "Where"):
        # Rounding the one side of a comparison cannot take it past a small constant.
        numbers = [t.f.number_in(x) for x in operands if isinstance(x, Fixed)]
        is_exact = any(n is not None and abs(n) < _LARGEST_EXACT for n in numbers)
        if not (node.op_type in PREDICATES and is_exact):
            raise Refusal(f"applies {node.op_type} to integers, which programs lack")
    elements = RULES[node.op_type](t.f, *operands, **attributes)
    return Rows(elements, ir.DataType.BOOL if node.op_type in PREDICATES else dtype)


def _on_integers(t: Tensors, node: ir.Node) -> Sequence[Tensor]:
    inputs, opset = list(filter(None, node.inputs)), t.f.scope.g.opset
    if is_move(node):
        return moved(node, t.integers, t.array, opset)
    with contextlib.suppress(NotLinear):
        if node.op_type in integers.ARITHMETIC:
            return [integers.computed(node.op_type, *map(t.integers, inputs))]
        if node.op_type == "Cast":
            return [integers.converted(node, t.integers(inputs[0]))]
    if node.op_type not in _ON_SHAPES:
        raise NotLinear
    check_on_sizes(t, node)
    [array] = evaluate_node(node, {str(value.name): t.array(value) for value in inputs}, opset)
    return [from_array(array) if array.dtype.kind in "biu" else t.numbers(array)]


def _shape(t: Tensors, node: ir.Node) -> Tensor:
    [tensor] = (t[value] for value in filter(None, node.inputs))
    if isinstance(tensor, Fixed | Unread):
        return sizes(node, tensor.dims)
    shape = tensor.elements.shape if isinstance(tensor, Rows) else tensor.shape
    return sizes(node, tuple("batch" if t.f.is_dynamic and n == t.f.batch else n for n in shape))


def _all_of(t: Tensors, node: ir.Node, tensor: Unread) -> Unread:
    """Accept the slice `y[:]` of collected outputs, by whose shape PyTorch then writes a frame."""
    shape = t.f.shape(tensor.dims)
    results = moved(node, lambda _: np.zeros(shape, bool), t.array, t.f.scope.g.opset)
    if node.op_type != "Slice" or results[0].shape != shape:
        raise Refusal(READS_OUTPUTS)
    return tensor


def _branch(t: Tensors, node: ir.Node) -> Sequence[Tensor]:
    [condition] = filter(None, node.inputs)
    graph = node.attributes[
        "then_branch" if t.array(condition).item() else "else_branch"
    ].as_graph()
    run(t, graph)
    return [t[value] for value in graph.outputs]


def _inner_loop(t: Tensors, node: ir.Node) -> Sequence[Tensor]:
    (limit, entry), [body] = node.inputs[:2], subgraphs(node)
    state = [t[initial] for initial, _ in carried(node) if initial]
    refusal = Refusal("holds a Loop that is more than a few fixed steps on its variables")
    try:
        count = t.array(limit).item() if limit else None
    except Refusal:
        raise refusal from None
    if count is None or count > _MOST_INNER_STEPS or len(state) < len(node.outputs):
        raise refusal
    goes_on = not entry or t.array(entry).item()
    for step in range(count):
        if goes_on:
            given = from_array(np.array(step)), from_array(np.array(True)), *state
            t.known.update(zip(body.inputs, given, strict=True))
            run(t, body)
            goes_on, state = t.array(body.outputs[0]).item(), [t[v] for v in body.outputs[1:]]
    return state


def _stock_node(t: Tensors, node: ir.Node) -> Sequence[Tensor]:
    """Lower one step of a stock node, which is how PyTorch's scripted LSTMCell is exported."""
    given = StockNode(node)
    weights = {name: value and t.outer(value) for name, value in given.inputs.items()}
    initial = [given.inputs[name] for name in ("initial_h", "initial_c")[: given.stock.states]]
    refusal = Refusal(f"holds an {node.op_type} node that is more than one step of a cell")
    if given.fault() or given.directions > 1 or given.batch_first or not all(initial):
        raise refusal
    if given.inputs["sequence_lens"] or any(given.inputs[name] in t.known for name in "WRBP"):
        raise refusal
    x, *states = (t.rows(value).elements for value in (given.inputs["X"], *initial))
    if len(x) != 1:
        raise refusal
    new = StockStep(t.f, given, 0, weights)(x[0], *(state[0] for state in states))
    return [Rows(result, given.dtype) for result in (new[0][None, None], *(s[None] for s in new))]
