"""Deciding, without running a step, whether its program still holds, and finding its tensors.

After a trace, this follows every path from the step that the code which ran could have taken:
closures, globals, containers, and the attributes that the code names. A later call reads the same
paths. The program holds if it finds the same types, plain values and kinds of tensors there.
"""

import collections
import enum
import functools
import inspect
import numbers
import operator
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trtrnn.cell.pytorch.user_code import Calls, is_library

Reader = Callable[[Any], Iterable[Any]]

# Reading more than this for each call would take longer than a new trace.
_MOST_READ = 20_000

_PLAIN = (
    *(type(None), type(...), numbers.Number, str, bytes, range, slice, frozenset, enum.Enum),
    *(np.generic, np.dtype, torch.dtype, torch.device, torch.Size, torch.layout, torch.finfo),
    *(types.CodeType, types.MethodDescriptorType, re.Pattern),
    *(torch._ops.OperatorBase, torch._ops.OpOverloadPacket),
)
_hooks_of = operator.itemgetter(
    "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
)
_EVERY_MODULES_HOOKS = _hooks_of(
    {name.removeprefix("_global"): item for name, item in vars(nn.modules.module).items()}
)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Untrackable(Exception):
    """The step reads something whose changes a guard would miss. The message names it."""


class Guard:
    """Checks a step against the one that was traced. It keeps none of that step's tensors."""

    def __init__(
        self, step: object, calls: Calls, tensors: Sequence[Tensor], per_row: Collection[int]
    ) -> None:
        """`tensors` are those that the step used, and `per_row` the ids of those with a batch."""
        walk = _Walk(step, calls, {id(tensor) for tensor in tensors}, per_row)
        if any(id(tensor) not in walk.visited for tensor in tensors):
            raise Untrackable("a tensor that is in no closure, global or attribute")
        self._roots, self._reads, self._labels = walk.roots, walk.reads, walk.labels
        self._types = list(map(type, walk.found))
        self._compared, self._aliases = walk.compared, walk.aliases
        self._expected = [walk.found[i] for i in walk.compared]
        self._tensors = [walk.visited[id(tensor)] for tensor in tensors]
        self.tensor_labels = [walk.labels[i] for i in self._tensors]

    def tensors(self, step: object) -> list[Tensor] | None:
        """Return this step's tensors, or None if it must be traced again."""
        found: list[Any] = [step, *self._roots]
        try:
            for index, read in self._reads:
                found += read(found[index])
            at: Callable[[int], Any] = found.__getitem__
            if [*map(type, found)] != self._types or [*map(at, self._compared)] != self._expected:
                return None
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
            return None  # A path no longer exists.
        for first, second in self._aliases:
            if found[first] is not found[second]:
                return None
        return [*map(at, self._tensors)]


def reachable_tensors(step: object, calls: Calls) -> dict[str, Tensor]:
    """Return the tensors that a guard of this step would pass, by their paths."""
    walk = _Walk(step, calls, (), (), strict=False)
    return {walk.labels[i]: item for i, item in enumerate(walk.found) if isinstance(item, Tensor)}


