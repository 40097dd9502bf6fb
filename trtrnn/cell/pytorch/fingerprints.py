"""Proving that elements of computed weights are equal, whatever values the weights may have.

Example values cannot show that, since `w != 0` or `sign(w)` makes different elements look alike. So
the graph is run on hashes. Elements have equal hashes if they are the same function of the same
elements of the inputs.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from trtrnn.cell.pytorch.weights import Weights, storage_of_node, tensors_in

aten = torch.ops.aten

_RESHAPES = aten.view.default, aten._unsafe_view.default, aten.detach.default
_MOVES = {
    *(aten.expand, aten.repeat, aten.cat, aten.stack, aten.slice, aten.select, aten.unsqueeze),
    *(aten.squeeze, aten.t, aten.transpose, aten.permute, aten.split, aten.unbind),
}
_UNTAGGED_POINTWISE = aten._to_copy, aten.masked_fill_
# These reductions have their axes at this position among their arguments.
_DIM_ARGUMENTS = {aten.sum: 1, aten.mean: 1, aten.amax: 1, aten.linalg_vector_norm: 2}
_MULTIPLIER = 0x2545F4914F6CDD1D


def fingerprints(weights: Weights, outputs: Sequence[fx.Node]) -> list[Tensor]:
    """Return the hashes of these nodes' elements."""
    needed = weights.needed_for(outputs)
    writes = {node for node in needed if node.op == "call_function" and node.is_impure()}
    followed = {node for node in writes if _overwrites_one_node(node, needed - writes)}
    known: dict[fx.Node, Any] = {}
    for node in filter(needed.__contains__, weights.graph.nodes):
        known[node] = _fingerprint(node, known)
        if node in followed:
            known[node.all_input_nodes[0]] = known[node]
    if writes != followed:
        # Any other write in place may have changed any element.
        seed = hash(tuple(int(each.sum()) for each in tensors_in(list(known.values()))))
        return [_distinct(node, seed) for node in outputs]
    return [known[node] for node in outputs]


def _overwrites_one_node(write: fx.Node, others: set[fx.Node]) -> bool:
    """Return whether this is an elementwise write to its first operand, which has no views."""
    sharing = [node for node in others if storage_of_node(node) == storage_of_node(write)]
    return _is_pointwise(write.target) and sharing == write.all_input_nodes[:1]


def _is_pointwise(target: Any) -> bool:
    return torch.Tag.pointwise in target.tags or target.overloadpacket in _UNTAGGED_POINTWISE


def _fingerprint(node: fx.Node, known: dict[fx.Node, Any]) -> Any:
    target: Any = node.target
    example: Any = node.meta.get("val")
    packet = getattr(target, "overloadpacket", None)
    arguments: Any = fx.map_arg((node.args, node.kwargs), known.__getitem__)
    args, kwargs = arguments
    if node.op == "get_attr" and not example.is_complex():
        return example.double().view(torch.int64)
    if target in _RESHAPES:
        return args[0].reshape(example.shape)
    if packet in _MOVES or (target is operator.getitem and not isinstance(args[0], Tensor)):
        return target(*args, **kwargs)
    if packet is aten.take and node.all_input_nodes[1].op == "get_attr":
        return args[0].take(node.all_input_nodes[1].meta["val"])
    operands = list(tensors_in(args, kwargs))
    options = fx.map_arg((node.args, node.kwargs), lambda _: None)
    seed = hash(str(target if operands else node.name) + repr(options))
    if packet and _is_pointwise(target):
        return _mixed(seed, *operands)
    if packet in (aten.mm, aten.addmm):
        *bias, left, right = operands
        return _mixed(seed, *bias, _of_lines(left, [1]), _of_lines(right, [0]))
    if packet in _DIM_ARGUMENTS and len(args) > (dim := _DIM_ARGUMENTS[packet]) and args[dim]:
        return _mixed(seed, _of_lines(args[0], args[dim])).view(example.shape)
    return _distinct(node, hash((seed, *(int(operand.sum()) for operand in operands))))


def _mixed(seed: int, *operands: Tensor) -> Tensor:
    hashes = torch.tensor(seed)
    for operand in operands:
        hashes = (hashes ^ operand) * _MULTIPLIER
        hashes ^= hashes >> 29
    return hashes


def _of_lines(hashes: Tensor, axes: Sequence[int]) -> Tensor:
    """Return a hash of each line along these axes, which become of size 1."""
    shape = [1] * hashes.dim()
    for axis in axes:
        shape[axis] = hashes.shape[axis]
    positions = torch.arange(math.prod(shape)).view(shape)
    return _mixed(0, positions, hashes).sum(list(axes), keepdim=True)


def _distinct(node: fx.Node, seed: int) -> Tensor:
    shape = node.meta["val"].shape if "val" in node.meta else torch.Size()
    return (torch.arange(shape.numel()) + seed).view(shape)
