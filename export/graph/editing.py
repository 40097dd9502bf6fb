"""Changing a graph in place."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

# These only move their first input's elements about; Concat does so with all its inputs.
LAYOUT_OPS = frozenset(
    [
        "Concat",
        "Expand",
        "Gather",
        "Identity",
        "Reshape",
        "Slice",
        "Squeeze",
        "Transpose",
        "Unsqueeze",
    ]
)
_FOLDED_OPS = LAYOUT_OPS - {"Expand"} | {"Cast"}


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from (*graph.inputs, *graph.initializers.values())
        yield from (value for node in graph for value in node.outputs)


def is_stock(node: ir.Node, *op_types: str) -> bool:
    return node.domain == "" and node.op_type in op_types


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    """Its elements, unless a run can change them."""
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


class Editor:
    """Adds nodes and weights to a model, under names that it does not have yet."""

    def __init__(self, model: ir.Model) -> None:
        self._opset = model.opset_imports[""]
        self._taken = {value.name for value in all_values(model)}
        self._taken.update(node.name for node in model.graph.all_nodes())
        self._count = itertools.count()

    def before(self, node: ir.Node) -> None:
        """Where the next nodes go."""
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

    def weight(self, array: NDArray[Any], hint: str = "constant") -> ir.Value:
        tensor = ir.tensor(np.asarray(array, order="C"), name=self.name(hint))
        value = ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def ints(self, *values: int) -> ir.Value:
        return self.weight(np.array(values, np.int64))

    def name(self, hint: str) -> str:
        name = next(n for i in self._count if (n := f"{hint.lower()}_{i}") not in self._taken)
        self._taken.add(name)
        return name

    def fold_inputs(self, node: ir.Node) -> None:
        """Store the inputs that only rearrange weights as weights."""
        self.before(node)
        for index, value in enumerate(node.inputs):
            if value and value.producer() and (array := self._evaluate(value)) is not None:
                node.replace_input_with(index, self.weight(array, "weight"))
                prune(value)

    def _evaluate(self, value: ir.Value | None) -> NDArray[Any] | None:
        from onnx.reference import ReferenceEvaluator  # takes a second to import

        node = value and value.producer()
        if not node or not is_stock(node, *_FOLDED_OPS):
            return constant(value)
        arrays = {}
        for operand in filter(None, node.inputs):
            if (array := self._evaluate(operand)) is None:
                return None
            arrays[str(operand.name)] = array
        evaluator = ReferenceEvaluator(ir.to_proto(node), opsets={"": self._opset})
        return np.asarray(next(iter(evaluator.run(None, arrays))))


def replace(old: ir.Value, new: ir.Value) -> None:
    """`new` takes over the uses, the name and the declared type."""
    new.name, old.name = old.name, new.name
    new.type, new.shape = old.type, old.shape
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)


def prune(value: ir.Value | None) -> None:
    """Remove it if nothing uses it, and then what only it used."""
    if value is None or value.graph is None or value.is_graph_input():
        return
    node = value.producer()
    if any(v.uses() or v.is_graph_output() for v in (node.outputs if node else [value])):
        return
    if node is None:
        assert isinstance(value.graph, ir.Graph)
        del value.graph.initializers[str(value.name)]
        return
    inputs = list(node.inputs)
    value.graph.remove(node, safe=True)
    for operand in inputs:
        prune(operand)


def name_ports(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """An inner value that has one of these names gets another."""
    graph, editor = model.graph, Editor(model)
    wanted = dict(zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True))
    for value in list(all_values(model)):
        if value not in wanted and value.name and value.name in wanted.values():
            value.name = editor.name(value.name)
    for value, name in wanted.items():
        value.name = name
