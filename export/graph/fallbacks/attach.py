"""Giving each of trtrnn's nodes the function that runs where the kernels are absent.

A node's function is found by its name. The body for `ForgetMultRecurrence` is `forget_mult`, and
that for `GruLayer` is `gru_layer`, in any of the modules that `_MODULES` lists. A cell's function
depends on its program, and comes from `cell_functions.py`.
"""

import re
from collections.abc import Callable

import onnx_ir as ir

from trtrnn.export.base.files import PathLike, existing_file, replacing
from trtrnn.export.graph.cell_nodes import is_cell
from trtrnn.export.graph.declarations import declare_outputs
from trtrnn.export.graph.fallbacks import columns, dense, layers, tile
from trtrnn.export.graph.fallbacks.builder import Values, make_function
from trtrnn.export.graph.fallbacks.cell_functions import cell_functions
from trtrnn.export.graph.fallbacks.tensorrt import make_tensorrt_function, mark_variants, variant_of
from trtrnn.export.graph.layers import CONSTANT_WEIGHTS, recurrence_of
from trtrnn.export.graph.node_checks import check_nodes
from trtrnn.export.graph.opset import upgraded
from trtrnn.export.graph.queries import TENSORRT_DOMAIN, custom_nodes, default_opset, is_fallback
from trtrnn.export.graph.storage import read_model, read_outline, serialized
from trtrnn.native import DOMAIN, DOMAIN_VERSION, Op, core

_MODULES = (columns, dense, layers, tile)


def finalize(path: PathLike) -> None:
    """Add the fallback functions that the file's trtrnn nodes lack, so that it runs without trtrnn.

    A file from plain `torch.onnx.export` needs this, and so does one in which the node of a layer
    or a cell was edited. The file is changed in place.
    """
    check_nodes(outline := read_outline(file := existing_file(path)))
    if custom_nodes(outline):
        declare_outputs(model := upgraded(read_model(file)))
        attach_functions(model, renew=True)
        with replacing(file) as target:
            target.write(serialized(model))


def attach_functions(model: ir.Model, *, renew: bool = False) -> None:
    """Add the fallback functions that the model lacks, and drop those that no node needs.

    The functions of layers and cells depend on the model's nodes, so they are always written anew.
    With `renew`, so are the others. Do this last: an optimizer would inline them, and the nodes
    would be lost.
    """
    needed = _needed_functions(model)
    for key, function in list(model.functions.items()):
        is_stale = renew or function.name not in needed or function.name in core().layers
        if is_fallback(function) and is_stale:
            del model.functions[key]
    model.opset_imports.pop(TENSORRT_DOMAIN, None)
    missing = [core().nodes[name] for name in needed if (DOMAIN, name, "") not in model.functions]
    functions = [function for op in missing for function in _functions_for(model, op)]
    for function in (*functions, *cell_functions(model)):
        model.functions[function.identifier()] = function
        model.opset_imports.setdefault(function.domain, DOMAIN_VERSION)


def _functions_for(model: ir.Model, op: Op) -> list[ir.Function]:
    body, opset = body_of(op.name), default_opset(model)
    if not op.is_layer:
        return [make_function(op, body, opset, ["plugin_namespace"])]
    nodes = [node for node in custom_nodes(model) if node.op_type == op.name]
    # A node in a user's function may take its attributes from each call, and then has no variant.
    if any(attribute.is_ref() for node in nodes for attribute in node.attributes.values()):
        return [make_function(op, body, opset, [CONSTANT_WEIGHTS])]
    variants, flags = mark_variants(nodes, list(map(variant_of, nodes)))
    return [
        make_tensorrt_function(op, body, opset, variants, flags),
        make_function(op, body, opset, [CONSTANT_WEIGHTS, *flags]),
    ]


def _needed_functions(model: ir.Model) -> list[str]:
    """Return the names of all but the cells'. A layer's calls its recurrence's, which is first."""
    names = {node.op_type for node in custom_nodes(model) if not is_cell(node)}
    names |= {recurrence_of(core().layers[name]).name for name in names & core().layers.keys()}
    return sorted(names, key=lambda name: (name in core().layers, name))


def body_of(op_type: str) -> Callable[..., Values]:
    name = re.sub(r"\B([A-Z])", r"_\1", op_type.removesuffix("Recurrence")).lower()
    for module in _MODULES:
        body: Callable[..., Values] | None = getattr(module, name, None)
        if body is not None:
            return body
    raise NotImplementedError(
        f"{op_type} has no fallback function. Define {name} in one of "
        f"{[module.__name__ for module in _MODULES]}."
    )
