"""Keeping sizes and lengths symbolic through `len`, `int`, `list` and their kin, while tracing.

Python makes a plain number of whatever `__len__` or `__int__` returns, which fixes a dynamic size.
So the user's functions call stand-ins for these builtins, which differ only for a tracer's values.
Only calls are changed, so `isinstance(n, int)` and other threads work as before.
"""

import builtins
import contextlib
import dis
import gc
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._subclasses import FakeTensor

from trtrnn.export.pytorch.comprehensions import EveryElement
from trtrnn.export.pytorch.host_vector import HostVector, unwrapped

# A stand-in is a builtin too, under this prefix and the other's name.
_PREFIX = "_trtrnn_"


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


_STAND_INS = {
    "len": _len,
    "int": _number(torch.sym_int),
    "float": _number(torch.sym_float),
    "list": _list,
    **{name: _reduction(name) for name in ("max", "min", "sum")},
}


@contextlib.contextmanager
def symbolic_builtins(codes: Collection[CodeType]) -> Iterator[set[str]]:
    """Make the functions with this code call the stand-ins. Yield the names of those that act."""
    acted: set[str] = set()

    def calling(name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = _STAND_INS[name](*args) if len(args) == 1 and not kwargs else NotImplemented
            if result is NotImplemented:
                return getattr(builtins, name)(*args, **kwargs)
            acted.add(name)
            return result

        return call

    callers = [code for code in codes if _redirected(code, {}) != code]
    owners = gc.get_referrers(*callers) if callers else []
    originals = {f: f.__code__ for f in owners if isinstance(f, FunctionType)}
    for function, code in originals.items():
        # These stay, since another thread may still be running the changed code afterwards.
        vars(builtins).update({_PREFIX + name: calling(name) for name in _STAND_INS})
        function.__code__ = _redirected(code, function.__globals__)
    try:
        yield acted
    finally:
        for function, code in originals.items():
            function.__code__ = code


def _redirected(code: CodeType, shadowed: Collection[str]) -> CodeType:
    """Return the code with each call of one of the builtins going to its stand-in."""
    names, instructions = list(code.co_names), bytearray(code.co_code)
    for load in dis.get_instructions(code):
        # The argument is twice the name's index, plus 1 if the value is about to be called.
        is_call = load.opname == "LOAD_GLOBAL" and load.arg is not None and load.arg & 1
        if is_call and load.argval in _STAND_INS.keys() - shadowed and len(names) < 128:
            instructions[load.offset + 1] = 2 * len(names) + 1
            names.append(_PREFIX + load.argval)
    constants = (_redirected(c, shadowed) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(
        co_code=bytes(instructions), co_names=tuple(names), co_consts=tuple(constants)
    )
