"""The forms of a model that a build offers to TensorRT, from the most plugins to the fewest.

What TensorRT takes differs between its products and versions, so each form is tried, and none is
ruled out beforehand. The forms without `rewrite` always follow those with it, which is why that
option cannot break a build.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, TypeVar

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from trtrnn.export.base.specs import Arrays, Shape
from trtrnn.export.graph import rewriter
from trtrnn.export.graph.branch_folding import fold_branches
from trtrnn.export.graph.branch_hoisting import hoist_nodes
from trtrnn.export.graph.control_flow import enclosing_nodes, make_names_unique
from trtrnn.export.graph.editing import is_stock
from trtrnn.export.graph.finalize import finalize
from trtrnn.export.graph.nodes import custom_nodes
from trtrnn.export.graph.stock import STOCK
from trtrnn.export.graph.storage import external_files, read_graph, save
from trtrnn.export.runtime.tensorrt.constants import store_constants
from trtrnn.export.runtime.tensorrt.failure import (
    Diagnosis,
    Refusal,
    diagnose,
    fixing_advice,
    layer_name,
    node_text,
)
from trtrnn.native import DOMAIN

_Built = TypeVar("_Built")


@dataclass(frozen=True)
class Form:
    """A file that computes what the source does, and how to build it."""

    path: Path
    kept: Mapping[str, str] = field(default_factory=dict)
    """The stock nodes that `rewrite` left, with the reason for each."""
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    """Those of trtrnn's nodes to build from their functions, with the reason for each."""
    hoisted: tuple[str, ...] = ()


class _Exhausted(Exception):
    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis.problem)
        self.diagnosis = diagnosis


@dataclass
class Attempts(Generic[_Built]):
    source: Path
    constants: Arrays
    shapes: Mapping[str, Shape | None]
    """Those of the other inputs, with a number for each axis that the ranges fix."""
    native: bool
    workspace: int | None
    folder: Path
    """Where the forms are written."""
    build: Callable[[Form], _Built]
    """It raises `Refusal` if TensorRT will not take the form."""

    def run(self, *, rewrite: bool) -> _Built:
        """Return the first form's result that TensorRT takes, or raise why it takes none."""
        try:
            return self._with_rewriting() if rewrite else self._first_of(self._plain_forms({}))
        except _Exhausted as error:
            raise error.diagnosis.error(self.source) from None

    def _with_rewriting(self) -> _Built:
        report, failure = None, None
        try:
            report = rewriter.rewrite(self._folded, target := self.folder / "rewritten.onnx")
            if report.replaced:
                return self._first_of(self._nested_forms(Form(target, report.kept)))
        except Exception as error:  # whatever it is, the file may still build as it was given
            failure = error
        if report is None:
            stock = [layer_name(n) for n in _all_nodes(_load(self.source)) if is_stock(n, *STOCK)]
            kept = dict.fromkeys(stock, f"the file cannot be rewritten: {failure}")
        else:
            reason = f"TensorRT cannot build the rewritten file: {failure}"
            kept = report.kept | dict.fromkeys(report.replaced, reason)
        try:
            return self._first_of(self._plain_forms(kept))
        except _Exhausted as error:
            node = error.diagnosis.node
            if isinstance(failure, _Exhausted) and node is not None and is_stock(node, *STOCK):
                raise failure from None  # the rewritten file got further, so it tells more
            raise

    def _first_of(self, forms: Iterator[Form]) -> _Built:
        for form in forms:
            try:
                return self.build(form)
            except Refusal as error:
                # Its traceback would keep the network and its weights through the next attempt.
                refusal = error.with_traceback(None)
        raise _Exhausted(
            diagnose(_load(form.path), refusal, self.workspace, rewrite_tried=bool(form.kept))
        )

    def _plain_forms(self, kept: Mapping[str, str]) -> Iterator[Form]:
        """A file that needs no change goes to TensorRT untouched, and is folded only if refused."""
        if not self.constants and not _has_inner_nodes(self.source):
            yield Form(self.source, kept)
            if self._folded == self.source:
                return
        yield from self._nested_forms(Form(self._folded, kept))

    def _nested_forms(self, form: Form) -> Iterator[Form]:
        """TensorRT-RTX 1.7 refuses a plugin that needs a workspace inside a branch or a loop."""
        yield form
        if not (self.native and _has_inner_nodes(form.path)):
            return
        model = _load(form.path)
        make_names_unique(model)
        in_place = _nested_reasons(model)
        if not in_place:
            return
        unmoved = self._save(model, form.path, "nested")
        finalize(unmoved)  # a file from plain torch.onnx.export has no functions to fall back on
        model = _load(unmoved)
        if hoisted := tuple(map(layer_name, hoist_nodes(model))):
            path = self._save(model, unmoved, "hoisted")
            yield replace(form, path=path, fallbacks=_nested_reasons(model), hoisted=hoisted)
        yield replace(form, path=unmoved, fallbacks=in_place)

    @functools.cached_property
    def _folded(self) -> Path:
        """The source with its constants, and without the branches that are never taken."""
        model = _load(self.source)
        store_constants(model, self.constants)
        inlined = _inline_functions(model)
        if fold_branches(model, self.shapes) or inlined or self.constants:
            return self._save(model, self.source, "folded")
        return self.source

    def _save(self, model: ir.Model, origin: Path, step: str) -> Path:
        path = self.folder / f"{step}.onnx"
        apart = external_files(read_graph(origin), origin)
        save(model, path, data_name=f"{path.name}.data" if apart else None)
        return path


def _load(path: Path) -> ir.Model:
    try:
        return ir.load(path, format="protobuf")
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:  # each enclosing graph and node adds one that says nothing
            cause = cause.__cause__
        raise ValueError(f"{path} is not a valid ONNX model: {cause}") from error


def _all_nodes(model: ir.Model) -> list[ir.Node]:
    graphs: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    return [node for graph in graphs for node in graph.all_nodes()]


def _has_inner_nodes(path: Path) -> bool:
    """Return whether any of trtrnn's nodes is in a subgraph or a function."""
    model = read_graph(path)
    return len(custom_nodes(model)) > sum(node.domain == DOMAIN for node in model.graph.node)


def _inline_functions(model: ir.Model) -> bool:
    """Inline those that hide a branch or one of trtrnn's nodes, unless they stand for a plugin."""
    nodes = _all_nodes(model)
    plugins = {node.op_identifier() for node in nodes if "plugin_namespace" in node.attributes}

    def hides(function: ir.Function | None) -> bool:
        if function is None or function.domain == DOMAIN or function.identifier() in plugins:
            return False
        return any(
            is_stock(node, "If")
            or node.domain == DOMAIN
            or hides(model.functions.get(node.op_identifier()))
            for node in function.all_nodes()
        )

    if chosen := {key for key, function in model.functions.items() if hides(function)}:
        InlinePass(lambda function: function.identifier() in chosen)(model)
    return bool(chosen)


def _nested_reasons(model: ir.Model) -> dict[str, str]:
    """Say for each of trtrnn's nodes in a subgraph why it is no plugin."""
    reasons = {}
    for node, owners in enclosing_nodes(model).items():
        if node.domain == DOMAIN and owners:
            loops = [owner for owner in owners if not is_stock(owner, "If")]
            advice = "" if loops else fixing_advice(model, owners)[1]
            owner = node_text((loops or owners)[0])
            reasons[layer_name(node)] = (
                f"TensorRT refuses a plugin inside {owner}. {advice}".strip()
            )
    return reasons
