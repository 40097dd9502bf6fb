"""Adding, replacing, removing and renaming the nodes and values of a model, in place."""

import hashlib
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import InlinePass

from trtrnn.export.graph.control_flow import nodes_inside
from trtrnn.export.graph.onnx_api import evaluate_node
from trtrnn.export.graph.queries import (
    LAYOUT_OPS,
    all_values,
    constant,
    default_opset,
    is_onnx_op,
    is_used,
    values_of,
)

# Expand is left out, since storing its result could make the file much larger.
_FOLDED_OPS = LAYOUT_OPS - {"Expand"} | {"Cast"}

# These operators are random, or have subgraphs that may read any value.
UNFOLDED_OPS = {
    *("Bernoulli", "Dropout", "Multinomial", "If", "Loop", "Scan", "SequenceMap"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}


class Editor:
    """Adds nodes and weights to a model, under names that it does not have yet.

    `editor("Add", a, b)` inserts a node at the place that `before` set, and returns its output.
    """

    def __init__(self, model: ir.Model) -> None:
        self.opset, self._main = default_opset(model), model.graph
        self._taken = {value.name for value in all_values(model)}
        self._taken.update(node.name for node in model.graph.all_nodes())
        self._count = itertools.count()
        self._shared: dict[object, ir.Value] = {}

    def before(self, node: ir.Node) -> None:
        """Insert the next nodes before this one, and the next weights into its graph."""
        assert isinstance(node.graph, ir.Graph)
        self._graph, self._anchor = node.graph, node

    def __call__(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.add(ir.node(op_type, inputs, attributes)).outputs[0]

    def add(self, node: ir.Node) -> ir.Node:
        node.name = node.name or self.name(node.op_type)
        for value in node.outputs:
            value.name = self.name(node.op_type)
        self._graph.insert_before(self._anchor, node)
        return node

    def weight(
        self, array: NDArray[Any], hint: str = "constant", *, outermost: bool = False
    ) -> ir.Value:
        """Store an array in the current graph, or if `outermost`, in the main one."""
        tensor = ir.tensor(np.asarray(array, order="C"), name=self.name(hint))
        value = ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor)
        (self._main if outermost else self._graph).register_initializer(value)
        return value

    def shared_weight(self, array: NDArray[Any], hint: str, *, outermost: bool = False) -> ir.Value:
        """Do what `weight` does, unless an earlier call put the same array into this graph."""
        key = id(self._main if outermost else self._graph), fingerprint(array)
        if key not in self._shared or not self._shared[key].is_initializer():
            self._shared[key] = self.weight(array, hint, outermost=outermost)
        return self._shared[key]

    def ints(self, *values: int) -> ir.Value:
        return self.weight(np.array(values, np.int64))

    def name(self, hint: str, *, keeps_case: bool = False) -> str:
        """Return a new name that starts with `hint`, and reserve it."""
        start = hint if keeps_case else hint.lower()
        name = next(n for i in self._count if (n := f"{start}_{i}") not in self._taken)
        self._taken.add(name)
        return name

    def fold_inputs(self, node: ir.Node) -> None:
        """Replace each input that only rearranges or casts weights with a weight of its own."""
        self.before(node)
        for index, value in enumerate(node.inputs):
            if value and value.producer() and (array := self.evaluate(value)) is not None:
                rewire(node, index, self.weight(array, "weight"))

    def evaluate(self, value: ir.Value | None) -> NDArray[Any] | None:
        """Return the elements of a value that only rearranges or casts weights, or else None."""
        node = value and value.producer()
        if not node or not is_onnx_op(node, *_FOLDED_OPS):
            return constant(value)
        arrays = {}
        for operand in filter(None, node.inputs):
            if (array := self.evaluate(operand)) is None:
                return None
            arrays[str(operand.name)] = array
        return evaluate_node(node, arrays, self.opset)[0]

    def compute(self, value: ir.Value) -> NDArray[Any] | None:
        """Return the elements of a value that is any function of weights alone, or else None."""
        nodes = _constant_ancestors(value)
        if nodes is None:
            return None
        arrays: dict[ir.Value, NDArray[Any] | None] = {}
        for node in nodes:
            inputs = {str(v.name): arrays.get(v, constant(v)) for v in node.inputs if v}
            try:
                with np.errstate(all="ignore"):
                    results = evaluate_node(node, inputs, self.opset)
            except (NotImplementedError, RuntimeError):  # ONNX's evaluator lacks a few operators.
                return None
            arrays.update(zip(node.outputs, results, strict=False))
        return arrays.get(value, constant(value))


def _constant_ancestors(value: ir.Value) -> list[ir.Node] | None:
    """Return the nodes that compute a value, in order, or None if a run can change it."""
    order: dict[ir.Node, None] = {}
    stack = [(value, False)]
    while stack:
        value, is_ready = stack.pop()
        if (node := value.producer()) in order or constant(value) is not None:
            continue
        if node is None or node.domain or node.op_type in UNFOLDED_OPS:
            return None
        if is_ready:
            order[node] = None
        else:
            stack += [(value, True), *((operand, False) for operand in node.inputs if operand)]
    return list(order)


def fingerprint(array: NDArray[Any]) -> object:
    """Return a small key that equal arrays share."""
    data = np.ascontiguousarray(array).view("B").data
    return array.dtype, array.shape, hashlib.sha256(data).digest()


def replace(old: ir.Value, new: ir.Value) -> None:
    """Give `new` the uses, the name, and the declared type and shape of `old`."""
    new.name, old.name = old.name, new.name
    new.type, new.shape = old.type, old.shape
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)


