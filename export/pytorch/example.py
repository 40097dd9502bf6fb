"""Flattening a model's nested arguments and results into the named tensors of a graph.

A call such as `model(x, hx=(h, c), flip=True)` has three tensors, at the paths ("x",), ("hx", 0)
and ("hx", 1). They become the graph's inputs x, hx_0 and hx_1, and `flip` becomes a constant.
"""

import dataclasses
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from trtrnn.export.pytorch.host_vector import HostVector, is_host_vector
from trtrnn.loops.frames import Frames
from trtrnn.nn.comparing import positional
from trtrnn.ops.tracers import is_traced

# The indices, keys and field names that lead to a tensor. An input's path starts with the name of
# its argument.
TreePath = tuple[Any, ...]


class Example:
    """The arguments of one call of a model, with flat lists of their tensors and paths.

    Args:
        lengths: the values of the lists and NumPy vectors that count as tensors too. The model
            still gets them in their own form.
    """

    def __init__(
        self,
        model: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        lengths: Collection[list[int]] = (),
    ) -> None:
        self.positional_names = _positional_names(model, len(args))
        forms: dict[int, type] = {}

        def promoted(leaf: Any) -> Any:
            if not is_host_vector(leaf) or list(leaf) not in lengths:
                return leaf
            forms[id(tensor := torch.tensor(list(leaf), dtype=torch.int64))] = type(leaf)
            return tensor

        self._tree = (tuple(args), dict(kwargs))
        if lengths:
            self._tree = _map_with_host_vectors(promoted, self._tree)
        args, kwargs = self._tree
        found = tensors_by_path(dict(zip(self.positional_names, args, strict=True)) | dict(kwargs))
        self.paths, self.tensors = list(found), list(found.values())
        self._forms = [forms.get(id(tensor), Tensor) for tensor in self.tensors]

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the example's args and kwargs, with `tensors` in place of its own tensors."""
        args, kwargs = with_tensors(self._tree, list(map(_in_form, tensors, self._forms)))
        return args, kwargs

    def call(self, model: nn.Module, tensors: Sequence[Tensor]) -> dict[TreePath, Tensor]:
        """Call `model` with `tensors` in place of the example's, and return its result tensors."""
        args, kwargs = self.arguments(tensors)
        return tensors_by_path(model(*args, **kwargs))

    def host_vectors(self) -> list[list[int]]:
        """Return the values of the lists and NumPy vectors of integers that are constants."""
        leaves = pytree.tree_leaves(self._tree, is_leaf=_is_leaf_or_host_vector)
        return [list(leaf) for leaf in leaves if is_host_vector(leaf)]

    def tensors_like(self, other: Any) -> list[Tensor]:
        """Return the tensors of another call, given like `args`, in the order of the example's.

        The call may end with a dict of keywords. One that it leaves out keeps the example's value.
        """
        args = positional(other)
        count = len(self.positional_names)
        by_name = dict(zip(self.positional_names, args, strict=False))
        if len(args) == count + 1 and isinstance(args[-1], Mapping):
            by_name |= args[-1]
        elif len(args) != count:
            raise ValueError(
                f"each example in verify must be a tuple of {count} arguments like args, got "
                f"{len(args)}. Give several examples as a list of tuples."
            )
        found = tensors_by_path(by_name)
        vectors = _map_with_host_vectors(
            lambda leaf: torch.tensor(list(leaf)) if is_host_vector(leaf) else leaf, by_name
        )
        found = tensors_by_path(vectors) | found if set(self._forms) - {Tensor} else found
        tensors = []
        for path, own in zip(self.paths, self.tensors, strict=True):
            tensor = found.get(path) if path[0] in by_name else own
            if tensor is None or (tensor.dim(), tensor.dtype) != (own.dim(), own.dtype):
                got = "none" if tensor is None else f"{tensor.dtype} with {tensor.dim()}"
                raise ValueError(
                    f"each example in verify must have a tensor of {own.dtype} with {own.dim()} "
                    f"axes for {'.'.join(map(str, path))}, got {got}"
                )
            tensors.append(tensor.detach().cpu())
        return tensors


def _map_with_host_vectors(function: Callable[[Any], Any], tree: Any) -> Any:
    return pytree.tree_map(function, tree, is_leaf=_is_leaf_or_host_vector)


def _is_leaf_or_host_vector(value: object) -> bool:
    return is_host_vector(value) or _is_leaf(value)


def _in_form(tensor: Tensor, form: type) -> Any:
    if form is Tensor:
        return tensor
    if is_traced() or torch._C._is_tracing():
        return HostVector(tensor, is_list=form is list)
    return tensor.tolist() if form is list else tensor.numpy()


def _positional_names(model: nn.Module, count: int) -> list[str]:
    if schema := getattr(model.forward, "schema", None):  # TorchScript's methods have one.
        return [argument.name for argument in schema.arguments[1:]][:count]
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
        elif isinstance(leaf, Frames):
            found |= tensors_by_path(list(leaf), path)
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
