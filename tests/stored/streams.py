"""A streaming file, with a clip and PyTorch's results for it, and a state saved halfway.

`python -m tests.stored.streams FOLDER` writes a new set. Never change or remove streams_v1.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import trtrnn

HALFWAY = 6


class Model(nn.Module):
    """This needs each kind of entry in the record."""

    def __init__(self):
        super().__init__()
        self.conv, self.gru = nn.Conv1d(3, 4, 3, stride=2), nn.GRU(4, 5, batch_first=True)
        self.h0 = nn.Parameter(torch.randn(1, 1, 5))

    def forward(self, x):
        y = self.conv(nn.functional.pad(x.mT, (2, 0), "replicate")).mT
        return self.gru(y, self.h0.expand(1, len(x), 5).contiguous())[0]


def write(folder):
    torch.manual_seed(0)
    model, x = Model(), torch.randn(2, 12, 3)
    trtrnn.export.to_onnx(model, x, folder / "model.onnx", output_names=["y"], streaming=True)
    np.savez(folder / "clip.npz", x=x, y=model(x).detach())
    stream = trtrnn.export.load(folder / "model.onnx").stateful()
    stream.run({"x": x[:, :HALFWAY].numpy()})
    np.savez(folder / "state.npz", **stream.state)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