def prune(*values: ir.Value | None) -> None:
    """Remove each value that nothing uses, and then whatever was needed only to compute it."""
    pending = list(values)
    while pending:
        if (value := pending.pop()) is None or value.graph is None or value.is_graph_input():
            continue
        node = value.producer()
        if any(map(is_used, node.outputs if node else [value])):
            continue
        if node is None:
            assert isinstance(value.graph, ir.Graph)
            del value.graph.initializers[str(value.name)]
        else:
            pending += _detach(node)


def remove(node: ir.Node) -> None:
    """Remove a node whose outputs are unused, and then whatever was needed only for it."""
    prune(*_detach(node))


def _detach(node: ir.Node) -> list[ir.Value | None]:
    """Take a node out of its graph, and return the values that it and its subgraphs read there."""
    assert node.graph is not None
    inputs, inside = list(node.inputs), nodes_inside(node)
    graphs = {inner.graph for inner in inside}
    for inner in inside:
        for index, value in enumerate(inner.inputs):
            if value is not None and value.graph not in graphs:
                inputs.append(value)
                inner.replace_input_with(index, None)
    node.graph.remove(node, safe=True)
    return inputs


def replace_values(replacements: Mapping[ir.Value, ir.Value]) -> None:
    """Replace those of the old values that are used, and remove the nodes that computed them."""
    for old in list(filter(is_used, replacements)):
        replace(old, replacements[old])
    prune(*replacements)


def replace_outputs(node: ir.Node, outputs: Sequence[ir.Value]) -> None:
    replace_values(dict(zip(node.outputs, outputs, strict=False)))


def rewire(node: ir.Node, index: int, value: ir.Value) -> None:
    """Give a node another input, and remove what was needed only for the old one."""
    old = node.inputs[index]
    node.replace_input_with(index, value)
    prune(old)


def name_ports(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Name the graph's inputs and outputs, and rename any other value that has such a name."""
    graph, editor = model.graph, Editor(model)
    wanted = dict(zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True))
    for value in list(all_values(model)):
        if value not in wanted and value.name and value.name in wanted.values():
            value.name = editor.name(value.name)
    for value, name in wanted.items():
        value.name = name


def make_names_unique(model: ir.Model) -> None:
    """Rename values and nodes so that no two share a name, even in different subgraphs.

    Sibling subgraphs may share names, which would collide once their nodes move out. `NameFixPass`
    leaves those as they are.
    """
    for graph in model.graphs():
        for value in graph.outputs:
            if value.producer() is None and not (value.is_graph_input() or value.is_initializer()):
                raise ValueError(
                    f"the model is not valid ONNX: its graph {graph.name!r} returns "
                    f"{value.name!r}, which it does not compute"
                )
    editor = Editor(model)
    _rename_repeats(editor, dict.fromkeys(all_values(model)))
    _rename_repeats(editor, model.graph.all_nodes())


def _rename_repeats(editor: Editor, items: Iterable[ir.Value | ir.Node]) -> None:
    seen = set()
    for item in items:
        if item.name and item.name in seen:
            item.name = editor.name(item.name)
        seen.add(item.name)


def inline_functions(model: ir.Model, functions: Collection[ir.Function]) -> None:
    """Replace each call of these functions with the function's nodes."""
    if not functions:
        return
    InlinePass(functions.__contains__)(model)
    # The pass may give a value a name that a subgraph also defines, which ONNX forbids.
    editor = Editor(model)
    for graph in model.graphs():
        outer = {value.name for value in values_of(graph)}
        for value in (value for inner in graph.subgraphs() for value in values_of(inner)):
            if value.name and value.name in outer:
                value.name = editor.name(value.name)