class _Walk:
    def __init__(
        self,
        step: object,
        calls: Calls,
        used: Collection[int],
        per_row: Collection[int],
        *,
        strict: bool = True,
    ) -> None:
        self._calls, self._used, self._per_row, self._strict = calls, used, per_row, strict
        # A function may import a module for itself, which is then in none of its globals.
        imported = {name for name in calls.imports if not is_library(name)}
        namespaces = [*calls.globals.values(), *([(sys.modules, imported)] if imported else [])]
        self.roots = [namespace for namespace, _ in namespaces]
        self.found: list[Any] = [step, *self.roots]
        self.labels = ["", *[""] * len(self.roots)]
        self.reads: list[tuple[int, Reader]] = []
        self.compared: list[int] = []
        self.aliases: list[tuple[int, int]] = []
        self.visited: dict[int, int] = {}
        self._pending = collections.deque([0])
        for index, (namespace, names) in enumerate(namespaces, 1):
            self._read_items(index, sorted(names & namespace.keys()))
        while self._pending and len(self.found) <= _MOST_READ:
            self._visit(self._pending.popleft())
        if self._pending and strict:
            raise Untrackable(f"more than {_MOST_READ} objects")

    def _visit(self, index: int) -> None:
        item = self.found[index]
        if isinstance(item, _PLAIN) or _is_fixed(item):
            self.compared.append(index)
        elif isinstance(item, types.BuiltinMethodType):
            self._read(index, operator.attrgetter("__name__", "__self__"), [])
        elif isinstance(item, types.MethodType):  # Each read of a method makes a new object.
            self._read(index, operator.attrgetter("__func__", "__self__"), ["", ""])
        elif (first := self.visited.setdefault(id(item), index)) != index:
            self.aliases.append((first, index))
        elif isinstance(item, Tensor):
            if id(item) in self._used:
                self._compare(index, _kind_of_rows if id(item) in self._per_row else _kind_of)
            self._read_attributes(index, self._named(vars(item)))
        elif isinstance(item, np.ndarray):
            self._compare(index, lambda array: (array.dtype, array.shape, array.tobytes()))
        elif isinstance(item, set):
            self._compare(index, lambda items: [frozenset(items)])
        elif isinstance(item, tuple | list | collections.deque):
            self._read(index, iter, [str(i) for i in range(len(item))])
        elif isinstance(item, dict):
            self._read(index, _keys_and_values, ["", *map(str, item)])
            self._read_attributes(index, self._named(getattr(item, "__dict__", ())))
        elif isinstance(item, types.FunctionType):
            self._visit_function(index, item)
        elif isinstance(item, functools.partial):
            self._read(index, operator.attrgetter("func", "args", "keywords"), ["", "", ""])
        elif isinstance(item, type):
            self._visit_class(index, item)
        elif isinstance(item, torch.jit.ScriptModule | operator.attrgetter):
            self._give_up(index)
        elif isinstance(item, nn.Module):
            self._visit_module(index, item)
        else:
            self._visit_object(index, item)

    def _visit_function(self, index: int, function: types.FunctionType) -> None:
        cells = [i for i, cell in enumerate(function.__closure__ or ()) if _is_filled(cell)]
        names = self._named(vars(function))

        def read(f: Any) -> list[Any]:
            contents = [f.__closure__[i].cell_contents for i in cells]
            return [f.__code__, f.__defaults__, f.__kwdefaults__, *contents]

        self._read(index, read, ["", "", "", *(function.__code__.co_freevars[i] for i in cells)])
        self._read_attributes(index, names)

    def _visit_class(self, index: int, kind: type) -> None:
        self.compared.append(index)
        own = [base for base in kind.__mro__ if not is_library(base.__module__)]
        defined = {name for base in own for name in vars(base)}
        named = self._named(name for name in defined if not name.startswith("__"))
        called = {"__call__", "forward", "backward", "setup_context"} & defined
        self._read_attributes(index, sorted({*named, *called}))

    def _visit_module(self, index: int, module: nn.Module) -> None:
        """Read a module with one call, since a step may have many."""
        named = {*self._named(vars(module)), *({"forward"} & vars(module).keys())}
        # The wrapper that torch.compile makes computes what the module inside it does.
        is_compiled = "_orig_mod" in module._modules
        names = [] if is_compiled else sorted(named - vars(nn.Module()).keys())
        children = [
            name
            for name, child in module._modules.items()
            if isinstance(module, _CONTAINERS)
            or id(child) in self._calls.modules
            or self._named([name])
        ]

        def read(m: nn.Module) -> list[Any]:
            own, parts = m.__dict__, m._modules
            tables = filter(None, (*_hooks_of(own), *_EVERY_MODULES_HOOKS))
            hooks = [hook for table in tables for hook in table.values()]
            keys = (m.training, type(m).forward, len(own), *m._parameters, *m._buffers, *parts)
            return [
                _Keys(keys),
                *map(own.__getitem__, names),
                *map(parts.__getitem__, children),
                *m._parameters.values(),
                *m._buffers.values(),
                *hooks,
            ]

        self._read(index, read, ["", *names, *children, *module._parameters, *module._buffers])
        self._read_class(index)

    def _visit_object(self, index: int, item: object) -> None:
        slots = [name for base in type(item).__mro__ for name in vars(base).get("__slots__", ())]
        if not (hasattr(item, "__dict__") or slots or callable(item) or type(item) is object):
            self._give_up(index)
            return
        own = [*getattr(item, "__dict__", ()), *(name for name in slots if hasattr(item, name))]
        if not own:
            self.compared.append(index)
        elif isinstance(item, Mapping):
            self._read(index, _keys_and_values, ["", *map(str, item)])
        elif isinstance(item, types.ModuleType):
            self._read_attributes(index, sorted(self._calls.names.intersection(own)))
        else:
            self._compare(index, lambda each: [len(getattr(each, "__dict__", ()))])
            self._read_attributes(index, self._named(own))
        self._read_class(index)

    def _give_up(self, index: int) -> None:
        if self._strict:
            kind = type(self.found[index]).__name__
            raise Untrackable(f"{self.labels[index]}, which is a {kind}")

    def _named(self, names: Iterable[str]) -> list[str]:
        """Return those of the attributes that the code may have read."""
        reads_any, known = self._calls.reads_any_attribute, self._calls.names
        return [n for n in names if n in known or (reads_any and not n.startswith("__"))]

    def _read_class(self, index: int) -> None:
        if not is_library(type(self.found[index]).__module__):
            self._read(index, lambda item: [type(item)], [""])

    def _read_attributes(self, index: int, names: Sequence[str]) -> None:
        if names:
            self._read(index, lambda item: [getattr(item, name) for name in names], names)

    def _read_items(self, index: int, keys: Sequence[str]) -> None:
        if keys:
            self._read(index, lambda items: map(items.__getitem__, keys), keys)

    def _read(self, index: int, read: Reader, labels: Sequence[str]) -> None:
        self._pending += self._add(index, read, labels)

    def _compare(self, index: int, read: Reader) -> None:
        self.compared += self._add(index, read, [])

    def _add(self, index: int, read: Reader, labels: Sequence[str]) -> range:
        start, parent = len(self.found), self.labels[index]
        self.reads.append((index, read))
        self.found += read(self.found[index])
        padded = [*labels, *[""] * (len(self.found) - start - len(labels))]
        self.labels += (".".join(filter(None, (parent, label))) for label in padded)
        return range(start, len(self.found))


class _Keys(tuple[Any, ...]):
    """The keys of a container, which are compared as one value."""


def _keys_and_values(items: Mapping[Any, Any]) -> list[Any]:
    return [_Keys(items), *items.values()]


def _is_fixed(item: object) -> bool:
    """Return whether an object is the same as long as it is equal, whatever it refers to."""
    if isinstance(item, types.ModuleType):
        return is_library(item.__name__)
    if isinstance(item, types.BuiltinMethodType):
        return item.__self__ is None or isinstance(item.__self__, types.ModuleType)
    if isinstance(item, type | types.FunctionType):
        return is_library(item.__module__) and not getattr(item, "__closure__", None)
    # The fields of named tuples and slots are such descriptors.
    return isinstance(item, _Keys) or (
        inspect.isdatadescriptor(item) and is_library(type(item).__module__)
    )


def _is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


_kind_of = operator.attrgetter("dtype", "shape", "requires_grad", "device")


def _kind_of_rows(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape[1:], tensor.requires_grad, tensor.device
