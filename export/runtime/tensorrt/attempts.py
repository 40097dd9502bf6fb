"""Offering TensorRT several versions of a model, from the most plugins to the fewest.

What TensorRT accepts differs between its products and releases, so each candidate is tried, and
none is ruled out beforehand. The candidates without `rewrite` always follow those with it, which is
why that option cannot break a build.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, TypeVar

import onnx_ir as ir

from trtrnn.export.base.files import writing
from trtrnn.export.base.specs import Arrays, Shape
from trtrnn.export.graph.branch_folding import fold_branches
from trtrnn.export.graph.branch_hoisting import hoist_nodes
from trtrnn.export.graph.control_flow import enclosing_nodes
from trtrnn.export.graph.declarations import declare_outputs
from trtrnn.export.graph.editing import inline_functions, make_names_unique
from trtrnn.export.graph.fallbacks.attach import attach_functions
from trtrnn.export.graph.layer_splitting import nodes_to_split, split_layers
from trtrnn.export.graph.opset import upgraded
from trtrnn.export.graph.queries import (
    all_nodes,
    custom_nodes,
    functions_containing,
    is_fallback,
    is_onnx_op,
)
from trtrnn.export.graph.rewriter import RewriteReport, rewrite_model
from trtrnn.export.graph.stock import STOCK
from trtrnn.export.graph.storage import read_model, read_outline, save, weight_files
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
class Candidate:
    """A file that computes what the source does, and how to build it."""

    path: Path
    kept: Mapping[str, str] = field(default_factory=dict)
    """The stock nodes that `rewrite` left, with the reason for each."""
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    """The trtrnn nodes to build from their functions, with the reason for each."""
    hoisted: tuple[str, ...] = ()
    """The nodes that were moved out of their branches."""


class _AllRefused(Exception):
    """TensorRT refused every candidate. The diagnosis is that of the last one."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis.problem)
        self.diagnosis = diagnosis


