"""Making the user's model, and its example call, from the command line."""

import importlib
import inspect
import operator
import pickle
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trtrnn.export.base.files import existing_file
from trtrnn.export.tools.cli.inputs import Given, filled
from trtrnn.extras import require


def make_model(reference: str) -> nn.Module:
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise ValueError(f"the model must be named as in package.module:factory, got {reference!r}")
    folder = Path.cwd()
    if place.endswith(".py"):
        folder, place = existing_file(place).resolve().parent, Path(place).stem
    sys.path.insert(0, str(folder))
    arguments, sys.argv = sys.argv, [place]  # a training script may parse them as it is imported
    try:
        found = operator.attrgetter(name)(importlib.import_module(place))
        model = found if isinstance(found, nn.Module) else found()
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        hint = ". Name it as in package.module:factory." if "relative import" in str(error) else ""
        raise ValueError(
            f"cannot make {reference}: {type(error).__name__}: {error}{hint}"
        ) from error
    finally:
        sys.argv = arguments
    if not isinstance(model, nn.Module):
        raise TypeError(f"{reference} must give a torch.nn.Module, got {type(model).__name__}")
    return model


def example_call(model: nn.Module, given: Given) -> tuple[list[Any], dict[str, Any], list[str]]:
    """The arguments, the keyword arguments, and the names of their tensors.

    An input goes to the parameter of its name, if there is one, and otherwise by position.
    """
    floats = (p.dtype for p in model.parameters() if p.is_floating_point())
    own = next(floats, torch.float32)
    real = np.dtype(np.float64 if own == torch.float64 else np.float32)
    types = {n: v.dtype if v.dtype and v.dtype.kind != "f" else real for n, v in given.items()}
    groups: dict[str, dict[str, Tensor]] = {}
    for name, array in filled(given, types).items():
        tensor = torch.from_numpy(array)
        argument, _, index = name.partition(".")
        if index and not index.isdecimal():
            raise ValueError(f"a tuple's inputs must be named as in hx.0 and hx.1, got {name!r}")
        groups.setdefault(argument, {})[index] = tensor.to(own) if types[name] == real else tensor

    signature = inspect.signature(getattr(model, "_orig_mod", model).forward)
    order = list(groups)
    # The unnamed ones take the first free parameters, so the named ones before them are positional.
    unnamed, leading = [name for name in order if name not in signature.parameters], []
    for name in signature.parameters:
        if unnamed:
            leading.append(name if name in groups else unnamed.pop(0))
    leading += unnamed
    order, count = [*leading, *(name for name in order if name not in leading)], len(leading)
    values = {name: _nested(name, group) for name, group in groups.items()}
    args, kwargs = [values[n] for n in order[:count]], {n: values[n] for n in order[count:]}
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"forward takes {list(signature.parameters)}, got the inputs {order}: {error}"
        ) from None
    names = [
        f"{name}_{i}" if "" not in groups[name] else name
        for name in order
        for i in range(len(groups[name]))
    ]
    return args, kwargs, names


def _nested(name: str, group: dict[str, Tensor]) -> Tensor | tuple[Tensor, ...]:
    if list(group) == [""]:
        return group[""]
    if set(group) != set(map(str, range(len(group)))):
        raise ValueError(f"the parts of {name!r} must be numbered from 0, got {list(group)}")
    return tuple(group[str(i)] for i in range(len(group)))


_CONTAINERS = ("state_dict", "model_state_dict", "model")
# From DataParallel and its distributed twin, and from torch.compile.
_PREFIXES = ("module.", "_orig_mod.")


def load_weights(model: nn.Module, path: Path) -> None:
    own = model.state_dict(keep_vars=True)
    state = _unwrapped(_read(existing_file(path)), own, path)
    # A safetensors file holds each tied weight under one of its names.
    loaded = {id(own[name]): tensor for name, tensor in state.items() if name in own}
    state = {name: loaded[id(t)] for name, t in own.items() if id(t) in loaded} | state
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        causes = " ".join(line.strip() for line in str(error).splitlines()[1:])
        raise ValueError(f"{path} does not fit the model. {causes}") from None


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # its header's length, then JSON
    try:
        if is_safetensors:
            return require("safetensors.torch", extra="torch", purpose=str(path)).load_file(path)
        with path.open("rb") as file:  # by name, torch.load would judge by the suffix
            return torch.load(file, map_location="cpu", weights_only=True)
    except ModuleNotFoundError:
        raise
    except Exception as error:  # each reader has errors of its own
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise ValueError(
                f"{path} holds Python objects, and loading those could run code. "
                "Save model.state_dict() alone."
            ) from None
        raise ValueError(f"{path} is not a checkpoint, or is cut short") from error


def _unwrapped(saved: Any, wanted: Collection[str], path: Path) -> dict[str, Any]:
    while isinstance(saved, Mapping) and (
        key := next((key for key in _CONTAINERS if isinstance(saved.get(key), Mapping)), None)
    ):
        saved = saved[key]
    if not isinstance(saved, Mapping) or not any(isinstance(v, Tensor) for v in saved.values()):
        found = f"the keys {list(saved)}" if isinstance(saved, Mapping) else type(saved).__name__
        raise ValueError(f"{path} must hold a state_dict, or one under 'state_dict', got {found}")
    state = {str(name): value for name, value in saved.items()}
    while not any(name in wanted for name in state) and (
        prefix := next((p for p in _PREFIXES if all(n.startswith(p) for n in state)), None)
    ):
        state = {name.removeprefix(prefix): value for name, value in state.items()}
    return state
