"""The op table's shape rules, applied to tensors: they check a node's inputs and give its outputs.

The core checks the same rules when it plans a call, but that cannot serve users. It never sees a
traced call or a device without kernels, it names nodes instead of layers, and it broadcasts sizes
of 1, which in a user's state or mask are nearly always a mistake.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trtrnn.native import Attributes, Op, Rule, core
from trtrnn.ops.arguments import Arguments, as_mask, check_rank, under_autocast
from trtrnn.ops.launcher import CACHED_CALLS, TORCH_TYPES, Inputs, core_type, runs_on_gpu

# A node's attributes, which are sizes and flags. Under a tracer the sizes may be symbols.
IntAttributes = tuple[int, ...]


class _Expected(NamedTuple):
    """What a node takes as one of its inputs."""

    name: str
    dtype: torch.dtype
    rule: Rule
    axes: str


class _Checked(NamedTuple):
    """The result of checking a valid call."""

    # Each cast is the index of an input and its new type.
    casts: list[tuple[int, torch.dtype]]
    needs_autocast: bool


# These calls have passed. The key is the op, its attributes, and each input's type, shape and
# device.
_CHECKED: dict[tuple[Any, ...], _Checked] = {}


def checked_inputs(
    caller: str, op: Op, inputs: Sequence[Any], attributes: IntAttributes, *, cache: bool
) -> Inputs:
    """Check the inputs of a node, and return them in the types that it takes.

    With `cache`, which needs plain tensors of concrete sizes, a call that is like an earlier one
    is looked up instead of checked.
    """
    if cache:
        key = (op, attributes, *[t if t is None else (t.dtype, t.shape, t.device) for t in inputs])
        checked = _CHECKED.get(key)
        # The key does not say whether autocast is on, and some casts are allowed only then.
        if checked is None or (checked.needs_autocast and not under_autocast(inputs[0].device)):
            if len(_CHECKED) >= CACHED_CALLS:
                _CHECKED.clear()
            checked = _CHECKED[key] = _check(caller, op, inputs, attributes)
    else:
        checked = _check(caller, op, inputs, attributes)
    if not checked.casts:
        return inputs
    converted = list(inputs)
    for index, dtype in checked.casts:
        converted[index] = _cast(op.inputs[index].name, converted[index], dtype)
    return converted


def output_types(
    op: Op, inputs: Inputs, attributes: Attributes
) -> list[tuple[torch.dtype, list[Any]]]:
    """Return the type and the shape of each output. Symbolic sizes stay symbolic."""
    assert inputs[0] is not None
    dtype, shapes = core_type(op, 0, inputs[0].dtype), shapes_of(inputs)
    return [
        (TORCH_TYPES[op.dtype_of(port, dtype)], rule.shape(shapes))
        for port, rule in zip(op.outputs, op.rules(attributes)[1], strict=True)
    ]


def shapes_of(inputs: Inputs) -> list[torch.Size | None]:
    return [tensor.shape if isinstance(tensor, Tensor) else None for tensor in inputs]


def _check(caller: str, op: Op, inputs: Sequence[Any], attributes: IntAttributes) -> _Checked:
    first = inputs[0]
    given = Arguments(caller, op.inputs[0].name, first)
    # The rules need numbers, and operator.index makes a tracer fix a symbol at its present value.
    expected = _expected(op.name, tuple([operator.index(a) for a in attributes]), given.dtype)
    # The rank comes first, since the rules read the first input's sizes.
    check_rank(caller, expected[0].name, first, len(expected[0].rule.axes), expected[0].axes)

    shapes, casts, needs_autocast = shapes_of(inputs), [], False
    for index, port in enumerate(expected):
        # torch 2.11 cannot compile the unpacking of a constant named tuple.
        name, dtype, rule, axes = port.name, port.dtype, port.rule, port.axes
        tensor = inputs[index]
        if tensor is None and rule.optional:
            continue
        given.check(name, tensor, axes, tuple(rule.shape(shapes)))
        if tensor.dtype == dtype:
            continue
        casts.append((index, dtype))
        if dtype != torch.int32:  # A mask may have any type.
            given.check_type(name, tensor, dtype)
            needs_autocast = needs_autocast or tensor.dtype != given.dtype
    return _Checked(casts, needs_autocast)


def _expected(node: str, attributes: IntAttributes, dtype: torch.dtype) -> tuple[_Expected, ...]:
    return _read_table(node, attributes, dtype)


# torch.compile cannot trace ctypes, so it must call this function and keep the result. This is
# what torch.compiler.assume_constant_result does, without taking seconds to import the compiler.
_expected._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=CACHED_CALLS)
def _read_table(node: str, attributes: IntAttributes, dtype: torch.dtype) -> tuple[_Expected, ...]:
    op = core().ops[node]
    first_type = core_type(op, 0, dtype)
    return tuple(
        _Expected(
            port.name,
            TORCH_TYPES[op.dtype_of(port, first_type)],
            rule,
            ", ".join(axis.name for axis in rule.axes),
        )
        for port, rule in zip(op.inputs, op.rules(attributes)[0], strict=True)
    )


def _cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.int32:
        return as_mask(tensor)
    if (
        name == "weight_hh"
        and runs_on_gpu(tensor)
        and under_autocast(tensor.device)
        and torch.get_autocast_dtype(tensor.device.type) == dtype
    ):
        # A loop over a cell would cast the weight at each step, and keep every copy for its
        # backward pass. Autocast caches its casts, but only for its own operators. Among those,
        # einsum can return its argument.
        tensor = torch.einsum("ij->ij", tensor)
    return tensor.to(dtype)
