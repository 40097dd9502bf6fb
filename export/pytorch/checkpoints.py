"""Loading a model's weights from a checkpoint, in the forms that training scripts save."""

import pickle
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trtrnn.export.base.files import existing_file
from trtrnn.extras import require

# A checkpoint often holds the state_dict under one of these keys, beside the optimizer's state.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")
# DataParallel and DistributedDataParallel add the first prefix, and torch.compile the second.
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")


def load_weights(model: nn.Module, path: Path) -> None:
    """Load a file from `torch.save` or safetensors into the model, without running its code."""
    own = model.state_dict(keep_vars=True)
    state = _state_dict_in(_read(existing_file(path)), own, path)
    # A safetensors file holds a tied weight under only one of its names, so fill in the others.
    loaded = {id(own[name]): tensor for name, tensor in state.items() if name in own}
    state = {name: loaded[id(t)] for name, t in own.items() if id(t) in loaded} | state
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        causes = " ".join(line.strip() for line in str(error).splitlines()[1:])
        raise ValueError(f"{path} does not fit the model. {causes}") from None


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        # A safetensors file starts with the 8-byte length of its header, which is a JSON object.
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        if is_safetensors:
            return require("safetensors.torch", extra="torch", purpose=str(path)).load_file(path)
        # Given a path, torch.load would choose the format by the suffix.
        with path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except ModuleNotFoundError:
        raise
    except Exception as error:  # The readers' errors share no other base class.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise ValueError(
                f"{path} holds Python objects, and loading those could run code. "
                "Save model.state_dict() alone."
            ) from None
        raise ValueError(f"{path} is not a checkpoint, or is cut short") from error


def _state_dict_in(saved: Any, wanted: Collection[str], path: Path) -> dict[str, Any]:
    """Find the state_dict in a checkpoint, and strip the prefixes that the model's names lack."""
    while isinstance(saved, Mapping) and (
        key := next((key for key in _STATE_DICT_KEYS if isinstance(saved.get(key), Mapping)), None)
    ):
        saved = saved[key]
    if not isinstance(saved, Mapping) or not any(isinstance(v, Tensor) for v in saved.values()):
        found = f"the keys {list(saved)}" if isinstance(saved, Mapping) else type(saved).__name__
        raise ValueError(f"{path} must hold a state_dict, or one under 'state_dict', got {found}")
    state = {str(name): value for name, value in saved.items()}
    while not any(name in wanted for name in state) and (
        prefix := next((p for p in _WRAPPER_PREFIXES if all(n.startswith(p) for n in state)), None)
    ):
        state = {name.removeprefix(prefix): value for name, value in state.items()}
    return state
