"""Classify digits, read row by row, with a bidirectional QRNN; export it and check the file.

The digits come from scikit-learn, which no extra of trtrnn installs: pip install scikit-learn
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from rich.progress import track
from sklearn.datasets import load_digits
from torch import Tensor, nn

import trtrnn

HIDDEN, LAYERS, BATCH = 64, 2, 64


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qrnn = trtrnn.nn.QRNN(
            8, HIDDEN, LAYERS, window=2, zoneout=0.1, bidirectional=True, batch_first=True
        )
        self.initial = nn.Parameter(torch.zeros(2 * LAYERS, 1, HIDDEN))
        self.head = nn.Linear(2 * HIDDEN, 10)

    def forward(self, images: Tensor) -> Tensor:
        h, _ = self.qrnn(images, trtrnn.ops.tile(self.initial, (1, images.shape[0], 1)))
        logits: Tensor = self.head(h.mean(1))
        return logits


def train(model: Classifier, images: Tensor, labels: Tensor, epochs: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in track(range(epochs), description="Training"):
        for rows in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
        schedule.step()
    model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--output", type=Path, default=Path("build/digits_qrnn"), help="a folder")
    options = parser.parse_args()

    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images / 16).float(), torch.tensor(digits.target)
    held_out, training = torch.randperm(len(images)).tensor_split([len(images) // 5])
    model = Classifier()
    train(model, images[training], labels[training], options.epochs)
    print(f"The learned initial state has a norm of {model.initial.norm():.2f}")

    path = options.output / "digits.onnx"
    trtrnn.export.to_onnx(model, images[:1], path, input_names=["images"], output_names=["logits"])
    expected = model(images[held_out]).detach().numpy()
    for name, native in (("native kernel", True), ("stock session", False)):
        runner = trtrnn.export.load(path, native=native)
        logits = runner.run({"images": images[held_out].numpy()})["logits"]
        accuracy = np.mean(logits.argmax(1) == labels[held_out].numpy())
        difference = np.abs(logits - expected).max()
        print(f"{name}: held-out accuracy {accuracy:.3f}, differs from PyTorch by {difference:.1e}")
        if not difference < 1e-3:
            sys.exit(f"{path} does not match the model.")


if __name__ == "__main__":
    main()
