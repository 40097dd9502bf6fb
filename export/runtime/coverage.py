"""Measuring which parts of an ONNX file ran, by running a copy that counts them."""

from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir

from trtrnn.export.base.specs import Arrays
from trtrnn.export.graph.branch_folding import fold_branches
from trtrnn.export.graph.control_flow import subgraphs
from trtrnn.export.graph.data_flow import DataFlow, copies, reads_elements
from trtrnn.export.graph.declarations import input_specs
from trtrnn.export.graph.editing import inline_functions
from trtrnn.export.graph.probes import GUARD, add_counters, add_guards
from trtrnn.export.graph.queries import LAYOUT_OPS, is_fallback, is_onnx_op
from trtrnn.export.graph.recurrences import states_of
from trtrnn.export.graph.storage import read_model
from trtrnn.export.graph.structure import read_structure
from trtrnn.export.runtime.loading import load_edited
from trtrnn.export.runtime.runner import Runner
from trtrnn.export.runtime.tensorrt.constants import store_constants

# Exporters write branches of these operators alone around every squeeze and empty sequence. Most of
# those can never run, and they compute nothing.
_IDLE_OPS = LAYOUT_OPS | {
    *("Constant", "ConstantOfShape", "Cast", "CastLike"),
    *("Shape", "Size", "Equal", "Not", "If"),
}


class Coverage:
    """The parts of a file that run only for some inputs, and which of them have run so far.

    A branch that no input can reach, given the file's shapes and `constants`, is left out.
    """

    def __init__(self, path: Path, constants: Arrays, device: str | None) -> None:
        self._runner: Runner | None = None
        self._counter: str | None = None
        self.failure = ""
        """Why nothing can be measured, if that is so."""
        structure = read_structure(path)
        parts = _conditional_parts(structure)
        if parts or _may_empty_a_gru(structure):
            try:
                parts = self._load_copy(path, constants, device)
            except ValueError as error:
                self.failure = str(error)
        self._parts = list(parts.values())
        self._unseen = set(range(len(parts)))

    def _load_copy(
        self, path: Path, constants: Arrays, device: str | None
    ) -> dict[ir.Graph, list[str]]:
        model = read_model(path)
        inline_functions(model, {f for f in model.functions.values() if not is_fallback(f)})
        parts = _conditional_parts(model)
        store_constants(model, constants)
        fold_branches(model, {spec.name: spec.shape for spec in input_specs(model)})
        left = set(model.graph.subgraphs())
        parts = {graph: names for graph, names in parts.items() if graph in left}
        add_guards(model)
        self._counter = add_counters(model, list(parts)) if parts else None
        self._runner = load_edited(path, model, device=device)
        return parts

    def try_out(self, inputs: Arrays) -> set[int]:
        """Return the parts that run on these inputs, for `add`.

        Raise a ValueError if the file itself must not be run on them.
        """
        if self._runner is None:
            return set()
        try:
            outputs = self._runner.run({name: inputs[name] for name in self._runner.input_names})
        except (ValueError, TypeError, RuntimeError) as error:
            if GUARD in str(error):
                raise ValueError("a GRU would get an empty sequence") from None
            return set()  # The file's own run tells the user why.
        return set(outputs[self._counter].nonzero()[0].tolist()) if self._counter else set()

    def add(self, parts: set[int]) -> None:
        self._unseen -= parts

    @property
    def never_ran(self) -> list[str]:
        return [name for index in sorted(self._unseen) for name in self._parts[index]]


def _conditional_parts(model: ir.Model) -> dict[ir.Graph, list[str]]:
    """Name the recurrent nodes of each subgraph, or if it has none, the subgraph itself."""
    parts, flow = {}, DataFlow(model)
    for owner in flow.nodes:
        if not is_onnx_op(owner, "If", "Loop"):
            continue
        keys = {a.value: key for key, a in owner.attributes.items() if a.value in subgraphs(owner)}
        for graph, key in keys.items():
            place = f"the {key} of {_described(owner)}"
            if recurrent := [node for node in graph if states_of(node)]:
                parts[graph] = [
                    _described(node) if node.name else f"{_described(node)} in {place}"
                    for node in recurrent
                ]
            elif not _is_idle(flow, graph, keys.keys() - {graph}):
                parts[graph] = [place]
    return parts


def _is_idle(flow: DataFlow, graph: ir.Graph, others: Collection[ir.Graph]) -> bool:
    """Return whether a branch at most reshapes what the other branch makes its own results from."""
    if not all(is_onnx_op(node, *_IDLE_OPS) for node in graph):
        return False
    inside = {graph, *graph.subgraphs()}
    beside = {inner for other in others for inner in (other, *other.subgraphs())}
    for index, output in enumerate(graph.outputs):
        held = flow.upstream([output], lambda n, i: n.graph in inside and copies(n, i))
        data = {value for value in held if value.graph not in inside or _is_weight(value)}
        results = (result for other in others for result in other.outputs[index : index + 1])
        shared = flow.upstream(results, lambda n, i: n.graph in beside and reads_elements(n, i))
        makers = (value.producer() for value in held if value.graph in inside)
        selects = any(is_onnx_op(node, "Slice", "Gather") for node in makers if node)
        if data and (selects or not data.issubset(shared)):
            return False
    return True


def _is_weight(value: ir.Value) -> bool:
    """Return whether the value is a constant of floats. One of integers is most often a shape."""
    tensor = ir.convenience.get_const_tensor(value)
    return tensor is not None and tensor.size > 0 and tensor.dtype.is_floating_point()


def _described(node: ir.Node) -> str:
    if node.name:
        return f"the {node.op_type} {node.name!r}"
    output = next((value.name for value in node.outputs if value.name), "")
    return f"the {node.op_type} that computes {output!r}"


def _may_empty_a_gru(model: ir.Model) -> bool:
    """Return whether a stock GRU reads anything but an input, which the runner checks itself."""
    nodes = (node for node in model.graph.all_nodes() if is_onnx_op(node, "GRU"))
    return any(node.inputs[0] not in model.graph.inputs for node in nodes)
