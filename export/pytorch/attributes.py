"""What a model stores in its own attributes and buffers when it is called."""

import contextlib
import copy
import dataclasses
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trtrnn.loops.variables import TORCH_ATTRIBUTES

# A stored value gets this added, to see whether the model reads it. A counter that matters only
# after more calls than this goes unnoticed.
FAR = 2**14


@contextlib.contextmanager
def restoring_attributes(model: nn.Module) -> Iterator[None]:
    """Undo the block's assignments to the model's attributes, buffers, lists, dicts and helpers."""
    tables: list[Any] = [t for module in model.modules() for t in _tables(module)]
    tables += [vars(helper) for helper in _helpers(model).values()]
    tables += [table[key] for table, key in _slots(model).values() if _is_table(table[key])]
    saved = [table.copy() for table in tables]
    try:
        yield
    finally:
        for table, entries in zip(tables, saved, strict=True):
            # A helper may be shared with other threads, as a logger is.
            if list(map(id, _items(table))) != list(map(id, _items(entries))):
                table.clear()
                (table.extend if isinstance(table, list) else table.update)(entries)


def check_stateless(
    model: nn.Module, call: Callable[[], Sequence[Tensor]], other_call: Callable[[], object]
) -> None:
    """Raise if what one call stores in the model changes the results of a later call.

    An ONNX graph remembers nothing between runs, and PyTorch would drop the updates silently. A
    model may still cache a table, or keep a copy of a state that it also takes as an argument.
    `call` and `other_call` run the model on different inputs.
    """
    if not (written := written_by(model, call)):
        return

    def results() -> list[Tensor]:
        with torch.random.fork_rng(devices=[]):
            return [tensor.clone() for tensor in call()]

    def stored() -> dict[str, list[Any]]:
        return {name: copy.deepcopy(_leaves(*_slots(model)[name])) for name in written}

    with restoring_attributes(model):
        first, after_first = results(), stored()
        other_call()
        varying = [name for name, now in stored().items() if not are_equal(now, after_first[name])]
        try:
            same = are_equal(results(), first)
            for table, key in (_slots(model)[name] for name in varying):
                table[key] = pytree.tree_map(lambda v: v + FAR if _counts(v) else v, table[key])
            same = same and are_equal(results(), first)
        except Exception:  # Only what is stored differs from the first call, which passed.
            same = False
    if not same:
        buffers = dict(model.named_buffers())
        state = (
            f"the {'buffer' if n in buffers else 'attribute'} {n!r}" for n in varying or written
        )
        raise ValueError(
            f"the model keeps state between calls in {' and '.join(state)}, and the file would "
            "drop each update. Pass the state in as an argument, and out as a result. With "
            "streaming=True it may stay, if it is made of tensors, ints and floats."
        )


def demote_caches(model: nn.Module, call: Callable[[], object]) -> None:
    """Make plain attributes of the buffers that `call` assigns, or they would become outputs."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    with restoring_attributes(model):
        call()
        now = model.named_buffers(remove_duplicate=False)
        assigned = [name for name, tensor in now if tensor is not buffers.get(name)]
    moved = []
    for path, _, key in (name.rpartition(".") for name in assigned):
        module = model.get_submodule(path)
        if _tables(module) and key in module._buffers:
            vars(module)[key] = module._buffers.pop(key)
            moved.append((module, key))
    if not moved:
        return
    try:
        with restoring_attributes(model):
            call()
    except Exception:  # The model looks for them among its buffers.
        for module, key in moved:
            module._buffers[key] = vars(module).pop(key)


def stored_tensors(model: nn.Module) -> list[Tensor]:
    """Return the model's parameters, buffers and other tensor attributes."""
    leaves = (leaf for slot in _slots(model).values() for leaf in _leaves(*slot))
    return [*model.parameters(), *(leaf for leaf in leaves if isinstance(leaf, Tensor))]


def written_by(model: nn.Module, call: Callable[[], object]) -> list[str]:
    """Return the dotted names of the attributes and buffers that a call assigns or writes into."""
    with restoring_attributes(model):
        # Holding the tensors keeps their ids from being used again.
        before, _held = _fingerprints(model), stored_tensors(model)
        call()
        return [name for name, now in _fingerprints(model).items() if now != before.get(name)]


def _tables(module: nn.Module) -> tuple[Any, ...]:
    # TorchScript keeps its attributes in C++. If it has state there, verification fails.
    if isinstance(module, torch.jit.ScriptModule):
        return ()
    return vars(module), module._buffers, module._parameters


def _helpers(model: nn.Module) -> dict[str, Any]:
    """Return the plain objects in the model's attributes, which may hold a state for it."""
    return {
        f"{prefix}.{key}".lstrip("."): value
        for prefix, module in model.named_modules()
        for key, value in (vars(module).items() if _tables(module) else ())
        if key not in TORCH_ATTRIBUTES
        and type(getattr(value, "__dict__", None)) is dict
        and not isinstance(value, nn.Module | Tensor | dict | types.ModuleType | types.FunctionType)
    }


def _slots(model: nn.Module) -> dict[str, tuple[Any, str]]:
    """Return the table and the key of each place but a trained weight, by its dotted name."""
    owners = [(prefix, t) for prefix, module in model.named_modules() for t in _tables(module)]
    owners += [(n, vars(h)) for n, h in _helpers(model).items() if not dataclasses.is_dataclass(h)]
    return {
        f"{prefix}.{key}".lstrip("."): (table, key)
        for prefix, table in owners
        for key, value in table.items()
        if key not in TORCH_ATTRIBUTES
        and not (isinstance(value, nn.Parameter) and value.requires_grad)
    }


def _leaves(table: Any, key: str) -> list[Any]:
    tree = table[key]
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        tree = [getattr(tree, field.name, None) for field in dataclasses.fields(tree)]
    return [v for v in pytree.tree_leaves(tree) if isinstance(v, Tensor | int | float)]


def _fingerprints(model: nn.Module) -> dict[str, list[Any]]:
    """Return something for each slot that changes when it is assigned, or written in place."""
    return {name: list(map(_fingerprint, _leaves(*slot))) for name, slot in _slots(model).items()}


def _fingerprint(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    # A write through `data` changes nothing but the elements.
    is_plain = leaf.layout == torch.strided and not leaf.is_quantized and not leaf.is_meta
    wide = torch.complex128 if leaf.is_complex() else torch.float64
    total = leaf.detach().sum(dtype=wide).nan_to_num().item() if is_plain else None
    return id(leaf), leaf._version, total


def _items(table: Any) -> list[Any]:
    return table if isinstance(table, list) else [*table, *table.values()]


def _is_table(value: object) -> bool:
    return type(value) in (list, dict)


def _counts(value: object) -> bool:
    return value.dtype != torch.bool if isinstance(value, Tensor) else type(value) in (int, float)


def are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    pairs = zip(map(torch.as_tensor, first), map(torch.as_tensor, second), strict=False)
    return len(first) == len(second) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and torch.allclose(a, b, 0, 0, equal_nan=True)
        for a, b in pairs
    )
