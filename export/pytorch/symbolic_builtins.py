"""Keeping sizes and lengths symbolic through `len`, `int`, `list` and their kin, while tracing.

Python makes a plain number of whatever `__len__` or `__int__` returns, which fixes a dynamic size.
So the user's functions call stand-ins for these builtins, and for constructors such as
`torch.LongTensor`. They differ only for a tracer's values.
Only calls are changed, so `isinstance(n, int)` and other threads work as before.
"""

import builtins
import contextlib
import dis
import gc
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch._subclasses import FakeTensor

from trtrnn.export.pytorch.comprehensions import EveryElement, vector_of
from trtrnn.export.pytorch.host_vector import HostVector, unwrapped

# A stand-in is a builtin too, under this prefix and the name of the builtin or the module.
_PREFIX = "_trtrnn_"

_ATTRIBUTE_LOADS = "LOAD_ATTR", "LOAD_METHOD"


def _len(value: Any) -> Any:
    tensor = unwrapped(value)
    return tensor.shape[0] if isinstance(tensor, FakeTensor) and tensor.dim() else NotImplemented


def _number(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def stand_in(value: Any) -> Any:
        if isinstance(value, EveryElement) and convert is torch.sym_int:
            return value
        number = value.item() if isinstance(value, FakeTensor) else value
        is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat)
        return convert(number) if is_symbolic else NotImplemented

    return stand_in


def _list(value: Any) -> Any:
    tensor = unwrapped(value)
    is_vector = isinstance(tensor, FakeTensor) and tensor.dim() == 1
    is_dynamic = is_vector and isinstance(tensor.shape[0], torch.SymInt)
    return HostVector(tensor, is_list=True) if is_dynamic else NotImplemented


def _reduction(name: str) -> Callable[[Any], Any]:
    return lambda value: getattr(value, name)() if isinstance(value, HostVector) else NotImplemented


def _to_tensor(dtype: torch.dtype | None) -> Callable[[Any], Any]:
    def stand_in(value: Any) -> Any:
        vector = value.tensor if isinstance(value, HostVector) else vector_of(value)
        return NotImplemented if vector is None else vector.to(dtype)

    return stand_in


def _to_array(value: Any) -> Any:
    return HostVector(value.tensor) if isinstance(value, HostVector) else NotImplemented


_STAND_INS: dict[ModuleType, dict[str, Callable[[Any], Any]]] = {
    builtins: {
        "len": _len,
        "int": _number(torch.sym_int),
        "float": _number(torch.sym_float),
        "list": _list,
        **{name: _reduction(name) for name in ("max", "min", "sum")},
    },
    # No mode sees these constructors.
    torch: {
        "from_numpy": _to_tensor(None),
        "LongTensor": _to_tensor(torch.int64),
        "IntTensor": _to_tensor(torch.int32),
        "FloatTensor": _to_tensor(torch.float32),
        "Tensor": _to_tensor(torch.float32),
    },
    np: {"array": _to_array, "asarray": _to_array},
}


@contextlib.contextmanager
def symbolic_builtins(codes: Collection[CodeType]) -> Iterator[set[str]]:
    """Make the functions with this code call the stand-ins. Yield the names of those that act."""
    acted: set[str] = set()

    def calling(module: ModuleType, name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            stand_in = _STAND_INS[module][name]
            result = stand_in(*args) if len(args) == 1 and not kwargs else NotImplemented
            if result is NotImplemented:
                return getattr(module, name)(*args, **kwargs)
            acted.add(name)
            return result

        return call

    callers = list(filter(_mentions_any, codes))
    owners = gc.get_referrers(*callers) if callers else []
    originals = {f: f.__code__ for f in owners if isinstance(f, FunctionType)}
    # These stay, since another thread may still be running the changed code afterwards.
    for module, names in _STAND_INS.items():
        calls = {name: calling(module, name) for name in names}
        entries = calls if module is builtins else {module.__name__: SimpleNamespace(**calls)}
        vars(builtins).update({_PREFIX + name: entry for name, entry in entries.items()})
    for function, code in originals.items():
        if (changed := _redirected(code, function.__globals__)) != code:
            function.__code__ = changed
    try:
        yield acted
    finally:
        for function, code in originals.items():
            function.__code__ = code


def _redirected(code: CodeType, scope: Mapping[str, Any]) -> CodeType:
    """Return the code with each call of one of the functions going to its stand-in."""
    names, changed = list(code.co_names), bytearray(code.co_code)
    instructions = list(dis.get_instructions(code))
    for i, load in enumerate(instructions):
        name = load.opname == "LOAD_GLOBAL" and _stand_in_for(instructions[i : i + 3], scope)
        if name and len(names) < 128:
            # The argument is twice the name's index, plus 1 if a call is about to begin.
            changed[load.offset + 1] = 2 * len(names) + changed[load.offset + 1] % 2
            names.append(_PREFIX + name)
    constants = (_redirected(c, scope) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_code=bytes(changed), co_names=tuple(names), co_consts=tuple(constants))


def _stand_in_for(instructions: Sequence[dis.Instruction], scope: Mapping[str, Any]) -> str | None:
    """Return the builtin's or the module's name, if a call such as `len(` or `np.array(` begins."""
    load, following, *rest = instructions
    if load.arg is None or load.arg > 255:  # Its upper bits are in another instruction.
        return None
    if load.argval not in scope:
        is_call = load.arg & 1 and following.opname not in _ATTRIBUTE_LOADS
        return load.argval if is_call and load.argval in _STAND_INS[builtins] else None
    module = scope[load.argval]
    if not (module is torch or module is np) or following.opname not in _ATTRIBUTE_LOADS:
        return None
    # Where a call is marked depends on how the module was imported, and on Python's version.
    is_call = (
        (load.arg & 1 and rest[0].opname not in _ATTRIBUTE_LOADS)
        or following.opname == "LOAD_METHOD"
        or "NULL" in following.argrepr
        or (sys.version_info >= (3, 13) and rest[0].opname == "PUSH_NULL")
    )
    return module.__name__ if is_call and following.argval in _STAND_INS[module] else None


def _mentions_any(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    own = (names.keys() & code.co_names for names in _STAND_INS.values())
    return any(own) or any(map(_mentions_any, inner))
