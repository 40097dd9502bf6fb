"""Export a module of your own as one node: a function in ONNX Runtime, your plugin in TensorRT."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import trtrnn


class Delay(nn.Module):
    """A layer that shifts a sequence later in time, and fills the gap with a learned vector."""

    def __init__(self, size: int, steps: int) -> None:
        super().__init__()
        self.fill, self.steps = nn.Parameter(torch.randn(size)), steps

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.fill.expand(self.steps, x.shape[1], -1), x])[: x.shape[0]]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru, self.delay = nn.GRU(16, 32), Delay(32, steps=2)

    def forward(self, x: Tensor) -> Tensor:
        y, _ = self.gru(x)
        return torch.sub(y, self.delay(y))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/custom_module"))
    folder = parser.parse_args().output

    trtrnn.export.register_module(Delay, "Delay", domain="com.example", attributes=["steps"])
    model, path = Model(), folder / "model.onnx"
    trtrnn.export.to_onnx(model, torch.randn(5, 2, 16), path, output_names=["y"])

    x = torch.randn(40, 3, 16)
    y = trtrnn.export.load(path, native=False).run({"x": x.numpy()})["y"]
    difference = (torch.from_numpy(y) - model(x)).abs().max()
    print(f"Stock ONNX Runtime differs from PyTorch by {difference:.1e}.")

    summary = trtrnn.export.build_engine(
        path,
        folder / "model.engine",
        shapes={"time": (1, 64, 512), "batch": (1, 4, 16)},
        plugins=[Path(__file__).with_name("delay_plugin.py")],
    )
    plugins = ", ".join(plugin["name"] for plugin in summary.report["plugins"])
    print(f"Built {summary.path}, with the plugins {plugins}.")


if __name__ == "__main__":
    main()
