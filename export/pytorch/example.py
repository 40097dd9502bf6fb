"""Flattening a model's nested arguments and results into the named tensors of a graph.

A call such as `model(x, hx=(h, c), flip=True)` has three tensors, at the paths ("x",), ("hx", 0)
and ("hx", 1). They become the graph's inputs x, hx_0 and hx_1, and `flip` becomes a constant.
"""

import dataclasses
import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

# The indices, keys and field names that lead to a tensor. An input's path starts with the name of
# its argument.
TreePath = tuple[Any, ...]


class Example:
    """The arguments of one call of a model, with flat lists of their tensors and paths."""

    def __init__(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.positional_names = _positional_names(model, len(args))
        self._tree = (tuple(args), dict(kwargs))
        found = tensors_by_path(dict(zip(self.positional_names, args, strict=True)) | dict(kwargs))
        self.paths, self.tensors = list(found), list(found.values())

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the example's args and kwargs, with `tensors` in place of its own tensors."""
        args, kwargs = with_tensors(self._tree, tensors)
        return args, kwargs

    def call(self, model: nn.Module, tensors: Sequence[Tensor]) -> dict[TreePath, Tensor]:
        """Call `model` with `tensors` in place of the example's, and return its result tensors."""
        args, kwargs = self.arguments(tensors)
        return tensors_by_path(model(*args, **kwargs))


def _positional_names(model: nn.Module, count: int) -> list[str]:
    names: list[str] = []
    for parameter in inspect.signature(model.forward).parameters.values():
        if parameter.kind == parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}_{i}" for i in range(count)]
        names.append(parameter.name)
    return (names + [f"input_{i}" for i in range(len(names), count)])[:count]


def _is_leaf(value: object) -> bool:
    """Stop pytree at a PackedSequence or a dataclass, which this module handles itself."""
    return isinstance(value, PackedSequence) or dataclasses.is_dataclass(value)


def _key_value(key: Any) -> Any:
    """Return the index, key or attribute name that a pytree key holds in its only field."""
    return getattr(key, dataclasses.fields(key)[0].name)


def tensors_by_path(tree: Any, root: TreePath = ()) -> dict[TreePath, Tensor]:
    found = {}
    for keys, leaf in pytree.tree_leaves_with_path(tree, is_leaf=_is_leaf):
        path = (*root, *map(_key_value, keys))
        if isinstance(leaf, Tensor):
            found[path] = leaf
        elif isinstance(leaf, PackedSequence):
            raise TypeError(
                "a PackedSequence cannot be an input or an output of a graph. Pass the padded "
                "batch and its lengths, and pack and pad inside the model."
            )
        elif dataclasses.is_dataclass(leaf):
            found |= tensors_by_path(_fields(leaf), path)
    return found


def with_tensors(tree: Any, tensors: Sequence[Tensor]) -> Any:
    """Return `tree` with its tensors replaced by `tensors`, in the order of `tensors_by_path`."""
    remaining = iter(tensors)

    def replace(leaf: Any) -> Any:
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            fields = pytree.tree_map(replace, _fields(leaf), is_leaf=_is_leaf)
            return dataclasses.replace(leaf, **fields)
        return next(remaining) if isinstance(leaf, Tensor) else leaf

    return pytree.tree_map(replace, tree, is_leaf=_is_leaf)


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """Return the tensor as an array, in float32 if it is bfloat16, which NumPy lacks."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def to_tensors(arrays: Iterable[NDArray[Any]], like: Sequence[Tensor]) -> list[Tensor]:
    """Copy each array to a tensor with the dtype of its counterpart in `like`."""
    return [torch.tensor(array, dtype=t.dtype) for array, t in zip(arrays, like, strict=True)]


def port_names(
    inputs: Sequence[TreePath], input_names: Any, outputs: Sequence[TreePath], output_names: Any
) -> tuple[list[str], list[str]]:
    """Return the names of the graph's inputs and outputs.

    The user's names come first. Any further tensor is named after its path, as in hx_0 or
    output_1_0.
    """
    given_in = _flat_names("input_names", input_names, len(inputs))
    given_out = _flat_names("output_names", output_names, len(outputs))
    taken = [*given_in, *given_out]
    if len(set(taken)) < len(taken) or not all(taken):
        raise ValueError(
            f"input_names and output_names must be distinct and not empty, got {taken}"
        )

    def default(path: TreePath, suffix: str) -> str:
        keys = path if path and isinstance(path[0], str) else ("output", *path)
        name = re.sub(r"\W+", "_", "_".join(map(str, keys)))
        while name in taken:
            name += suffix
        taken.append(name)
        return name

    return (
        given_in + [default(path, "_in") for path in inputs[len(given_in) :]],
        given_out + [default(path, "_out") for path in outputs[len(given_out) :]],
    )


def _flat_names(argument: str, names: Any, count: int) -> list[str]:
    flat = [] if names is None else pytree.tree_leaves(names)
    if isinstance(names, str) or len(flat) > count or not all(isinstance(n, str) for n in flat):
        raise ValueError(f"{argument} must be a list of at most {count} names, got {names!r}")
    return flat
