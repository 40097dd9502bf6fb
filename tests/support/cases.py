"""Random arguments for the public functions of trtrnn.ops, with the options that matter."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch

from trtrnn import ops

# Every two options that share code appear together in one of these.
SRU_OPTIONS = {
    "bare": {"skip": "none", "state": False},
    "usual": {},
    "padded": {"direction": "both", "pad": True, "scale": True, "dropout": True},
    "projected": {"skip": "projected", "direction": "reverse", "activation": "tanh", "pad": True},
    "per-step-v": {"direction": "both", "activation": "relu", "v_step": True, "pad": True},
    "projected-per-step-v": {"skip": "projected", "v_step": True, "dropout": True},
}


def random_pad(steps, batch):
    """Return a mask with holes anywhere. If there are several rows, the last is all padding."""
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


FORGET_MULT_OPTIONS = {
    "bare": {"state": False},
    "reverse": {"reverse": True, "pad": True},
    "batch-first": {"batch_first": True, "pad": True},
    "reverse-batch-first": {"reverse": True, "batch_first": True},
}


def forget_mult_arguments(
    steps,
    batch,
    width,
    dtype=torch.float32,
    *,
    state=True,
    pad=False,
    reverse=False,
    batch_first=False,
):
    shape = (batch, steps, width) if batch_first else (steps, batch, width)
    arguments = {"x": torch.randn(shape).to(dtype), "f": torch.rand(shape).to(dtype)}
    if state:
        arguments["h0"] = torch.randn(batch, width, dtype=torch.promote_types(dtype, torch.float32))
    if pad:
        arguments["pad"] = random_pad(steps, batch)
    return arguments | {"reverse": reverse, "batch_first": batch_first}


QRNN_OPTIONS = {
    "bare": {"state": False, "output_gate": False},
    "padded": {"direction": "both", "pad": True, "zoneout": "mask"},
    "batch-first": {"direction": "reverse", "batch_first": True, "pad": True, "zoneout": "mask"},
    "no-output-gate": {"direction": "both", "output_gate": False, "zoneout": 0.75},
}


def qrnn_arguments(
    steps, batch, hidden, dtype=torch.float32, *, state=True, pad=False, zoneout=None, **options
):
    width = hidden * (2 if options.get("direction") == "both" else 1)
    size = width * (3 if options.get("output_gate", True) else 2)
    wide = torch.promote_types(dtype, torch.float32)
    leading = (batch, steps) if options.get("batch_first") else (steps, batch)
    arguments = {
        "gates": torch.randn(*leading, size).to(dtype),
        "bias": torch.randn(size, dtype=wide),
    }
    if state:
        arguments["c0"] = torch.randn(batch, width, dtype=wide)
    if pad:
        arguments["pad"] = random_pad(steps, batch)
    if zoneout == "mask":
        zoneout = (torch.rand(*leading, width) < 0.7).to(wide) / 0.7
    return arguments | options | {"forget_scale": zoneout}


def tile_arguments(steps, batch, width, dtype=torch.float32, *, reps):
    return {"x": torch.randn(steps, batch, width).to(dtype), "reps": reps}


TILE_OPTIONS = {"outer": {"reps": (3, 1, 1)}, "all": {"reps": (2, 3, 2)}, "short": {"reps": (2,)}}


def dense_arguments(
    steps,
    batch,
    hidden,
    dtype=torch.float32,
    *,
    gates,
    state=True,
    bias=True,
    pad=False,
    projected=False,
    **options,
):
    directions = 2 if options.get("direction") == "both" else 1
    wide = torch.promote_types(dtype, torch.float32)
    size, output = directions * gates * hidden, (hidden * 2 // 3 if projected else hidden)
    arguments = {
        "gates": torch.randn(steps, batch, size).to(dtype),
        "weight_hh": (0.7 * torch.randn(size, output) / output**0.5).to(dtype),
    }
    if bias:
        arguments |= {name: torch.randn(size, dtype=wide) / 2 for name in ("bias_ih", "bias_hh")}
    if state:
        arguments["h0"] = torch.randn(directions, batch, output, dtype=wide)
    if state and gates == 4:
        arguments["c0"] = torch.randn(directions, batch, hidden, dtype=wide)
    if projected:
        arguments["weight_hr"] = (torch.randn(directions * output, hidden) / hidden**0.5).to(dtype)
    if pad:
        arguments["pad"] = random_pad(steps, batch)
    return arguments | options


DENSE_OPTIONS = {
    "usual": {},
    "bare": {"state": False, "bias": False, "direction": "reverse"},
    "padded": {"direction": "both", "pad": True},
}
LSTM_OPTIONS = DENSE_OPTIONS | {"projected-padded": DENSE_OPTIONS["padded"] | {"projected": True}}
GRU_OPTIONS = DENSE_OPTIONS | {
    "reset-first-padded": DENSE_OPTIONS["padded"] | {"linear_before_reset": False}
}
ELMAN_OPTIONS = DENSE_OPTIONS | {
    "usual": {"activation": "identity"},
    "relu": {"activation": "relu"},
}


class Case(NamedTuple):
    """An op with some options. `arguments(steps, batch, hidden, dtype)` draws the rest."""

    op: Callable
    arguments: Callable


def cases_of(op, arguments, options):
    return {
        f"{op.__name__}-{name}": Case(op, partial(arguments, **o)) for name, o in options.items()
    }


COLUMNS = (
    cases_of(ops.sru, sru_arguments, SRU_OPTIONS)
    | cases_of(ops.forget_mult, forget_mult_arguments, FORGET_MULT_OPTIONS)
    | cases_of(ops.qrnn, qrnn_arguments, QRNN_OPTIONS)
)
DENSE = (
    cases_of(ops.lstm, partial(dense_arguments, gates=4), LSTM_OPTIONS)
    | cases_of(ops.gru, partial(dense_arguments, gates=3), GRU_OPTIONS)
    | cases_of(ops.elman, partial(dense_arguments, gates=1), ELMAN_OPTIONS)
)
RECURRENCES = COLUMNS | DENSE
ALL_CASES = RECURRENCES | cases_of(ops.tile, tile_arguments, TILE_OPTIONS)

# These hold one case for each cell, with padding and as many other options as it has.
PADDED_COLUMNS = {
    name: COLUMNS[name] for name in ("sru-padded", "forget_mult-reverse", "qrnn-padded")
}
PADDED_DENSE = {name: case for name, case in DENSE.items() if name.endswith("padded")}
PADDED = PADDED_COLUMNS | PADDED_DENSE
ONE_OF_EACH = PADDED | {"tile-all": ALL_CASES["tile-all"]}


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)
