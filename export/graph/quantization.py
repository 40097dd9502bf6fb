"""Storing the weights of layer nodes in int8 or float16."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtrnn.cell.program import Matrix
from trtrnn.export.graph.cell_nodes import is_cell, program_of
from trtrnn.export.graph.editing import Editor, fingerprint, rewire
from trtrnn.export.graph.layers import (
    layer_nodes,
    named_attributes,
    named_inputs,
    port_index,
    scale_of,
    set_attribute,
    weights_among,
)
from trtrnn.export.graph.precision import rounded
from trtrnn.export.graph.queries import attributes_of, constant
from trtrnn.export.graph.weight_sharing import share_weights
from trtrnn.native import WEIGHT_TYPES, DType, core

QUANTIZATIONS = {"int8": DType.INT8, "fp16": DType.FLOAT16}

_LARGEST_BYTE = 127
_NO_LAYER = "The model has no LSTM, GRU, RNN, SRU or QRNN layer, and no scan."


@dataclass(frozen=True)
class Quantization:
    """What `quantize` did to a model's recurrent layers."""

    weights: str
    """The type in which their weights are stored: "int8" or "fp16"."""
    layers: tuple[str, ...]
    """The names of the nodes that have such weights."""
    skipped: dict[str, str]
    """The recurrent nodes that do not, with the reason for each."""
    bytes_before: int
    """The size of those layers' weights and biases before."""
    bytes_after: int
    """Their size afterwards, with the scales."""


def quantize_layers(model: ir.Model, kind: str, others: Mapping[str, str]) -> Quantization:
    """Narrow the weights of every layer node, or raise a ValueError if none can be.

    `others` are the recurrent nodes that are no layer nodes, with the reason for each.
    """
    g, skipped, done = Editor(model), dict(others), []
    before = {node: _parameters(node) for node in layer_nodes(model)}
    for node in before:
        node.name = node.name or g.name(node.op_type)
        if reason := quantize_layer(g, node, QUANTIZATIONS[kind]):
            skipped[node.name] = reason
        else:
            done.append(node)
    if not done:
        causes = [f"{name!r} cannot be quantized, since {why}." for name, why in skipped.items()]
        found = " ".join(causes[:3]) or _NO_LAYER
        raise ValueError(f"quantize={kind!r} found no layer to store in that type. {found}")
    share_weights(model)
    # A small array that was copied into several branches was one array in the source.
    originals = {fingerprint(a): a.nbytes for node in done for a in before[node].values()}
    stored = {value: a.nbytes for node in done for value, a in _parameters(node).items()}
    names = tuple(str(node.name) for node in done)
    return Quantization(kind, names, skipped, sum(originals.values()), sum(stored.values()))


def _parameters(node: ir.Node) -> dict[ir.Value, NDArray[Any]]:
    return {
        value: array
        for name, value in named_inputs(node).items()
        if name.startswith(("weight", "scale_", "bias")) and (array := constant(value)) is not None
    }


def quantize_layer(
    g: Editor, node: ir.Node, dtype: DType, known_scales: Mapping[str, NDArray[Any]] | None = None
) -> str | None:
    """Narrow one layer's weights, or return why they stay.

    `known_scales` has the scale of each row of a weight that has been in int8 before.
    """
    inputs, present = named_inputs(node), WEIGHT_TYPES[named_attributes(node)["weight_type"]]
    if present in (dtype, DType.INT8):
        return None if present == dtype else "its weights are in int8 already"
    matrices = program_of(node).matrices if is_cell(node) else None
    if matrices == ():
        return "its cell has no matrix"
    op, weight_type = core().layers[node.op_type], WEIGHT_TYPES.index(dtype)
    given = zip(op.attributes, attributes_of(node, op), strict=True)
    try:
        op.rules(tuple(weight_type if spec.name == "weight_type" else v for spec, v in given))
    except ValueError as error:
        return str(error).partition(": ")[2]
    arrays: dict[str, NDArray[Any]] = {}
    for name in weights_among(inputs):
        if (weight := g.evaluate(inputs[name])) is None:
            return "its weights are inputs of the graph, or are computed in it"
        label = f"{name} of {node.name!r}"
        if dtype == DType.INT8:
            arrays[name], arrays[scale_of(name)] = (
                _flat_in_bytes(weight, matrices, label)
                if matrices
                else _in_bytes(weight, label, (known_scales or {}).get(name))
            )
        else:
            arrays[name] = rounded(weight, ir.DataType.FLOAT16, label)
    g.before(node)
    for name, array in arrays.items():
        rewire(node, port_index(node, name), g.shared_weight(array, name))
    set_attribute(node, "weight_type", weight_type)
    return None


def _in_bytes(
    weight: NDArray[Any], label: str, known: NDArray[Any] | None = None
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Return the bytes, and for each row the scale that takes its largest magnitude to 127.

    A row keeps its `known` scale if its bytes then fit, and so is not rounded a second time.
    """
    if not np.isfinite(weight).all():
        raise ValueError(f"the weight {label} has NaN or infinite values, which int8 cannot hold")
    weight = weight.astype(np.float32, copy=False)
    # The lower bound serves a row of zeros, and keeps the scales from being denormal.
    scales = np.maximum(np.abs(weight).max(1) / _LARGEST_BYTE, np.finfo(np.float32).tiny)
    if known is not None:
        scales = np.where(scales * _LARGEST_BYTE < known * (_LARGEST_BYTE + 0.5), known, scales)
    return np.rint(weight / scales[:, None]).astype(np.int8), scales.astype(np.float32)


def _flat_in_bytes(
    flat: NDArray[Any], matrices: Sequence[Matrix], label: str
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Do what `_in_bytes` does for a cell's matrices, with a scale for each of their outputs."""
    weights, scales = [], []
    parts = np.split(flat, np.cumsum([matrix.size for matrix in matrices])[:-1])
    for matrix, part in zip(matrices, parts, strict=True):
        order = (0, 2, 1) if matrix.transposed else (0, 1, 2)
        rows = part.reshape(matrix.shape).transpose(order)
        narrow, factors = _in_bytes(rows.reshape(-1, matrix.inputs), label)
        weights.append(narrow.reshape(rows.shape).transpose(order).ravel())
        scales.append(factors)
    return np.concatenate(weights), np.concatenate(scales)
