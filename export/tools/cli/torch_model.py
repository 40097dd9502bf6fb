"""Creating the model and its example call for `trtrnn export`. Importing this imports torch."""

import importlib
import inspect
import operator
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trtrnn.export.base.files import existing_file
from trtrnn.export.tools.cli.inputs import Given, fill_blanks


def make_model(reference: str) -> nn.Module:
    """Import "package.module:name" or "file.py:name", and call it unless it is a model already."""
    module, _, name = reference.rpartition(":")
    if not module or not name:
        raise ValueError(f"the model must be named as in package.module:factory, got {reference!r}")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = existing_file(module).resolve().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    # A training script may parse sys.argv as it is imported, and must not see trtrnn's arguments.
    arguments, sys.argv = sys.argv, [module]
    try:
        found = operator.attrgetter(name)(importlib.import_module(module))
        model = found if isinstance(found, nn.Module) else found()
    except (Exception, SystemExit) as error:  # The user's code may raise anything.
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
    """Return the args and kwargs with which to call the model, and the names of their tensors.

    An input that is named after a parameter of `forward` goes to it. The others fill the remaining
    parameters in order. Inputs named hx.0 and hx.1 make the tuple hx.
    """
    groups = _tensors_by_argument(model, given)
    signature = inspect.signature(getattr(model, "_orig_mod", model).forward)
    positional = _positional_order(list(groups), list(signature.parameters))
    keywords = [name for name in groups if name not in positional]
    values = {name: _as_argument(name, group) for name, group in groups.items()}
    args, kwargs = [values[name] for name in positional], {name: values[name] for name in keywords}
    order = positional + keywords
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"forward takes {list(signature.parameters)}, got the inputs {order}: {error}"
        ) from None
    names = [
        name if "" in groups[name] else f"{name}_{i}"
        for name in order
        for i in range(len(groups[name]))
    ]
    return args, kwargs, names


def _tensors_by_argument(model: nn.Module, given: Given) -> dict[str, dict[str, Tensor]]:
    """Group the inputs as in {"x": {"": x}, "hx": {"0": h, "1": c}}, in the model's float type."""
    model_type = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    floats = np.dtype(np.float64 if model_type == torch.float64 else np.float32)
    types = {n: v.dtype if v.dtype and v.dtype.kind != "f" else floats for n, v in given.items()}
    groups: dict[str, dict[str, Tensor]] = {}
    for name, array in fill_blanks(given, types).items():
        argument, _, index = name.partition(".")
        if index and not index.isdecimal():
            raise ValueError(f"a tuple's inputs must be named as in hx.0 and hx.1, got {name!r}")
        tensor = torch.from_numpy(array)
        if types[name] == floats:
            tensor = tensor.to(model_type)
        groups.setdefault(argument, {})[index] = tensor
    return groups


def _positional_order(arguments: list[str], parameters: list[str]) -> list[str]:
    """Return the arguments to pass by position: those that match no parameter, and any before."""
    unmatched = [name for name in arguments if name not in parameters]
    positional = []
    for name in parameters:
        if unmatched:
            positional.append(name if name in arguments else unmatched.pop(0))
    return positional + unmatched


def _as_argument(name: str, group: dict[str, Tensor]) -> Tensor | tuple[Tensor, ...]:
    if list(group) == [""]:
        return group[""]
    if set(group) != set(map(str, range(len(group)))):
        raise ValueError(f"the parts of {name!r} must be numbered from 0, got {list(group)}")
    return tuple(group[str(i)] for i in range(len(group)))
