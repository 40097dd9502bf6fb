"""The models whose stored files every later version must open.

`python -m tests.stored.models FOLDER` writes a new set of files.
Add a set when a format grows, and never change or remove one.
"""

import copy
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import trtrnn
from tests.support.compare import reference_only
from tests.support.exporting import Function

LAYERS = {
    "lstm": lambda: trtrnn.nn.LSTM(3, 4, bidirectional=True, proj_size=2),
    "gru": lambda: trtrnn.nn.GRU(3, 4, 2, linear_before_reset=False),
    "elman": lambda: trtrnn.nn.RNN(3, 4, nonlinearity="relu"),
    "sru": lambda: trtrnn.nn.SRU(3, 4, bidirectional=True, use_tanh=True),
    "qrnn": lambda: trtrnn.nn.QRNN(3, 4, window=2, zoneout=0.1),
    "tile": lambda: trtrnn.nn.Tile((2, 1, 3)),
}
OPS = {"forget_mult": lambda: Function(lambda x: trtrnn.ops.forget_mult(x, x.sigmoid()))}


def write(folder):
    folder.mkdir()
    torch.manual_seed(0)
    for name, make in (LAYERS | OPS).items():
        model, x = make().eval(), torch.randn(6, 2, 3)
        trtrnn.export.to_onnx(model, x, folder / f"{name}.onnx", input_names=["x"])
        with torch.no_grad(), reference_only():
            expected = tree_leaves(copy.deepcopy(model).double()(x.double()))
        np.savez(folder / f"{name}.npz", x.numpy(), *(tensor.numpy() for tensor in expected))
        if name in LAYERS:
            torch.save({"state_dict": model.state_dict(), "module": model}, folder / f"{name}.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
