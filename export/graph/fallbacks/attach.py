"""Giving each of trtrnn's nodes the function that runs where the kernels are absent.

A node's function is found by its name. The body for `ForgetMultRecurrence` is `forget_mult`, and
that for `GruLayer` is `gru_layer`, in any of the modules that `_MODULES` lists.
"""

import re
from collections.abc import Callable

import onnx_ir as ir

from trtrnn.export.base.files import PathLike, existing_file, replacing
from trtrnn.export.graph.declarations import declare_outputs
from trtrnn.export.graph.fallbacks import columns, dense, layers, tile
from trtrnn.export.graph.fallbacks.builder import Values, make_function
from trtrnn.export.graph.layers import recurrence_of
from trtrnn.export.graph.node_checks import check_nodes
from trtrnn.export.graph.opset import upgraded
from trtrnn.export.graph.queries import custom_nodes, default_opset
from trtrnn.export.graph.storage import read_model, read_outline, serialized
from trtrnn.native import DOMAIN, DOMAIN_VERSION, core

_MODULES = (columns, dense, layers, tile)


def finalize(path: PathLike) -> None:
    """Add the fallback functions that the file's trtrnn nodes lack, so that it runs without trtrnn.

    A file from plain `torch.onnx.export` needs this. The file is changed in place.
    """
    check_nodes(outline := read_outline(file := existing_file(path)))
    if custom_nodes(outline):
        declare_outputs(model := upgraded(read_model(file)))
        attach_functions(model)
        with replacing(file) as target:
            target.write(serialized(model))


def attach_functions(model: ir.Model) -> None:
    """Add the fallback functions that the model lacks, and drop those that no node needs.

    Do this last: an optimizer would inline them, and trtrnn's nodes would be lost.
    """
    needed = _needed_functions(model)
    for domain, name, overload in list(model.functions):
        if domain == DOMAIN and name not in needed:
            del model.functions[domain, name, overload]
    for name in needed:
        model.opset_imports[DOMAIN] = DOMAIN_VERSION
        if (DOMAIN, name, "") not in model.functions:
            function = make_function(core().nodes[name], _body_of(name), default_opset(model))
            model.functions[function.identifier()] = function


def _needed_functions(model: ir.Model) -> list[str]:
    """Return the functions' names. A layer's calls that of its recurrence, which comes first."""
    names = {node.op_type for node in custom_nodes(model)}
    names |= {recurrence_of(core().layers[name]).name for name in names & core().layers.keys()}
    return sorted(names, key=lambda name: (name in core().layers, name))


def _body_of(op_type: str) -> Callable[..., Values]:
    name = re.sub(r"\B([A-Z])", r"_\1", op_type.removesuffix("Recurrence")).lower()
    for module in _MODULES:
        body: Callable[..., Values] | None = getattr(module, name, None)
        if body is not None:
            return body
    raise NotImplementedError(
        f"{op_type} has no fallback function. Define {name} in one of "
        f"{[module.__name__ for module in _MODULES]}."
    )
