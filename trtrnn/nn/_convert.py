"""Turning the recurrent layers of an existing model into ours.

Ours have the attributes and parameters of those that they replace, so a layer only changes class.
That keeps its hooks, parametrizations and place in the model.
"""

import copy
import functools
import sys
import warnings
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils import _pytree as pytree

from trtrnn.nn._dense import allow_compiling
from trtrnn.nn._recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from trtrnn.nn._sru import SRU
from trtrnn.nn._sru_cell import SRUCell

Model = TypeVar("Model", bound=nn.Module)
Class = Any  # a subclass of nn.Module, which mypy does not take to be hashable

# `forward`, and the steps into which the `sru` package splits it.
_FORWARD_PASS = ("forward", "apply_recurrence", "compute_UV", "compute_U", "get_dropout_mask_")


def convert(model: Model) -> Model:
    """A copy of `model` whose recurrent layers, at any depth, run on trtrnn's kernels.

    It covers LSTM, GRU, RNN and their cells from `torch.nn`, and SRU and SRUCell from `sru`. A
    subclass with its own `forward` stays as it is, with a warning. On a GPU, a layer for which
    trtrnn has no fast schedule still runs on PyTorch's kernels, and warns when it does.
    """
    converted = copy_of(model)
    for module, ours in conversions(converted).items():
        module.__class__ = ours
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # copying parts them, and cuDNN may yet run the layer
    return converted


def copy_of(model: Model) -> Model:
    """A deep copy, also of a model that holds computed tensors, as pruning leaves them."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    held = pytree.tree_leaves([vars(module) for module in model.modules()])
    memo = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    try:
        return copy.deepcopy(model, dict(memo))
    except TypeError:  # a lock, a file or the like, which the copy can share
        shared = {id(v): v for v in held if not isinstance(v, Tensor | nn.Module) and _unique(v)}
        return copy.deepcopy(model, memo | shared)


def _unique(value: object) -> bool:
    try:
        copy.deepcopy(value)
    except TypeError:
        return True
    return False


def conversions(model: nn.Module) -> dict[nn.Module, Class]:
    """The class that each convertible layer is to take."""
    found = {}
    for name, module in model.named_modules():
        base = _replaced_base(type(module))
        if base is None:
            continue
        own = [
            method
            for method in _FORWARD_PASS
            if hasattr(base, method)
            and (method in vars(module) or getattr(type(module), method) != getattr(base, method))
        ]
        if own:
            warnings.warn(
                f"{name or 'the model'} ({type(module).__name__}) has its own {own[0]}, so it was "
                f"not converted. Derive it from trtrnn.nn.{base.__name__} to use the kernels.",
                stacklevel=3,
            )
        elif parametrize.is_parametrized(module):
            # That class belongs to one module, and torch takes its first base for the original.
            bases = (_converted(type(module).__bases__[0]),)
            found[module] = type(type(module).__name__, bases, dict(vars(type(module))))
        else:
            found[module] = _converted(module.__class__)
    if any(isinstance(module, nn.RNNBase) for module in found):
        allow_compiling()
    return found


def _replacements() -> dict[Class, Class]:
    table: dict[Class, Class] = {
        getattr(nn, ours.__name__): ours for ours in (LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell)
    }
    # Importing `sru` starts a compiler, and no model holds its layers until that is done.
    if package := sys.modules.get("sru.modules"):
        table |= {package.SRU: SRU, package.SRUCell: SRUCell}
    return table


def _replaced_base(cls: Class) -> Class | None:
    for theirs, ours in _replacements().items():
        if issubclass(cls, theirs) and not issubclass(cls, ours):
            return theirs
    return None


@functools.cache
def _converted(cls: Class) -> Class:
    base = _replaced_base(cls)
    assert base is not None
    ours = _replacements()[base]
    if cls is base:
        return ours

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (cls,), self.__getstate__()

    return type(cls.__name__, (cls, ours), {"forward": ours.forward, "__reduce_ex__": reduce})


def _blank(cls: Class) -> Any:
    """Pickles of converted subclasses call this by name, so it must stay."""
    return object.__new__(_converted(cls))