@dataclass
class Attempts(Generic[_Built]):
    """Writes the candidates for one ONNX file, and builds each until TensorRT accepts one."""

    source: Path
    constants: Arrays
    shapes: Mapping[str, Shape | None]
    """The shapes of the other inputs, with a number for each axis that the ranges fix."""
    native: bool
    workspace: int | None
    folder: Path
    """The folder in which the candidates are written."""
    build: Callable[[Candidate], _Built]
    """The function that builds a candidate, or raises `Refusal` if TensorRT will not take it."""
    advise_on_ranges: Callable[[], str]
    """The function that suggests better ranges, if the model refuses the given ones."""

    def run(self, *, rewrite: bool) -> _Built:
        """Return the result of the first build that succeeds, or raise why none does."""
        try:
            return self._with_rewriting() if rewrite else self._first_of(self._plain_candidates({}))
        except _AllRefused as error:
            diagnosis = error.diagnosis
        if diagnosis.is_about_shapes and (advice := self.advise_on_ranges()):
            diagnosis = diagnosis._replace(remedy=f"{diagnosis.remedy} {advice}")
        raise diagnosis.error(self.source)

    def _with_rewriting(self) -> _Built:
        report, failure = None, None
        try:
            report, target = self._rewritten()
            if report.replaced:
                return self._first_of(self._nested_candidates(Candidate(target, report.kept)))
        except Exception as error:  # Whatever went wrong, the original file may still build.
            failure = error
        if report is None:
            nodes = all_nodes(read_outline(self.source))
            stock = [layer_name(node) for node in nodes if is_onnx_op(node, *STOCK)]
            kept = dict.fromkeys(stock, f"the file cannot be rewritten: {failure}")
        else:
            reason = f"TensorRT cannot build the rewritten file: {failure}"
            kept = report.kept | dict.fromkeys(report.replaced, reason)
        try:
            return self._first_of(self._plain_candidates(kept))
        except _AllRefused as error:
            node = error.diagnosis.node
            if isinstance(failure, _AllRefused) and node is not None and is_onnx_op(node, *STOCK):
                raise failure from None  # The rewritten file got further, so its error says more.
            raise

    def _rewritten(self) -> tuple[RewriteReport, Path]:
        external = bool(weight_files(model := read_model(self._folded)))
        model, report, _ = rewrite_model(model)
        _split(model)
        return report, self._save(model, "rewritten", external=external)

    def _first_of(self, candidates: Iterator[Candidate]) -> _Built:
        for candidate in candidates:
            try:
                return self.build(candidate)
            except Refusal as error:
                # The traceback would keep the network and its weights during the next attempt.
                refusal = error.with_traceback(None)
        model, tried = read_model(candidate.path), bool(candidate.kept)
        raise _AllRefused(diagnose(model, refusal, self.workspace, rewrite_tried=tried))

    def _plain_candidates(self, kept: Mapping[str, str]) -> Iterator[Candidate]:
        """Yield the candidates that are not rewritten, starting with the source if possible."""
        has_layers = bool(nodes_to_split(read_outline(self.source)))
        if not (self.constants or has_layers or _has_inner_nodes(self.source)):
            yield Candidate(self.source, kept)
            if self._folded == self.source:
                return
        yield from self._nested_candidates(Candidate(self._folded, kept))

    def _nested_candidates(self, candidate: Candidate) -> Iterator[Candidate]:
        """Yield the candidate, then versions of it with no plugin inside a branch or a loop.

        TensorRT-RTX 1.7 refuses a plugin there if it needs a workspace. The first version moves
        nodes out of their branches, and the second builds them all from their functions.
        """
        yield candidate
        if not (self.native and _has_inner_nodes(candidate.path)):
            return
        model = read_model(candidate.path)
        make_names_unique(model)
        if not (in_place := _nested_reasons(model)):
            return
        external = bool(weight_files(model))
        # A file from plain torch.onnx.export has no functions to fall back on.
        declare_outputs(model := upgraded(model))
        attach_functions(model)
        unmoved = self._save(model, "nested", external=external)
        if hoisted := tuple(map(layer_name, hoist_nodes(model))):
            path = self._save(model, "hoisted", external=external)
            yield replace(candidate, path=path, fallbacks=_nested_reasons(model), hoisted=hoisted)
        yield replace(candidate, path=unmoved, fallbacks=in_place)

    @functools.cached_property
    def _folded(self) -> Path:
        """Return a file with the constants stored, and without layer nodes or idle branches."""
        model = read_model(self.source)
        store_constants(model, self.constants)
        inlined = _inline_functions(model)
        split = _split(model)
        if fold_branches(model, self.shapes) or inlined or split or self.constants:
            return self._save(model, "folded", external=bool(weight_files(model)))
        return self.source

    def _save(self, model: ir.Model, step: str, *, external: bool) -> Path:
        path = self.folder / f"{step}.onnx"
        with writing(f"a working copy of {self.source} in {self.folder.parent}"):
            save(model, path, data_name=f"{path.name}.data" if external else None)
        return path


def _split(model: ir.Model) -> bool:
    """Make a product and a plugin's node of each layer node, and return whether there was one."""
    if not split_layers(model):
        return False
    declare_outputs(model)
    attach_functions(model)
    return True


def _has_inner_nodes(path: Path) -> bool:
    """Return whether any of trtrnn's nodes is in a subgraph or a function."""
    outline = read_outline(path)
    return any(node.graph is not outline.graph for node in custom_nodes(outline))


def _inline_functions(model: ir.Model) -> bool:
    """Inline the functions that hold an If or one of trtrnn's nodes, and return whether any did.

    A function that stands for a plugin stays, since its call must reach TensorRT.
    """
    plugins = {n.op_identifier() for n in all_nodes(model) if "plugin_namespace" in n.attributes}
    functions = functions_containing(
        model,
        lambda node: is_onnx_op(node, "If") or node.domain == DOMAIN,
        skip=lambda function: is_fallback(function) or function.identifier() in plugins,
    )
    inline_functions(model, functions)
    return bool(functions)


def _nested_reasons(model: ir.Model) -> dict[str, str]:
    """Return, for each of trtrnn's nodes in a subgraph, why it cannot be a plugin."""
    reasons = {}
    advice_for = functools.cache(lambda owners: fixing_advice(model, owners)[1])
    for node, owners in enclosing_nodes(model).items():
        if node.domain == DOMAIN and owners:
            loops = [owner for owner in owners if not is_onnx_op(owner, "If")]
            advice = "" if loops else advice_for(owners)
            owner = node_text((loops or owners)[0])
            reasons[layer_name(node)] = (
                f"TensorRT refuses a plugin inside {owner}. {advice}".strip()
            )
    return reasons
