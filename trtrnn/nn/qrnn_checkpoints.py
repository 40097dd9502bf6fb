"""Inferring a QRNN's sizes from another library's checkpoint."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

_FLAVORS = ["salesforce", "fastai"]


class Layout(NamedTuple):
    input_size: int
    hidden_size: int
    windows: list[int]
    bidirectional: bool


def read_layout(
    state: Mapping[str, Tensor], flavor: str, window: int | None, output_gate: bool
) -> Layout:
    if flavor not in _FLAVORS:
        raise ValueError(f"QRNN: flavor must be one of {_FLAVORS}, got {flavor!r}")
    if window not in (None, 1, 2):
        raise ValueError(f"QRNN: window must be 1 or 2, got {window!r}")
    shapes: list[tuple[int, ...]] = []
    while (key := f"layers.{len(shapes)}.linear.weight") in state:
        shapes.append(tuple(state[key].shape))
    if not shapes:
        raise ValueError(
            f"QRNN: state must have the key 'layers.0.linear.weight', got {list(state)[:4]}. "
            "Pass the QRNN's own part of the checkpoint, with any prefix removed."
        )

    gates = 3 if output_gate else 2
    hidden = shapes[0][0] // gates
    # Only the later layers have a known input size, so only their shapes give their windows.
    later = [shape[-1] // max(hidden, 1) for shape in shapes[1:]]
    first = window or (2 if flavor == "fastai" or 2 in later else 1)
    input_size = shapes[0][-1] // first
    expected = [
        (gates * hidden, first * input_size),
        *((gates * hidden, w * hidden) for w in later),
    ]
    if shapes != expected or not set(later) <= {1, 2}:
        raise ValueError(
            f"QRNN: with output_gate={output_gate} and a first window of {first}, each weight must "
            f"be ({gates} * hidden_size, window * its input size), got {shapes}. "
            "Pass the output_gate and window that the model was made with."
        )
    bidirectional = flavor == "fastai" and "layers_bwd.0.linear.weight" in state
    return Layout(input_size, hidden, [first, *later], bidirectional)
