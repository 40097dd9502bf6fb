"""Finding the hooks of a model, and the objects that their code can get at."""

import collections
import dis
import functools
import inspect
import itertools
import sys
import types
import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

# These are the names of the globals and attributes that the code in question mentions.
Names = frozenset[str]

ATOMS = (str, bytes, int, float, complex, types.NoneType)
COLLECTIONS = (tuple, list, set, frozenset, collections.deque)
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")

# A hook may close over a whole data set, so a search ends after this many objects. The nearest come
# first.
_SEARCH_LIMIT = 20_000

_LIBRARIES = {"torch", "trtrnn", "numpy", *sys.stdlib_module_names}


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(model.named_parameters(), model.named_buffers())


def hook_tables(model: nn.Module) -> Iterator[tuple[str, dict[int, Any]]]:
    """Yield each dict of hooks, with the name of the module or tensor that has it."""
    for name, module in model.named_modules():
        for key, table in vars(module).items():
            if key.startswith("_") and key.endswith("_hooks") and isinstance(table, dict):
                yield name, table
    for name, tensor in named_tensors(model):
        for key in TENSOR_HOOKS:
            if (table := getattr(tensor, key)) is not None:
                yield name, table


def reaches(start: Any, names: Names, targets: Container[int], ends: Container[int] = ()) -> bool:
    """Return whether code that has `start` can get at an object whose id is among `targets`."""
    return any(id(value) in targets for value in reachable(start, names, ends))


def reachable(start: Any, names: Names, ends: Container[int] = ()) -> Iterator[Any]:
    """Yield the objects that code which has `start` can get at.

    The search follows only the globals and attributes that the code mentions, so a hook that reads
    `trainer.step` does not reach `trainer.model`. It does not look into the objects in `ends`.
    """
    queue, seen = collections.deque([(start, names)]), {}
    while queue:
        value, names = queue.popleft()
        yield value
        if id(value) in ends or type(value) in ATOMS or (id(value), names) in seen:
            continue
        seen[id(value), names] = value  # This keeps it alive, so that its id stays its own.
        names = names_in(value, names)
        room = max(0, _SEARCH_LIMIT - len(seen) - len(queue))
        queue += ((held, names) for held in itertools.islice(_held_by(value, names), room))


def names_in(value: Any, otherwise: Names) -> Names:
    """Return the names that the code of a callable mentions, or `otherwise` if it has no code."""
    kind = type(value)
    if kind is types.FunctionType:
        return _mentioned(value.__code__)
    if kind is types.MethodType:
        return names_in(value.__func__, otherwise)
    if issubclass(kind, functools.partial):
        return names_in(value.func, otherwise)
    return otherwise


def _mentioned(code: types.CodeType) -> Names:
    # A string may be the name that is passed to getattr.
    strings = [value for value in code.co_consts if isinstance(value, str)]
    inner = [_mentioned(value) for value in code.co_consts if isinstance(value, types.CodeType)]
    return frozenset(code.co_names).union(strings, *inner)


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """Return the globals that a function reads. A library's hold no model, and are left out."""
    scope = function.__globals__
    if str(scope.get("__name__")).partition(".")[0] in _LIBRARIES:
        return {}
    return {n: scope[n] for n in operands(function.__code__, "LOAD_GLOBAL") if n in scope}


@functools.lru_cache(maxsize=1024)
def operands(code: types.CodeType, instruction: str) -> Names:
    """Return the names to which the code, or a function inside it, applies an instruction."""
    own = [step.argval for step in dis.get_instructions(code) if step.opname == instruction]
    inner = [operands(c, instruction) for c in code.co_consts if isinstance(c, types.CodeType)]
    return frozenset(own).union(*inner)


def class_attributes(model: nn.Module) -> list[Any]:
    """Return the methods and other attributes of the user's own classes among the modules."""
    classes = {cls for module in model.modules() for cls in type(module).__mro__[:-1]}
    own = [cls for cls in classes if not cls.__module__.startswith(("torch.", "trtrnn."))]
    return [value for cls in own for key, value in vars(cls).items() if key != "__init__"]


def contents(cell: types.CellType) -> list[Any]:
    """Return a list of the value of a closure's variable, which is empty if it is not assigned."""
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _held_by(value: Any, names: Names) -> Iterable[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        return [
            *(held for cell in value.__closure__ or () for held in contents(cell)),
            *(value.__defaults__, value.__kwdefaults__, vars(value)),
            *globals_of(value).values(),
        ]
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind is types.BuiltinMethodType:
        return (value.__self__,)
    if issubclass(kind, functools.partial):
        return value.func, value.args, value.keywords
    if kind is weakref.ref or kind in weakref.ProxyTypes:
        return (referent(value),)
    if issubclass(kind, dict):
        return itertools.chain.from_iterable(list(value.items()))
    if issubclass(kind, COLLECTIONS):
        return list(value)
    return _attributes(value, names | {"__call__", "__wrapped__"})


def referent(reference: Any) -> Any:
    """Return the object behind a weak reference or proxy, or None if it is gone."""
    try:
        return reference() if type(reference) is weakref.ref else reference.__repr__.__self__
    except (ReferenceError, AttributeError):
        return None


def _attributes(owner: Any, names: Names) -> Iterator[Any]:
    """Yield those of the named attributes that an object has, without running any of its code."""
    for name in names:
        found = inspect.getattr_static(owner, name, None)
        found = found.fget if isinstance(found, property) else found
        if isinstance(found, types.FunctionType) and not isinstance(owner, types.ModuleType):
            yield types.MethodType(found, owner)
        elif found is not None:
            yield found
        elif isinstance(owner, nn.Module):
            yield (owner._modules | owner._parameters | owner._buffers).get(name)
