"""Layer nodes made from torch.nn's layers, and their results according to those in float64."""

import numpy as np
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from trtrnn.native import WEIGHT_TYPES, DType, core

# These are relative to the largest expected value. The reference has the rounded weights, so only
# the rounding of int8's activations adds an error.
TOLERANCES = {DType.FLOAT32: 2e-5, DType.FLOAT16: 2e-5, DType.INT8: 5e-2}


class DenseLayer:
    """One of torch.nn's LSTM, GRU and RNN, with weights that a layer node holds exactly."""

    def __init__(self, kind, input_size, hidden, weights=DType.FLOAT32, **options):
        self.module = getattr(torch.nn, kind)(input_size, hidden, **options).requires_grad_(False)
        self.op = core().layers[{"LSTM": "LstmLayer", "GRU": "GruLayer"}.get(kind, "ElmanLayer")]
        self.directions, self.tolerance = 1 + self.module.bidirectional, TOLERANCES[weights]
        self.sizes = {"h0": self.module.proj_size or hidden, "c0": hidden}
        self.parameters = {name: self._joined(name) for name in ("bias_ih", "bias_hh")}
        for suffix in ("ih", "hh", "hr"):
            self._narrow(suffix, weights)
        self.module.double()
        option = {"LSTM": self.module.proj_size}.get(kind, 1)
        direction = 2 * self.module.bidirectional
        self.attributes = (
            input_size,
            hidden,
            direction,
            option,
            WEIGHT_TYPES.index(weights),
            1,
            0,
            0,
        )

    def _parts(self, name):
        return [p for key, p in self.module.named_parameters() if key.startswith(name)]

    def _joined(self, name):
        return torch.cat(self._parts(name)).numpy()

    def _narrow(self, suffix, weights):
        parts = self._parts(f"weight_{suffix}")
        wide = torch.cat(parts) if parts else torch.zeros(1, self.module.hidden_size)
        scale = torch.ones(1)
        if weights == DType.INT8 and parts:
            scale = wide.abs().amax(1) / 127
            wide = (wide / scale[:, None]).round()
        stored = wide.to(getattr(torch, weights.name.lower()))
        for part, values in zip(
            parts, (stored * scale[:, None]).chunk(self.directions), strict=False
        ):
            part.copy_(values)
        self.parameters |= {f"weight_{suffix}": stored.numpy(), f"scale_{suffix}": scale.numpy()}

    def inputs(self, steps, batch):
        """Return the node's inputs by name. The rows have all sorts of lengths, in no order."""
        random = np.random.default_rng(0)
        drawn = {
            "input": random.standard_normal((steps, batch, self.module.input_size), "f"),
            "padding": np.maximum(steps - np.arange(batch) * 3 % (steps + 1), 1).astype(np.int32),
        }
        for name, size in self.sizes.items():
            drawn[name] = random.uniform(-1, 1, (self.directions, batch, size)).astype("f")
        return {port.name: (self.parameters | drawn)[port.name] for port in self.op.inputs}

    def expected(self, inputs):
        x, *states = (
            torch.tensor(inputs[n]).double() for n in ("input", "h0", "c0") if n in inputs
        )
        packed = pack_padded_sequence(x, inputs["padding"].tolist(), enforce_sorted=False)
        y, final = self.module(packed, states if len(states) == 2 else states[0])
        return pad_packed_sequence(y, total_length=len(x))[0], *(
            final if len(states) == 2 else [final]
        )
