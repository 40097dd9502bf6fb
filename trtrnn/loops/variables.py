"""Snapshots of all that a loop's variables lead to, which show what one step has changed."""

import collections
import functools
import numbers
import pickle
import random
import types
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trtrnn.cell.pytorch.user_code import is_library
from trtrnn.loops.frames import Frames, parts_of
from trtrnn.loops.step_numbers import StepNumber

Path = tuple[Any, ...]
ABSENT: Any = type("Absent", (), {})()

PLAIN = (
    *(type(None), numbers.Number, str, bytes, range, slice),
    *(torch.dtype, torch.device, torch.SymInt, torch.SymFloat),
)
_SETTINGS = {bool, float, str, type(None)}
_LEAVES = {int, Tensor, nn.Parameter, StepNumber}
_SEQUENCES = list, tuple, collections.deque
TORCH_ATTRIBUTES = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}
_UNREAD = TORCH_ATTRIBUTES - {"training"}
_HOOKS = "_forward_pre_hooks", "_forward_hooks"

# A model may hold a vocabulary or a trainer, which no step changes and which take long to read.
# Of a longer container the length counts, and of a deeper object or a larger array its identity.
_LONGEST, _DEEPEST, _LARGEST_ARRAY = 256, 3, 1 << 16


class Node(NamedTuple):
    """A container, and its contents at the time of the snapshot."""

    container: Any
    contents: dict[Any, Any]


class Snapshot:
    """The contents of some objects, and of the containers that they lead to, at one moment."""

    def __init__(self, roots: Mapping[Any, Any] | None = None) -> None:
        self.settings: list[Any] = []
        """The plain values that may choose a step's branches, apart from exact sizes."""
        self.nodes: dict[int, Any] = {}
        self.roots = {name: self.read(root) for name, root in (roots or {}).items()}

    def read(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind in _SETTINGS:
            self.settings.append(value)
            return value
        if kind in _LEAVES:
            return value
        if kind is collections.OrderedDict and value:
            self.settings += (key for key in value if type(key) is int)  # These may be hooks.
        if (key := id(value)) in self.nodes:
            return self.nodes[key]
        is_module = isinstance(value, nn.Module)
        is_collection = isinstance(value, (*_SEQUENCES, dict))
        if not (is_module or is_collection or depth < _DEEPEST):
            return value
        if (contents := _contents(value)) is None:
            return _summary(value)
        if depth and is_collection and len(contents) > _LONGEST:
            return len(contents)
        # A module is read once. Any other container is shared, unless it holds itself.
        self.nodes[key] = value
        is_object = not is_collection and kind is not types.CellType
        depth = 1 if is_module else depth + is_object
        node = Node(value, {name: self.read(item, depth) for name, item in contents.items()})
        if not is_module:
            self.nodes[key] = node
        return node


def _contents(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, types.CellType):
        return {} if value == types.CellType() else {"": value.cell_contents}
    if isinstance(value, nn.Module):
        own = vars(value)
        named = {name: item for name, item in own.items() if name not in _UNREAD}
        if not isinstance(value, torch.jit.ScriptModule):
            named |= {name: own[name] for name in _HOOKS if own[name]}
            named |= {**own["_parameters"], **own["_buffers"], **own["_modules"]}
        return named
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(parts_of(value)))
    if isinstance(value, dict):
        return value
    if isinstance(value, types.FunctionType):
        return dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
    if isinstance(value, types.MethodType):
        return {"__self__": value.__self__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    owner = value if isinstance(value, type) else type(value)
    is_users = not is_library(owner.__module__) or owner is types.SimpleNamespace
    if not is_users or isinstance(value, Tensor):
        return None
    slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
    filled = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **filled}


def _summary(value: Any) -> Any:
    """Return something that changes with an object which has no contents to follow."""
    if isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_ARRAY:
        return zlib.crc32(value.tobytes())
    if isinstance(value, np.random.RandomState):
        return zlib.crc32(pickle.dumps(value.get_state()))
    if isinstance(value, np.random.Generator):
        return str(value.bit_generator.state)
    if isinstance(value, random.Random):
        return hash(value.getstate())
    return len(value) if isinstance(value, set) else value


