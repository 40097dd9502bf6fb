"""The models whose files have layer nodes, with weights of each type.

`python -m tests.stored.layer_nodes FOLDER` writes a new set. Never change or remove the set in v2.
"""

import copy
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import trtrnn
from tests.support.compare import reference_only

# A smaller layer would be widened to float32 when it is packed.
HIDDEN = 33


class SideBySide(torch.nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def models():
    """Return the layers of each file, by the type of their weights."""
    nn = trtrnn.nn
    return {
        "fp32": [nn.RNN(3, 4, 2, nonlinearity="relu", batch_first=True), nn.QRNN(3, 4)],
        "fp16": [nn.GRU(3, HIDDEN, linear_before_reset=False), nn.QRNN(3, HIDDEN)],
        "int8": [nn.LSTM(3, HIDDEN, bidirectional=True, proj_size=9), nn.SRU(3, HIDDEN)],
    }


def write(folder):
    folder.mkdir()
    torch.manual_seed(0)
    for name, layers in models().items():
        model, x = SideBySide(layers).eval(), torch.randn(6, 2, 3)
        quantize = None if name == "fp32" else name
        trtrnn.export.to_onnx(
            model, x, folder / f"{name}.onnx", input_names=["x"], quantize=quantize
        )
        with torch.no_grad(), reference_only():
            expected = tree_leaves(copy.deepcopy(model).double()(x.double()))
        np.savez(folder / f"{name}.npz", x.numpy(), *(tensor.numpy() for tensor in expected))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
