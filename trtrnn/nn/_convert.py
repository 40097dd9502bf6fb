"""Converting the recurrent layers of an existing model to trtrnn's.

Our layers have the attributes and parameters of those that they replace, so a layer only changes
its class. That keeps its hooks, its parametrizations and its place in the model.

Pickles of converted subclasses store the names of this module and `_blank`, so they must not
change.
"""

import copy
import functools
import sys
import warnings
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils import _pytree as pytree

from trtrnn.nn._recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from trtrnn.nn._sru import SRU
from trtrnn.nn._sru_cell import SRUCell
from trtrnn.nn.dense_forward import allow_compiling

Model = TypeVar("Model", bound=nn.Module)
# This stands for type[nn.Module], which mypy does not accept as hashable.
Class = Any

# A layer that overrides one of these is not converted. The `sru` package splits its `forward` into
# the other four.
_FORWARD_PASS = ("forward", "apply_recurrence", "compute_UV", "compute_U", "get_dropout_mask_")


def convert(model: Model) -> Model:
    """Return a copy of `model` whose recurrent layers, at any depth, run on trtrnn's kernels.

    It covers LSTM, GRU, RNN and their cells from `torch.nn`, and SRU and SRUCell from `sru`. A
    subclass with its own `forward` stays as it is, with a warning. On a GPU, a layer for which
    trtrnn has no fast schedule still runs on PyTorch's kernels, and warns when it does.
    """
    converted = copy_of(model)
    for module, ours in conversions(converted).items():
        module.__class__ = ours
        if isinstance(module, nn.RNNBase):
            # Copying separates the weights. cuDNN may still run the layer, and wants one buffer.
            module.flatten_parameters()
    return converted


def copy_of(model: Model) -> Model:
    """Return a deep copy of a model, even of one that `copy.deepcopy` refuses.

    Computed tensors, such as pruning leaves behind, are copied without their history. Objects that
    cannot be copied, such as locks and files, are shared.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    held = pytree.tree_leaves([vars(module) for module in model.modules()])
    memo = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    try:
        return copy.deepcopy(model, dict(memo))
    except TypeError:
        shared = {
            id(v): v for v in held if not isinstance(v, Tensor | nn.Module) and _is_uncopyable(v)
        }
        return copy.deepcopy(model, memo | shared)


def _is_uncopyable(value: object) -> bool:
    try:
        copy.deepcopy(value)
    except TypeError:
        return True
    return False


def conversions(model: nn.Module) -> dict[nn.Module, Class]:
    """Return the new class of each convertible layer, and warn of those that must stay."""
    found = {}
    for name, module in model.named_modules():
        base = _replaced_base(type(module))
        if base is None:
            continue
        overridden = [
            method
            for method in _FORWARD_PASS
            if hasattr(base, method)
            and (method in vars(module) or getattr(type(module), method) != getattr(base, method))
        ]
        if overridden:
            warnings.warn(
                f"{name or 'the model'} ({type(module).__name__}) has its own {overridden[0]}, "
                f"so it was not converted. Derive it from trtrnn.nn.{base.__name__} to use the "
                "kernels.",
                stacklevel=3,
            )
        elif parametrize.is_parametrized(module):
            # torch gives each parametrized module a class of its own, and restores that class's
            # first base when the parametrizations are removed.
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
    # Importing `sru` starts a compiler. If it has not been imported, no model holds its layers.
    if package := sys.modules.get("sru.modules"):
        table |= {package.SRU: SRU, package.SRUCell: SRUCell}
    return table


def _replaced_base(cls: Class) -> Class | None:
    """Return the replaceable class that `cls` derives from, or None if it needs no conversion."""
    for theirs, ours in _replacements().items():
        if issubclass(cls, theirs) and not issubclass(cls, ours):
            return theirs
    return None


@functools.cache
def _converted(cls: Class) -> Class:
    """Return the class that replaces `cls`. For a user's subclass, it derives from both."""
    base = _replaced_base(cls)
    assert base is not None
    ours = _replacements()[base]
    if cls is base:
        return ours

    # Pickle cannot find the new class by name, so it stores the original and converts it again.
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (cls,), self.__getstate__()

    return type(cls.__name__, (cls, ours), {"forward": ours.forward, "__reduce_ex__": reduce})


def _blank(cls: Class) -> Any:
    """Return an empty instance of the class that replaces `cls`, for pickle to fill."""
    return object.__new__(_converted(cls))
