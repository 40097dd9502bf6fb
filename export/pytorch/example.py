"""A model's arguments and results as flat lists of named tensors."""

import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

# The way to a tensor: an argument's name, then indices, keys and fields.
Path = tuple[Any, ...]


class Example:
    """The arguments of one call. All that is not a tensor becomes a constant of the graph."""

    def __init__(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.positional = _positional_names(model, len(args))
        self._tree = (tuple(args), dict(kwargs))
        found = named_tensors(dict(zip(self.positional, args, strict=True)) | dict(kwargs))
        self.paths, self.tensors = list(found), list(found.values())

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The example with other tensors in the places of its own."""
        args, kwargs = with_tensors(self._tree, tensors)
        return args, kwargs

    def call(self, model: nn.Module, tensors: Sequence[Tensor]) -> dict[Path, Tensor]:
        args, kwargs = self.arguments(tensors)
        return named_tensors(model(*args, **kwargs))


def _positional_names(model: nn.Module, count: int) -> list[str]:
    names: list[str] = []
    for parameter in inspect.signature(model.forward).parameters.values():
        if parameter.kind == parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}_{i}" for i in range(count)]
        names.append(parameter.name)
    return (names + [f"input_{i}" for i in range(len(names), count)])[:count]


def _is_opaque(value: object) -> bool:
    return isinstance(value, PackedSequence) or dataclasses.is_dataclass(value)


def _label(key: Any) -> Any:
    """Each kind of pytree key has one field: an index, a key or a name."""
    return getattr(key, dataclasses.fields(key)[0].name)


def named_tensors(tree: Any, root: Path = ()) -> dict[Path, Tensor]:
    found = {}
    for keys, leaf in pytree.tree_leaves_with_path(tree, is_leaf=_is_opaque):
        path = (*root, *map(_label, keys))
        if isinstance(leaf, Tensor):
            found[path] = leaf
        elif isinstance(leaf, PackedSequence):
            raise TypeError(
                "a PackedSequence cannot be an input or an output of a graph. Pass the padded "
                "batch and its lengths, and pack and pad inside the model."
            )
        elif dataclasses.is_dataclass(leaf):
            found |= named_tensors(_fields(leaf), path)
    return found


def with_tensors(tree: Any, tensors: Sequence[Tensor]) -> Any:
    """`tree` with these in the places of its tensors, in the order of `named_tensors`."""
    remaining = iter(tensors)

    def replace(leaf: Any) -> Any:
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            fields = pytree.tree_map(replace, _fields(leaf), is_leaf=_is_opaque)
            return dataclasses.replace(leaf, **fields)
        return next(remaining) if isinstance(leaf, Tensor) else leaf

    return pytree.tree_map(replace, tree, is_leaf=_is_opaque)


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def port_names(
    inputs: Sequence[Path], input_names: Any, outputs: Sequence[Path], output_names: Any
) -> tuple[list[str], list[str]]:
    """The given names, and for the other tensors their paths: hx_0, or output_1_0."""
    given_in = _flat_names("input_names", input_names, len(inputs))
    given_out = _flat_names("output_names", output_names, len(outputs))
    taken = [*given_in, *given_out]
    if len(set(taken)) < len(taken) or not all(taken):
        raise ValueError(
            f"input_names and output_names must be distinct and not empty, got {taken}"
        )

    def default(path: Path, suffix: str) -> str:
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
