"""Converting the recurrent layers of an existing model to trtrnn's.

Our layers have the attributes and parameters of those that they replace, so a layer only changes
its class. That keeps its hooks, its parametrizations and its place in the model.

Pickles of converted subclasses store the names of this module and `_blank`, so they must not
change.
"""

import functools
import sys
import warnings
from typing import Any

import torch
from torch import nn
from torch.ao.nn.quantized.dynamic.modules import rnn as quantized

from trtrnn.nn._qrnn import QRNN
from trtrnn.nn._recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from trtrnn.nn._sru import SRU
from trtrnn.nn._sru_cell import SRUCell
from trtrnn.nn._tile import Tile
from trtrnn.nn.classes import Class, new_class_of
from trtrnn.nn.copying import Model, copy_of
from trtrnn.nn.dense_forward import allow_compiling
from trtrnn.nn.loop_conversion import lift_loops, loops_of

# A layer that overrides one of these is not converted. The `sru` package splits its `forward` into
# the other four.
_FORWARD_PASS = ("forward", "apply_recurrence", "compute_UV", "compute_U", "get_dropout_mask_")

# The other layers of ours derive from those that they replace.
_OURS = (QRNN, SRU, SRUCell, Tile)
_QUANTIZED = (quantized.RNNBase, quantized.RNNCellBase, torch.ao.nn.quantizable.LSTM)


def convert(model: Model, example: Any = None) -> Model:
    """Return a copy of `model` whose recurrent layers, at any depth, run on trtrnn's kernels.

    It covers LSTM, GRU, RNN and their cells from `torch.nn`, and SRU and SRUCell from `sru`. A
    quantized layer, or a subclass with its own `forward`, stays as it is, with a warning. So does
    a model with no such layers. The copy's hooks refer to the copy, or a warning names them. On a
    GPU, a layer for which trtrnn has no fast schedule still runs on PyTorch's kernels, and warns
    when it does.

    Args:
        example: the arguments of a call, as a tuple or as just one. The Python loops over time that
            it reaches are lifted onto the kernels too, and checked against the original's outputs
            and gradients. A warning names each loop that stays, and `trtrnn.loops_of` all.
    """
    converted = copy_of(model, temporary=False)
    for module, ours in conversions(converted).items():
        module.__class__ = ours
        if isinstance(module, nn.RNNBase):
            # Copying separates the weights. cuDNN may still run the layer, and wants one buffer.
            module.flatten_parameters()
    if example is not None:
        lift_loops(converted, model, example)
    _warn_of_unconverted(converted, has_example=example is not None)
    return converted


def _warn_of_unconverted(model: nn.Module, *, has_example: bool) -> None:
    """Warn of quantized recurrent layers, or else of a model that has no recurrent layer at all."""
    modules, known = dict(model.named_modules()), (*_OURS, *_replacements())
    if names := [name or "the model" for name, m in modules.items() if isinstance(m, _QUANTIZED)]:
        message = (
            f"convert left {', '.join(names)} on PyTorch's quantized kernels, since trtrnn's take "
            "floating-point weights. Convert the model that was not quantized."
        )
    elif not (loops_of(model) or any(isinstance(m, known) for m in modules.values())):
        scripted = any(isinstance(m, torch.jit.ScriptModule) for m in modules.values())
        message = (
            f"convert found nothing to convert in {type(model).__name__}. It looked among the "
            "submodules for LSTM, GRU, RNN and their cells from torch.nn, and for SRU and SRUCell "
            "from sru."
        )
        if scripted:
            message += " TorchScript hides its layers: pass the Python module."
        elif has_example:
            message += " The example reached no `for` loop over time."
        else:
            message += " To lift its own loops over time, pass an example."
    else:
        return
    warnings.warn(message, stacklevel=3)


def conversions(model: nn.Module, *, for_export: bool = False) -> dict[nn.Module, Class]:
    """Return the new class of each convertible layer, and warn of those that must stay.

    With `for_export`, a subclass of a torch.nn layer keeps its own `forward`, and reaches ours
    through `super()`. That is safe there, since the result is verified.
    """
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
        is_torchs = issubclass(base, nn.RNNBase | nn.RNNCellBase)
        if for_export and overridden and is_torchs and not hasattr(module, "_layer"):
            found[module] = type(type(module).__name__, (type(module), _replacements()[base]), {})
        elif overridden:
            warnings.warn(
                f"{name or 'the model'} ({type(module).__name__}) has its own {overridden[0]}, "
                f"so it was not converted. Derive it from trtrnn.nn.{base.__name__} to use the "
                "kernels.",
                stacklevel=3,
            )
        else:
            found[module] = new_class_of(module, _converted)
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
