"""Undoing what the copy of a model writes to the original."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trtrnn.nn.copying import escapes_copying
from trtrnn.nn.references import class_attributes


@contextlib.contextmanager
def left_unchanged(model: nn.Module) -> Iterator[None]:
    """Restore a model's attributes, containers and tensors after a block that runs its `copy_of`.

    Restoring also undoes what other threads write meanwhile, such as a step of training. So it
    covers only what the copy can reach: the attributes of the model's classes, and the model itself
    if a hook or a method has a way to it.
    """
    roots = []
    if isinstance(model, nn.Module):
        roots = class_attributes(model) + ([model] if escapes_copying(model) else [])
    with contextlib.ExitStack() as stack:
        for restore in _snapshots(roots):
            stack.callback(restore)
        yield


def _snapshots(values: list[Any]) -> Iterator[Callable[[], None]]:
    """Yield a function for each container and tensor among or inside `values`, to restore it."""
    seen = {}
    while values:
        value = values.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, nn.Module):
            values.append(vars(value))
        elif isinstance(value, tuple):
            values += value
        elif isinstance(value, dict):
            values += (entries := dict(value)).values()
            yield functools.partial(_restore_dict, value, entries)
        elif isinstance(value, list | set | collections.deque):
            values += (items := list(value))
            yield functools.partial(_restore_items, value, items)
        elif type(value) in (Tensor, nn.Parameter) and _has_plain_values(value):
            yield functools.partial(_restore_tensor, value, value.detach().clone())


def _has_plain_values(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and not tensor.is_nested


def _restore_dict(table: dict[Any, Any], before: dict[Any, Any]) -> None:
    """Put the entries back, so that another thread never finds one of them missing."""
    for key, value in before.items():
        if key not in table or table[key] is not value:
            table[key] = value
    for key in table.keys() - before.keys():
        del table[key]


def _restore_items(container: Any, before: list[Any]) -> None:
    if list(map(id, container)) != list(map(id, before)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)


def _restore_tensor(tensor: Tensor, before: Tensor) -> None:
    if (tensor.shape, tensor.dtype) != (before.shape, before.dtype):
        tensor.data = before
    elif not torch.equal(tensor, before):
        # Writing through `data` keeps valid a backward pass that has saved the tensor.
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(before)
