"""Define a new cell, train it on handwritten digits, export it and build its TensorRT engine.

The digits come from scikit-learn, which no extra of trtrnn installs: pip install scikit-learn
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from rich.progress import track
from sklearn.datasets import load_digits
from torch import Tensor, nn

import trtrnn

HIDDEN, BATCH = 64, 64
State = tuple[Tensor, Tensor]


class Oscillators(nn.Module):
    """Coupled springs, each with its own time step, and with a friction that the input opens."""

    def __init__(self) -> None:
        super().__init__()
        self.drive, self.coupling = nn.Linear(1, 2 * HIDDEN), nn.Linear(HIDDEN, 2 * HIDDEN)
        self.pace = nn.Parameter(torch.linspace(-3, 1, HIDDEN))

    def forward(self, state: State, pixel: Tensor) -> tuple[State, Tensor]:
        position, velocity = state
        force, friction = (self.drive(pixel) + self.coupling(position)).chunk(2, -1)
        friction, dt = (friction - 2).sigmoid(), self.pace.sigmoid()
        velocity = velocity + dt * (force.tanh() - position - friction * velocity)
        position = position + dt * velocity
        return (position, velocity), position


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = Oscillators(), nn.Linear(HIDDEN, 10)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the logits after each pixel of a (time, batch, 1) tensor."""
        _, positions = trtrnn.ops.scan(self.cell, self.at_rest(pixels), pixels)
        logits: Tensor = self.head(positions)
        return logits

    def at_rest(self, pixels: Tensor) -> State:
        zeros = pixels.new_zeros(pixels.shape[1], HIDDEN)
        return zeros, zeros


def train(model: Classifier, pixels: Tensor, labels: Tensor, epochs: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in track(range(epochs), description="Training"):
        for rows in torch.randperm(len(labels)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pixels[:, rows])[-1], labels[rows]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--output", type=Path, default=Path("build/own_cell"), help="a folder")
    options = parser.parse_args()

    torch.manual_seed(0)
    digits, model = load_digits(), Classifier()
    pixels, labels = (
        torch.tensor(digits.data.T / 16).float()[..., None],
        torch.tensor(digits.target),
    )
    held_out, training = torch.randperm(len(labels)).tensor_split([len(labels) // 5])
    print(trtrnn.ops.describe_scan(model.cell, model.at_rest(pixels), pixels))
    train(model, pixels[:, training], labels[training], options.epochs)

    onnx_path, engine_path = options.output / "digits.onnx", options.output / "digits.engine"
    example = pixels[:8, :2]
    trtrnn.export.to_onnx(model, example, onnx_path, input_names=["x"], output_names=["logits"])
    logits = trtrnn.export.load(onnx_path).run({"x": pixels[:, held_out].numpy()})["logits"]
    difference = np.abs(logits - model(pixels[:, held_out]).detach().numpy()).max()
    print(
        f"Exported from 8 pixels. On all 64, ONNX Runtime differs from PyTorch by {difference:.1e}"
    )
    print(f"Held-out accuracy: {np.mean(logits[-1].argmax(1) == labels[held_out].numpy()):.3f}")

    shapes = {"time": (1, 64, 64), "batch": (1, 32, 512)}
    engine = trtrnn.export.build_engine(onnx_path, engine_path, shapes=shapes)
    print(f"Built {engine_path} with {engine.backend}: {len(engine.plugin_layers)} plugin layer.")


if __name__ == "__main__":
    main()
