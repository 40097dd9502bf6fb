"""The quasi-recurrent network.

Pickles store the names of this module, its classes and their attributes, so they must not change.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from trtrnn.nn.padding import zero_padding
from trtrnn.nn.qrnn_checkpoints import read_layout
from trtrnn.ops.arguments import Arguments, cast, check_rank, check_rates, check_sizes, state_type
from trtrnn.ops.layer_calls import run_qrnn
from trtrnn.ops.lengths import Lengths, checked_lengths, padding_mask

State = Tensor | tuple[Tensor, ...]


class _Projection(nn.Module):
    """The weights of one layer in one direction. Checkpoints expect them to be named `linear`."""

    def __init__(self, input_size: int, window: int, gate_size: int) -> None:
        super().__init__()
        self.input_size, self.window = input_size, window
        self.linear = nn.Linear(window * input_size, gate_size)


def _is_plain(linear: nn.Module) -> bool:
    """Return whether using the module's weights directly is the same as calling it.

    Pruning and weight drop update the weights in hooks, which only a call runs.
    """
    hooked = linear._forward_pre_hooks or linear._forward_hooks or linear._backward_hooks
    return type(linear) is nn.Linear and not hooked and "forward" not in linear.__dict__


class QRNN(nn.Module):
    """A stack of quasi-recurrent layers.

        z, f, o = linear(window)
        c = forget_mult(tanh(z), sigmoid(f))        h = sigmoid(o) * c

    Args:
        window: how many steps of its input a layer sees at once. With 2 it sees [x[t], x[t - 1]],
            or [x[t], x[t + 1]] in reverse.
        output_gate: whether the layers have the gate o. Without it, h = c.
        zoneout: the chance that a unit keeps its state at a step in training. In eval mode f is
            scaled by 1 - zoneout.
        dropout: the rate of dropout on the output of every layer but the last.
        batch_first: whether the input and output are (batch, time, size). The state is unaffected.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        window: int = 1,
        output_gate: bool = True,
        zoneout: float = 0,
        dropout: float = 0,
        bidirectional: bool = False,
        batch_first: bool = False,
    ) -> None:
        super().__init__()
        check_sizes("QRNN", input_size=input_size, hidden_size=hidden_size, num_layers=num_layers)
        check_rates("QRNN", zoneout=zoneout, dropout=dropout)
        if window not in (1, 2):
            raise ValueError(f"QRNN: window must be 1 or 2, got {window!r}")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.output_gate, self.zoneout, self.dropout = output_gate, zoneout, dropout
        self.bidirectional, self.batch_first = bidirectional, batch_first
        self._make_layers([window] * num_layers, fastai=False)

    def _make_layers(self, windows: Sequence[int], *, fastai: bool) -> None:
        # fastai joins the directions only after the last layer, and rescales for zoneout in
        # training instead of in eval mode.
        self._fastai = fastai
        inner = self.hidden_size * (2 if self.bidirectional and not fastai else 1)
        gate_size = self.hidden_size * (3 if self.output_gate else 2)

        def stack() -> nn.ModuleList:
            return nn.ModuleList(
                _Projection(inner if i else self.input_size, window, gate_size)
                for i, window in enumerate(windows)
            )

        self.layers = stack()
        self.layers_bwd = stack() if self.bidirectional else None

    @classmethod
    def from_state_dict(
        cls,
        state: Mapping[str, Tensor],
        *,
        flavor: Literal["salesforce", "fastai"],
        window: int | None = None,
        output_gate: bool = True,
        zoneout: float = 0,
        dropout: float = 0,
        batch_first: bool | None = None,
    ) -> Self:
        """Make a QRNN from a checkpoint of salesforce/pytorch-qrnn or of fastai's QRNN.

        The sizes come from the checkpoint. It does not record the other arguments: pass those that
        the model was made with. `window` and `batch_first` default to that library's defaults.
        """
        layout = read_layout(state, flavor, window, output_gate)
        with torch.device("meta"):
            model = cls(
                layout.input_size,
                layout.hidden_size,
                len(layout.windows),
                output_gate=output_gate,
                zoneout=zoneout,
                dropout=dropout,
                bidirectional=layout.bidirectional,
                batch_first=flavor == "fastai" if batch_first is None else batch_first,
            )
            model._make_layers(layout.windows, fastai=flavor == "fastai")
        try:
            model.load_state_dict(
                {key: t.detach().clone() for key, t in state.items()}, assign=True
            )
        except RuntimeError as error:
            raise ValueError(f"QRNN: state is not a whole {flavor} checkpoint. {error}") from None
        return model

    def forward(
        self, x: Tensor, state: State | None = None, lengths: Lengths | None = None
    ) -> tuple[Tensor, State]:
        """Return the last layer's output, and the state from which a later call can continue.

        Args:
            x: (time, batch, input_size), or (batch, time, input_size) if `batch_first`.
            state: c, of shape (num_layers * directions, batch, hidden_size); zero by default. It
                is returned in float32 unless the layer is float64. With a window of 2 the state
                is a tuple: c, then the last input of each layer with that window, as (directions,
                batch, its input size). Passing c alone starts those inputs at zero.
            lengths: the number of steps in each row of a padded batch.
        """
        axes = "batch, time, input_size" if self.batch_first else "time, batch, input_size"
        given = Arguments("QRNN", "x", x)
        check_rank("QRNN", "x", x, 3, axes)
        given.check_shape("x", x.shape, axes, (*x.shape[:2], self.input_size))
        if _is_plain(first := self._projections()[0][0].linear):
            given.check_parameter("the layer", first.weight)
        steps, batch = x.shape[int(self.batch_first)], x.shape[int(not self.batch_first)]
        c0, previous = self._checked_state(given, state, batch)
        pad = None
        if lengths is not None:
            lengths = checked_lengths("QRNN", lengths, steps, batch, x.device)
            pad = padding_mask(lengths, steps, x.device)
            x = zero_padding(x, pad.T if self.batch_first else pad)

        finals: list[Tensor] = []
        last_inputs: list[Tensor] = []
        for i, projections in enumerate(self._projections()):
            if i > 0:
                x = nn.functional.dropout(x, self.dropout, self.training)
            sources = (
                list(x.chunk(len(projections), 2)) if self._fastai and i else [x] * len(projections)
            )
            if projections[0].window == 2:
                sources, last = self._windows(sources, previous[len(last_inputs)], lengths)
                last_inputs.append(last)
            x, c = run_qrnn(
                "QRNN",
                self.hidden_size,
                *self._gates(projections, sources),
                None if c0 is None else c0[i],
                output_gate=self.output_gate,
                forget_scale=self._forget_scale(x),
                pad=pad,
                direction="both" if self.bidirectional else "forward",
                batch_first=self.batch_first,
            )
            finals += c.chunk(len(projections), 1)
        final = torch.stack(finals)
        return x, (final, *last_inputs) if last_inputs else final

    def _projections(self) -> list[tuple[Any, ...]]:
        """Return a tuple for each layer, which holds the projection of each direction."""
        stacks = [self.layers] if self.layers_bwd is None else [self.layers, self.layers_bwd]
        return list(zip(*stacks, strict=True))

    def _checked_state(
        self, given: Arguments, state: State | None, batch: int
    ) -> tuple[Tensor | None, list[Tensor | None]]:
        """Return c as (num_layers, batch, directions * hidden_size), and the previous inputs."""
        directions = 2 if self.bidirectional else 1
        sizes = [layer[0].input_size for layer in self._projections() if layer[0].window == 2]
        if state is None:
            return None, [None] * len(sizes)
        parts: Sequence[Any] = state if isinstance(state, tuple | list) and state else [state]
        c, *inputs = parts
        if len(inputs) not in (0, len(sizes)):
            raise ValueError(
                f"QRNN: state must be c, or c and {len(sizes)} previous inputs, got {len(inputs)}"
            )
        shape = (self.num_layers * directions, batch, self.hidden_size)
        c = given.state("state", c, "num_layers * directions, batch, hidden_size", shape)
        previous: list[Tensor | None] = [None] * len(sizes)
        for i, tensor in enumerate(inputs):
            shape = (directions, batch, sizes[i])
            previous[i] = given.data(f"state[{i + 1}]", tensor, "directions, batch, size", shape)
        by_layer = torch.unflatten(c, 0, (self.num_layers, directions))
        return by_layer.transpose(1, 2).flatten(2), previous

    def _windows(
        self, sources: Sequence[Tensor], previous: Tensor | None, lengths: Tensor | None
    ) -> tuple[list[Tensor], Tensor]:
        """Return each direction's windows of two steps, and the last input that each one saw."""
        windows, last = [], []
        for direction, source in enumerate(sources):
            x = source.transpose(0, 1) if self.batch_first else source
            steps, batch, size = x.shape
            edge = (
                x.new_zeros(1, batch, size)
                if previous is None
                else cast(previous[direction, None], x.dtype)
            )
            if direction == 0:
                extended = torch.cat([edge, x])
                earlier = extended[:-1]
                rows = torch.arange(batch, device=x.device)
                last.append(extended[-1] if lengths is None else extended[lengths, rows])
            else:
                extended = torch.cat([x, edge])
                if lengths is not None:
                    # In reverse, a short row starts at its own last step.
                    beyond = padding_mask(lengths, steps + 1, x.device)[..., None]
                    extended = torch.where(beyond, edge, extended)
                earlier = extended[1:]
                last.append(extended[0])
            windows.append(
                torch.cat([source, earlier.transpose(0, 1) if self.batch_first else earlier], 2)
            )
        return windows, torch.stack(last)

    def _gates(
        self, projections: Sequence[Any], sources: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the projected input of all directions, and the bias that the kernel is to add."""
        if not all(_is_plain(p.linear) for p in projections):
            gates = torch.cat([p.linear(x) for p, x in zip(projections, sources, strict=True)], 2)
            return gates, gates.new_zeros(gates.shape[2])
        weights, biases = (
            [getattr(p.linear, name) for p in projections] for name in ("weight", "bias")
        )
        if len(projections) == 1:
            return nn.functional.linear(sources[0], weights[0]), biases[0]
        if sources[0] is sources[1]:
            return nn.functional.linear(sources[0], torch.cat(weights)), torch.cat(biases)
        return torch.cat(list(map(nn.functional.linear, sources, weights)), 2), torch.cat(biases)

    def _forget_scale(self, x: Tensor) -> Tensor | float | None:
        """Return what zoneout multiplies the forget gate by, or None if it has no effect."""
        kept = 1 - self.zoneout
        if kept == 1:
            return None
        if not self.training:
            return None if self._fastai else kept
        width = self.hidden_size * (2 if self.bidirectional else 1)
        mask = x.new_empty(*x.shape[:2], width, dtype=state_type(x.dtype)).bernoulli_(kept)
        return mask / kept if self._fastai else mask

    def extra_repr(self) -> str:
        options = ("output_gate", "zoneout", "dropout", "bidirectional", "batch_first")
        shown = (f"{name}={getattr(self, name)}" for name in options)
        return ", ".join([f"{self.input_size}, {self.hidden_size}, {self.num_layers}", *shown])
