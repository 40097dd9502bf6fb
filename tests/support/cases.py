"""Random arguments for the ops."""

import torch

# Between them, these use every option with every other that shares code with it.
SRU_OPTIONS = {
    "bare": {"skip": "none", "state": False},
    "usual": {},
    "padded": {"direction": "both", "pad": True, "scale": True, "dropout": True},
    "projected": {"skip": "projected", "direction": "reverse", "activation": "tanh", "pad": True},
    "per-step-v": {"direction": "both", "activation": "relu", "v_step": True, "pad": True},
    "projected-per-step-v": {"skip": "projected", "v_step": True, "dropout": True},
}


def random_pad(steps, batch):
    """Holes anywhere; of several rows, the last is all padding."""
    pad = torch.rand(steps, batch) < 0.3
    pad[:, 1:][:, -1:] = True
    return pad


def sru_arguments(
    steps,
    batch,
    hidden,
    dtype=torch.float32,
    *,
    skip="input",
    direction="forward",
    activation="identity",
    state=True,
    pad=False,
    scale=False,
    dropout=False,
    v_step=False,
):
    width = hidden * (2 if direction == "both" else 1)
    wide = torch.promote_types(dtype, torch.float32)
    arguments = {
        "u": torch.randn(steps, batch, width * (4 if skip == "projected" else 3)).to(dtype),
        "v": torch.rand(2 * width, dtype=wide) * 2 - 1,
        "bias": torch.randn(2 * width, dtype=wide),
        "direction": direction,
        "activation": activation,
    }
    if state:
        arguments["c0"] = torch.randn(batch, width, dtype=wide)
    if skip == "input":
        arguments["x"] = torch.randn(steps, batch, width).to(dtype)
    if scale:
        arguments["scale"] = torch.tensor([1.7], dtype=wide)
    if v_step:
        arguments["v_step"] = (torch.rand(steps, batch, 2 * width) - 0.5).to(dtype)
    if dropout:
        arguments["dropout_mask"] = (torch.rand(batch, width) < 0.7).to(wide) / 0.7
    if pad:
        arguments["pad"] = random_pad(steps, batch)
    return arguments
