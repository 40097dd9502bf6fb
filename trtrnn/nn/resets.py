"""Layers over batches in which a row may start a new episode at any step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from trtrnn.ops import scan
from trtrnn.ops.arguments import check_tensor, state_type

States = Sequence[Tensor]


def checked_resets(caller: str, resets: Tensor, x: Tensor, batch_first: bool) -> Tensor:
    """Check a mask that is laid out as the user's input, and return it time first, as x is."""
    check_tensor(caller, "resets", resets)
    steps, batch = x.shape[:2]
    axes, shape = (
        ("batch, time", (batch, steps)) if batch_first else ("time, batch", (steps, batch))
    )
    if resets.shape != shape:
        raise ValueError(f"{caller}: resets must be ({axes}) = {shape}, got {tuple(resets.shape)}")
    return resets.T if batch_first else resets


def for_direction(resets: Tensor | None, reverse: bool) -> Tensor | None:
    """Return the steps before which a direction resets. The reverse one meets an episode's end."""
    if not reverse or resets is None:
        return resets
    return torch.cat([resets[1:], resets[:1]])  # An exported `roll` divides by the length.


def layer_with_resets(
    module: nn.RNNBase,
    resets: Tensor,
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    *states: Tensor,
    pad: Tensor | None,
    direction: str,
    weight_hr: Tensor | None = None,
) -> Sequence[Tensor]:
    """Run one layer of an LSTM, GRU or RNN through `scan`, since their own kernels cannot reset."""
    directions, update = 2 if direction == "both" else 1, _update_of(module)
    sizes = [module.proj_size or module.hidden_size]
    sizes += [module.hidden_size] * isinstance(module, nn.LSTM)
    states = states or tuple(
        x.new_zeros(directions, x.shape[1], size, dtype=state_type(x.dtype)) for size in sizes
    )
    lengths = None if pad is None else (~pad).sum(0)
    outputs, finals = [], []
    for d in range(directions):
        parameters = [
            p if p is None or directions == 1 else p.chunk(2)[d]
            for p in (weight_ih, bias_ih, weight_hh, bias_hh, weight_hr)
        ]
        final, y = scan(
            functools.partial(_step, update, parameters),
            [state[d] for state in states],
            x,
            reverse=d == 1,
            lengths=lengths,
            resets=for_direction(resets, d == 1),
        )
        outputs.append(y)
        finals.append(final)
    y = outputs[0] if directions == 1 else torch.cat(outputs, 2)
    return y, *map(torch.stack, zip(*finals, strict=True))


def _update_of(module: Any) -> Callable[..., States]:
    if isinstance(module, nn.LSTM):
        return _lstm
    if isinstance(module, nn.GRU):
        return _gru if getattr(module, "linear_before_reset", True) else _gru_reset_first
    return {"tanh": _tanh, "relu": _relu, "identity": _identity}[module.nonlinearity]


def _step(
    update: Callable[..., States], parameters: Sequence[Any], states: States, x: Tensor
) -> tuple[list[Tensor], Tensor]:
    weight_ih, bias_ih, *recurrent = parameters
    new = update(_linear(x, weight_ih, bias_ih), *states, *recurrent)
    return [state.to(states[0].dtype) for state in new], new[0].to(x.dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(x.to(weight.dtype), weight, bias)


def _lstm(gates: Tensor, h: Tensor, c: Tensor, weight: Tensor, bias: Any, project: Any) -> States:
    i, f, g, o = (gates + _linear(h, weight, bias)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    h = o.sigmoid() * c.tanh()
    return h if project is None else _linear(h, project), c


def _gru(gates: Tensor, h: Tensor, weight: Tensor, bias: Any, _: None) -> States:
    (r, z, n), (h_r, h_z, h_n) = gates.chunk(3, 1), _linear(h, weight, bias).chunk(3, 1)
    n = (n + (r + h_r).sigmoid() * h_n).tanh()
    return [n + (z + h_z).sigmoid() * (h - n)]


def _gru_reset_first(gates: Tensor, h: Tensor, weight: Tensor, bias: Any, _: None) -> States:
    split = 2 * h.shape[1]
    gates = gates if bias is None else gates + bias
    r, z = (gates[:, :split] + _linear(h, weight[:split])).sigmoid().chunk(2, 1)
    n = (gates[:, split:] + _linear(r * h, weight[split:])).tanh()
    return [n + z * (h - n)]


def _identity(gates: Tensor, h: Tensor, weight: Tensor, bias: Any, _: None) -> States:
    return [gates + _linear(h, weight, bias)]


def _tanh(*arguments: Any) -> States:
    return [_identity(*arguments)[0].tanh()]


def _relu(*arguments: Any) -> States:
    return [_identity(*arguments)[0].relu()]
