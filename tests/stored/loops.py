"""Pickles of models whose loops were lifted, in the form of `pickles.py`.

`python -m tests.stored.loops FOLDER` writes a new set. Never change or remove the set in
pickles_v2, or rename the classes and functions below, which its files name.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import trtrnn


@torch.enable_grad()
def leaky_sums(frames):
    total, sums = torch.zeros_like(frames[0]), []
    for frame in frames:
        sums.append(total := total / 2 + frame)
    return torch.stack(sums)


class InAHelper(nn.Linear):
    def forward(self, x):
        return leaky_sums(super().forward(x))


class OverACell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 4)

    def forward(self, x):
        h = None
        for t in range(len(x)):
            h = self.cell(x[t], h)
        return h


def write(folder):
    folder.mkdir()
    torch.manual_seed(0)
    x = torch.randn(12, 2, 3)
    for name, model in {"in_a_helper": InAHelper(3, 4), "over_a_cell": OverACell()}.items():
        lifted = trtrnn.convert(model, example=x)
        # The reports would hold the path of this checkout.
        lifted._trtrnn_loops = tuple(("loops.py", *rest) for _, *rest in lifted._trtrnn_loops)
        saved = {"callable": lifted, "x": x, "expected": [model(x).detach()]}
        torch.save(saved, folder / f"{name}.pt")


if __name__ == "__main__":
    # Run as __main__, this module would give its classes a name that no test can import.
    from tests.stored import loops

    loops.write(Path(sys.argv[1]))