class Change(NamedTuple):
    path: Path
    old: Any
    new: Any


class Growth(NamedTuple):
    """The items that a step added to one end of a list."""

    path: Path
    items: list[Any]
    at_front: bool
    neighbour: Any
    """The item that was at this end before."""
    is_local: bool
    """Whether one path leads to it, through nothing but lists and dicts."""


class Difference:
    """What differs between two snapshots. `ABSENT` stands for what one of them lacks."""

    def __init__(self, before: Mapping[Any, Any], after: Mapping[Any, Any]) -> None:
        self.changes: list[Change] = []
        self.growths: dict[int, Growth] = {}
        self.unchanged: set[int] = set()
        """The ids of the tensors that some place still holds."""
        self._compare_contents(before, after, (), is_local=True)

    def _compare_contents(
        self, old: Mapping[Any, Any], new: Mapping[Any, Any], path: Path, is_local: bool
    ) -> None:
        for key, after in new.items():
            before = old.get(key, ABSENT)
            if before is not after:
                self._compare(before, after, (*path, key), is_local)
            elif isinstance(after, Tensor):
                self.unchanged.add(id(after))
        self.changes += (Change((*path, key), old[key], ABSENT) for key in old.keys() - new.keys())

    def _compare(self, old: Any, new: Any, path: Path, is_local: bool) -> None:
        if type(new) is not Node:
            if value_of(old) is not new and not _are_equal(old, new):
                self.changes.append(Change(path, old, new))
            return
        container = new.container
        is_local &= isinstance(container, (*_SEQUENCES, dict)) or len(path) == 1
        if isinstance(container, nn.Module) and value_of(old) is not container:
            self.changes.append(Change(path, value_of(old), container))
        elif type(old) is not Node or _kind(old.container) is not _kind(container):
            self.changes.append(Change(path, old, None))
            self._compare_contents({}, new.contents, path, is_local)
        elif isinstance(container, list) and (growth := _growth(old, new, path, is_local)):
            is_shared = id(container) in self.growths
            self.growths[id(container)] = growth._replace(is_local=is_local and not is_shared)
        else:
            self._compare_contents(old.contents, new.contents, path, is_local)


def _growth(old: Node, new: Node, path: Path, is_local: bool) -> Growth | None:
    before, after = (list(map(value_of, node.contents.values())) for node in (old, new))
    if (count := len(after) - len(before)) <= 0:
        return None
    if [*map(id, after[: len(before)])] == [*map(id, before)]:
        return Growth(path, after[len(before) :], False, (before or [None])[-1], is_local)
    if [*map(id, after[count:])] == [*map(id, before)]:
        return Growth(path, after[:count], True, before[0], is_local)
    return None


def _kind(container: Any) -> type:
    return list if isinstance(container, Frames) else type(container)


def _are_equal(old: Any, new: Any) -> bool:
    return type(old) is type(new) and isinstance(old, PLAIN) and repr(old) == repr(new)


def value_of(entry: Any) -> Any:
    return entry.container if type(entry) is Node else entry


def found_at(root: Any, path: Path) -> Any:
    for key in path:
        root = (_contents(root) or {})[key]
    return root


def assign(root: Any, path: Path, value: Any) -> Any:
    """Put a value at a path. Return `root`, which is made anew if it is a tuple."""
    if not path:
        return value
    key, old = path[0], found_at(root, path[:1])
    if (new := assign(old, path[1:], value)) is old:
        return root
    if isinstance(root, tuple):
        items = [*root[:key], new, *root[key + 1 :]]
        return root._make(items) if hasattr(root, "_make") else type(root)(items)
    if isinstance(root, types.CellType):
        root.cell_contents = new
    elif isinstance(root, (*_SEQUENCES, dict)):
        root[key] = new  # type: ignore[index]
    elif isinstance(root, nn.Module) and key in root._buffers:
        root._buffers[key] = new
    else:
        object.__setattr__(root, key, new)
    return root


def name_of(path: Path) -> str:
    """Return a path as the user would write it."""
    keys = (f".{key}" if isinstance(key, str) else f"[{key}]" for key in path[1:] if key != "")
    return "".join([str(path[0]), *keys])
