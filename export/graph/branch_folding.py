"""Replacing each If whose condition is known before a run with the branch that it takes.

ONNX's shape inference and reference evaluator find the conditions, working on a copy. The model
itself only loses the branches that are never taken.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass

from trtrnn.export.base.specs import Shape
from trtrnn.export.graph.control_flow import move_before, move_weight, subgraphs
from trtrnn.export.graph.editing import Editor, make_names_unique, prune, replace
from trtrnn.export.graph.onnx_api import MOST_SHAPE_ELEMENTS, evaluate_node
from trtrnn.export.graph.queries import (
    LAYOUT_OPS,
    all_values,
    attributes_of,
    default_opset,
    is_onnx_op,
)
from trtrnn.native import DOMAIN, core
from trtrnn.native.table import Axis

_Array = NDArray[Any]

# These are the operators that models compute conditions and shapes with. None of them is random.
_EVALUATED_OPS = LAYOUT_OPS | {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Neg", "Abs", "Sign", "Sqrt", "Reciprocal"),
    *("Floor", "Ceil", "Round", "Clip", "Min", "Max", "Sum", "Where", "Cast", "CastLike"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "And", "Or", "Xor"),
    *("ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceMean", "ArgMax", "ArgMin"),
    *("ConstantOfShape", "Range", "Tile", "Flatten", "Split"),
}
_GROWING_OPS = ("ConstantOfShape", "Expand", "Range", "Tile")

# This stands for a dynamic axis in the result of Shape, so that its other axes can still be read.
_DYNAMIC = np.iinfo(np.int64).min + 1


def fold_branches(model: ir.Model, shapes: Mapping[str, Shape | None]) -> bool:
    """Fold each If that constants and the inputs' `shapes` decide, and return whether any was.

    No initializer may be an input.
    """
    if not _has_branches(model):
        return False
    make_names_unique(model)
    model.graph.sort()  # TensorRT takes nodes in any order, and shape inference does not.
    copy = model.clone()
    originals = dict(zip(copy.graph.all_nodes(), model.graph.all_nodes(), strict=True))
    _declare_only(copy, shapes)
    folded, progressed = False, True
    while progressed and _has_branches(copy):
        ShapeInferencePass(check_type=False, strict_mode=False)(copy)
        evaluator = _Evaluator(default_opset(copy))
        evaluator.visit(copy.graph)
        for node, condition in evaluator.decisions:
            _take_branch(originals[node], condition)
            folded = True
        progressed = evaluator.progressed
    if folded:
        RemoveUnusedNodesPass()(model)
    return folded


def fold_constant_branches(model: ir.Model) -> None:
    """Fold each If that constants alone decide, as the attributes of an inlined function do."""
    while _has_branches(model):
        g, decided = Editor(model), []
        for node in (node for node in model.graph.all_nodes() if is_onnx_op(node, "If")):
            if node.inputs[0] and (condition := g.compute(node.inputs[0])) is not None:
                decided.append((node, bool(condition.item())))
        if not decided:
            return
        make_names_unique(model)
        conditions = [node.inputs[0] for node, _ in decided]
        for node, is_true in reversed(decided):  # An inner If goes before the one around it.
            _take_branch(node, is_true)
        prune(*conditions)


def _has_branches(model: ir.Model) -> bool:
    return any(is_onnx_op(node, "If") for node in model.graph.all_nodes())


def _declare_only(model: ir.Model, shapes: Mapping[str, Shape | None]) -> None:
    """Give the inputs these shapes, and forget all others.

    Published files often declare the shapes of the example that they were traced with.
    """
    for value in all_values(model):
        if not value.is_initializer():
            value.shape = None
    for value in model.graph.inputs:
        if (shape := shapes[str(value.name)]) is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in shape])


def _take_branch(node: ir.Node, condition: bool) -> list[ir.Node]:
    """Replace the If node with the nodes of one branch, and return those nodes."""
    graph = node.graph
    assert isinstance(graph, ir.Graph)
    branch = node.attributes["then_branch" if condition else "else_branch"].as_graph()
    # An Identity keeps the outputs' names, even where the branch returns one value twice.
    copies = [ir.node("Identity", [value]) for value in branch.outputs]
    branch.outputs.clear()
    nodes = list(branch)
    for weight in list(branch.initializers.values()):
        move_weight(weight, graph)
    move_before(node, nodes)
    graph.insert_before(node, copies)
    for old, copy in zip(node.outputs, copies, strict=True):
        replace(old, copy.outputs[0])
    dead = node.attributes["else_branch" if condition else "then_branch"].as_graph()
    # Disconnect the other branch, or the values that only it reads would seem to be in use.
    for user in list(dead.all_nodes()):
        user.resize_inputs(0)
    graph.remove(node, safe=True)
    return [*nodes, *copies]


class _Evaluator:
    """One pass that folds branches, and stores small results as constants for shape inference."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._partial_shapes: dict[ir.Value, _Array] = {}
        self.decisions: list[tuple[ir.Node, bool]] = []
        self.progressed = False

    def visit(self, nodes: ir.Graph | list[ir.Node]) -> None:
        for node in list(nodes):
            condition = self._known(node.inputs[0]) if is_onnx_op(node, "If") else None
            if condition is not None and condition.size == 1:
                self.decisions.append((node, bool(condition.item())))
                self.progressed = True
                self.visit(_take_branch(*self.decisions[-1]))
            elif node.domain == DOMAIN:
                self._infer_custom(node)
            elif results := self._results(node):
                self._store(node, results)
            else:
                for graph in subgraphs(node):
                    self.visit(graph)

    def _known(self, value: ir.Value | None) -> _Array | None:
        tensor = None if value is None else ir.convenience.get_const_tensor(value)
        return None if tensor is None or tensor.size > MOST_SHAPE_ELEMENTS else tensor.numpy()

    def _results(self, node: ir.Node) -> list[_Array]:
        if is_onnx_op(node, "Shape", "Size"):
            return self._measure(node)
        if not is_onnx_op(node, *_EVALUATED_OPS):
            return []
        if is_onnx_op(node, *_GROWING_OPS):
            sizes = _sizes(node.outputs[0])
            if sizes is None or _DYNAMIC in sizes or math.prod(sizes) > MOST_SHAPE_ELEMENTS:
                return []
        arrays = {}
        for index, value in enumerate(node.inputs):
            if value is None:
                continue
            array = self._known(value)
            only_moved = node.op_type in LAYOUT_OPS and (index == 0 or node.op_type == "Concat")
            if array is None and only_moved:
                array = self._partial_shapes.get(value)
            if array is None:
                return []
            arrays[str(value.name)] = array
        return _evaluate(node, arrays, self._opset)

    def _measure(self, node: ir.Node) -> list[_Array]:
        if (sizes := _sizes(node.inputs[0])) is None:
            return []
        if node.op_type == "Size":
            return [] if _DYNAMIC in sizes else [np.array(math.prod(sizes), np.int64)]
        start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end")
        return [np.array(sizes[start:end], np.int64)]

    def _store(self, node: ir.Node, results: list[_Array]) -> None:
        if results[0].dtype == np.int64 and (results[0] == _DYNAMIC).any():
            self._partial_shapes[node.outputs[0]] = results[0]
            return
        assert node.graph is not None
        for old, array in zip(node.outputs, results, strict=True):
            stored = ir.node("Constant", [], {"value": ir.tensor(array)})
            node.graph.insert_before(node, stored)
            replace(old, stored.outputs[0])
        node.graph.remove(node, safe=True)
        self.progressed = True

    def _infer_custom(self, node: ir.Node) -> None:
        """Take the shapes from the op table, since a file may lack the fallback functions."""
        op, first = core().nodes[node.op_type], node.inputs[0]
        if first is None or first.dtype is None:
            return
        _, rules = op.rules(attributes_of(node, op))
        inputs = list(map(_sizes, node.inputs))

        def size(axis: Axis) -> int | None:
            if axis.input < 0:
                return axis.factor
            source = inputs[axis.input] or []
            known = axis.axis < len(source) and source[axis.axis] != _DYNAMIC
            return source[axis.axis] * axis.factor if known else None

        for value, port, rule in zip(node.outputs, op.outputs, rules, strict=True):
            before = _sizes(value)
            value.dtype = ir.DataType(op.dtype_of(port, first.dtype))
            value.shape = ir.Shape(list(map(size, rule.axes)))
            self.progressed |= _sizes(value) != before


def _sizes(value: ir.Value | None) -> list[int] | None:
    if value is None or value.shape is None:
        return None
    return [size if isinstance(size, int) and size >= 0 else _DYNAMIC for size in value.shape]


def _evaluate(node: ir.Node, arrays: Mapping[str, _Array], opset: int) -> list[_Array]:
    try:
        with np.errstate(all="raise"):
            return evaluate_node(node, arrays, opset)
    except Exception:  # A branch that is never taken may index an axis that is not there.
        return []
