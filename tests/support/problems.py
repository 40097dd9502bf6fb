"""The Hypothesis strategies of the property tests."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from hypothesis import strategies as st

from tests.support import cases
from tests.support.compare import DTYPES, misaligned, strided, transposed
from trtrnn import ops


def one_of(*choices):
    return st.sampled_from(choices)


FLAG = st.booleans()
DIRECTION = one_of("forward", "reverse", "both")
ACTIVATION = one_of("identity", "tanh", "relu")
COMMON = {"state": FLAG, "pad": FLAG}
DENSE = COMMON | {"direction": DIRECTION, "bias": FLAG}

# Each op has a function that makes its arguments, and strategies for that function's options.
OPS = {
    ops.sru: (
        cases.sru_arguments,
        COMMON
        | {"direction": DIRECTION, "activation": ACTIVATION}
        | {"skip": one_of("input", "none", "projected")}
        | {"scale": FLAG, "dropout": FLAG, "v_step": FLAG},
    ),
    ops.forget_mult: (cases.forget_mult_arguments, COMMON | {"reverse": FLAG, "batch_first": FLAG}),
    ops.qrnn: (
        cases.qrnn_arguments,
        COMMON
        | {"direction": DIRECTION, "batch_first": FLAG, "output_gate": FLAG}
        | {"zoneout": one_of(None, "mask", 0.75)},
    ),
    ops.lstm: (partial(cases.dense_arguments, gates=4), DENSE | {"projected": FLAG}),
    ops.gru: (partial(cases.dense_arguments, gates=3), DENSE | {"linear_before_reset": FLAG}),
    ops.elman: (partial(cases.dense_arguments, gates=1), DENSE | {"activation": ACTIVATION}),
    ops.tile: (cases.tile_arguments, {"reps": st.lists(st.integers(0, 4), max_size=4).map(tuple)}),
}


def padded_after(steps, batch):
    return torch.arange(steps)[:, None] >= torch.randint(steps + 1, (batch,))


def padded_before(steps, batch):
    return padded_after(steps, batch).flip(0)


class Problem(NamedTuple):
    """A call of an op. `mask` makes its padding, and `layout` rearranges each tensor in memory."""

    op: Callable
    options: dict
    steps: int
    batch: int
    hidden: int
    dtype: torch.dtype
    mask: Callable
    layout: Callable
    seed: int

    def arguments(self):
        torch.manual_seed(self.seed)
        made = OPS[self.op][0](self.steps, self.batch, self.hidden, self.dtype, **self.options)
        if "pad" in made:
            made["pad"] = self.mask(self.steps, self.batch)
        # A recurrence that amplifies its state does the same to rounding errors.
        for name in made.keys() & {"weight_hh", "weight_hr"}:
            made[name] /= torch.linalg.matrix_norm(made[name].double(), 2).clamp(min=1)
        return made

    def call(self, **arguments):
        return self.op(
            **{name: self.layout(v) if torch.is_tensor(v) else v for name, v in arguments.items()}
        )

    def axes(self, size):
        """Return the axis of "steps" or "batch" in each argument that has one, by name."""
        larger = self._replace(**{size: getattr(self, size) + 1}).arguments()
        return {
            name: axis
            for name, value in self.arguments().items()
            if torch.is_tensor(value)
            for axis in range(value.dim())
            if value.shape[axis] != larger[name].shape[axis]
        }


@st.composite
def problems(draw, op, *, batch=None, **options):
    """Draw a problem with sizes on both sides of the vector widths and the GPU's thresholds."""
    strategies = OPS[op][1]
    chosen = {name: draw(options.get(name, strategy)) for name, strategy in strategies.items()}
    hidden, dtype = draw(st.integers(1, 20) | one_of(32, 33, 64, 70)), draw(one_of(*DTYPES))
    if op is ops.sru and chosen["skip"] != "input":
        chosen["scale"] = False
    if op is ops.lstm and hidden == 1:
        chosen["projected"] = False
    # Rounding h to 16 bits moves some sums across 0, where the gradient of ReLU jumps.
    if op is ops.elman and dtype.itemsize == 2 and chosen["activation"] == "relu":
        chosen["activation"] = "tanh"
    short = "bias" in strategies and hidden > 20  # The emulator is slow at large products.
    return Problem(
        op,
        chosen,
        steps=draw(one_of(3, 1, 2, 0, 5, *(() if short else (9, 17, 33, 40)))),
        batch=draw(one_of(2, 1, 3, 0, 5, 9) if batch is None else batch),
        hidden=hidden,
        dtype=dtype,
        mask=draw(one_of(cases.random_pad, padded_after, padded_before)),
        layout=draw(one_of(torch.clone, misaligned, transposed, strided)),
        seed=draw(st.integers(0, 2**16)),
    )
