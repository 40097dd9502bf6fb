"""Loading weights as training scripts save them, without running any code in the file."""

import pickle
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trtrnn._extras import require
from trtrnn.export._files import existing_file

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
