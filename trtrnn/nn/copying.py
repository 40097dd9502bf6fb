"""Copying a model with all that belongs to it, and leaving the original alone."""

import copy
import pickle
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from trtrnn.nn.rebinding import Rebinder
from trtrnn.nn.references import (
    ATOMS,
    TENSOR_HOOKS,
    class_attributes,
    hook_tables,
    named_tensors,
    reachable,
)

Model = TypeVar("Model", bound=nn.Module)

# Copying a lock or a file raises the first, and copying a queue of multiprocessing the second.
_REFUSALS = (TypeError, RuntimeError, pickle.PicklingError)


def copy_of(model: Model, *, temporary: bool = True) -> Model:
    """Return a deep copy of a model, whose hooks and functions refer to the copy.

    Unlike `copy.deepcopy`, it keeps the hooks, attributes and gradients of parameters. Computed
    tensors, such as pruning leaves behind, are copied without their history. Objects that cannot be
    copied, such as locks and files, are shared, and so is all that a hook holds besides the model.
    A warning names each hook that still reaches the original.

    Args:
        temporary: the copy serves an export. So a hook that is an object is copied too, to keep
            the export's calls out of its records. A hook that names the model as a global gets
            globals of its own, which would miss the user's later assignments.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    memo = _deep_copy(model)
    hooks = [(table, key, hook) for _, table in hook_tables(model) for key, hook in table.items()]
    if temporary:
        hooks = [(table, key, _copied_if_possible(hook, memo)) for table, key, hook in hooks]
    # The memo also has the shared objects, and entries of deepcopy's and torch's own.
    copies = {k: v for k, v in memo.items() if isinstance(k, int) and k not in (id(v), id(memo))}
    rebinder = Rebinder(copies, rebind_globals=temporary)
    for part in copies.values():
        _rebind_contents(part, rebinder)
    for table, key, hook in hooks:
        copies[id(table)][key] = rebinder.hook(hook)
    copied: Model = copies[id(model)]
    if escaping := _reaching(_callables(copied), model, set(map(id, copied.modules()))):
        warnings.warn(
            f"in the copy of the model, {' and '.join(escaping)} can still read and write the "
            "original, through a global, a view of a tensor or another object. Close over the "
            "model itself, or use the hook's `module` argument.",
            stacklevel=3,
        )
    return copied


def _deep_copy(model: nn.Module) -> dict[int, Any]:
    """Copy the model but for its hooks, and return the memo, which has each copy by the old id."""
    tensors = [tensor for _, tensor in named_tensors(model)]
    extras = [(vars(t), t.grad if t.is_leaf else None) for t in tensors]
    held = pytree.tree_leaves([extras, [vars(module) for module in model.modules()]])

    def copied(shared: list[Any]) -> tuple[dict[int, Any], Any]:
        memo: dict[int, Any] = {id(value): value for value in shared}
        memo |= {id(table): type(table)() for _, table in hook_tables(model)}
        return memo, _deepcopy((model, tensors, extras), memo)[2]

    # A `forward` that is set on an instance is treated like a hook.
    shared = [vars(module)["forward"] for module in model.modules() if "forward" in vars(module)]
    try:
        memo, new_extras = copied(shared)
    except _REFUSALS:
        memo, new_extras = copied(shared + [value for value in held if _is_uncopyable(value)])

    for old, (attributes, grad) in zip(tensors, new_extras, strict=True):
        new = memo[id(old)]
        vars(new).update(attributes | vars(new))
        if grad is not None:
            new.grad = grad
        for key in TENSOR_HOOKS:
            if (table := getattr(old, key)) is not None:
                setattr(new, key, memo[id(table)])
    return memo


def _is_uncopyable(value: object) -> bool:
    if isinstance(value, Tensor | nn.Module):
        return False
    try:
        _deepcopy(value, {})
    except _REFUSALS:
        return True
    return False


def _copied_if_possible(hook: Any, memo: dict[int, Any]) -> Any:
    # A failure would leave half-made copies in the memo.
    trial = dict(memo)
    try:
        hook = _deepcopy(hook, trial)
    except _REFUSALS:
        return hook
    memo[id(memo)].append(trial.pop(id(trial), None))  # This list keeps the originals alive.
    memo.update(trial)
    return hook


class _WithoutHistory(TorchFunctionMode):
    """Lets `copy.deepcopy` copy a computed tensor, which it otherwise refuses."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _deepcopy(value: Any, memo: dict[int, Any]) -> Any:
    with _WithoutHistory():
        return copy.deepcopy(value, memo)


def _rebind_contents(part: Any, rebinder: Rebinder) -> None:
    """Replace the functions that a copied list, dict or object holds, which deepcopy left."""
    table = part if isinstance(part, list | dict) else getattr(part, "__dict__", None)
    if isinstance(table, list | dict):
        for key, value in list(table.items() if isinstance(table, dict) else enumerate(table)):
            if type(value) in ATOMS:
                continue
            if (
                rebound := (rebinder.hook if key == "forward" else rebinder.value)(value)
            ) is not value:
                table[key] = rebound


def _callables(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the model's hooks and the functions among its attributes, each with a description."""
    for name, table in hook_tables(model):
        for hook in table.values():
            called = getattr(hook, "__name__", type(hook).__name__)
            yield f"the hook {called} of {name or 'the model'}", hook
    for name, module in model.named_modules():
        for key, value in vars(module).items():
            # A scripted module makes its own methods anew when it is copied.
            if not key.endswith("_hooks") and not isinstance(module, torch.jit.ScriptModule):
                for leaf in filter(callable, pytree.tree_leaves(value)):
                    yield f"the function {f'{name}.{key}'.lstrip('.')}", leaf


def _reaching(callables: Iterable[tuple[str, Any]], model: nn.Module, ends: set[int]) -> list[str]:
    """Return the descriptions of the callables that reach the model other than through `ends`."""
    targets = {_identity(part) for part in (*model.modules(), *dict(named_tensors(model)).values())}
    return [
        name
        for name, value in callables
        if any(_identity(held) in targets for held in reachable(value, frozenset(), ends))
    ]


def _identity(value: Any) -> int:
    """Return an id that a tensor shares with its views and with its `data`."""
    is_dense = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return id(value.untyped_storage() if is_dense else value)


class _StandIn:
    """Takes the place of a part's copy, to learn what a copy's hooks would reach."""


def escapes_copying(model: nn.Module) -> bool:
    """Return whether a hook or a method of `copy_of(model)` would still reach the original."""
    attributes = [value for module in model.modules() for value in vars(module).values()]
    parts = [*model.modules(), *(tensor for _, tensor in named_tensors(model))]
    parts += [v for v in attributes if type(v) not in (tuple, *ATOMS) and not callable(v)]
    rebinder = Rebinder({id(part): _StandIn() for part in parts}, rebind_globals=True)
    rebound = [(name, rebinder.hook(value)) for name, value in _callables(model)]
    rebound += [("a method", value) for value in class_attributes(model) if callable(value)]
    return bool(_reaching(rebound, model, rebinder.new))
