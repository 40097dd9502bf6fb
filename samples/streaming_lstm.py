"""Train an LSTM to remove noise from a signal, export it, and run it one frame at a time."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import torch
from rich.progress import track
from torch import Tensor, nn

import trtrnn

FRAME, HIDDEN, LAYERS = 8, 64, 2


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = trtrnn.nn.LSTM(FRAME, HIDDEN, LAYERS)
        self.head = nn.Linear(HIDDEN, FRAME)

    def forward(self, frames: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        y, (h, c) = self.lstm(frames, (h, c))
        return self.head(y), h, c


def blank_state(batch: int) -> tuple[Tensor, Tensor]:
    return torch.zeros(LAYERS, batch, HIDDEN), torch.zeros(LAYERS, batch, HIDDEN)


def tones(steps: int, batch: int) -> tuple[Tensor, Tensor]:
    """Return noisy and clean sine waves of random pitch and phase, as (time, batch, FRAME)."""
    samples = torch.arange(steps * FRAME).view(steps, 1, FRAME)
    clean = torch.sin(samples * (0.05 + 0.25 * torch.rand(batch, 1)) + 7 * torch.rand(batch, 1))
    return clean + 0.5 * torch.randn_like(clean), clean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="training steps (default: 400)")
    parser.add_argument(
        "--output", type=Path, default=Path("build/streaming_lstm"), help="a folder"
    )
    options = parser.parse_args()

    torch.manual_seed(0)
    model = Denoiser()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in track(range(options.steps), description="Training"):
        noisy, clean = tones(32, 32)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(noisy, *blank_state(32))[0], clean).backward()
        optimizer.step()

    noisy, clean = tones(500, 1)
    path = options.output / "denoiser.onnx"
    trtrnn.export.to_onnx(
        model,
        (noisy[:1], *blank_state(1)),
        path,
        input_names=["frames", "h", "c"],
        output_names=["denoised", "next_h", "next_c"],
    )
    runner = trtrnn.export.load(path)

    h, c = (state.numpy() for state in blank_state(1))
    frames, start = [], time.perf_counter()
    for frame in noisy.numpy():
        outputs = runner.run({"frames": frame[None], "h": h, "c": c})
        h, c = outputs["next_h"], outputs["next_c"]
        frames.append(outputs["denoised"])
    seconds, streamed = time.perf_counter() - start, np.concatenate(frames)

    before, after = (np.mean((x - clean.numpy()) ** 2) for x in (noisy.numpy(), streamed))
    difference = np.abs(streamed - model(noisy, *blank_state(1))[0].detach().numpy()).max()
    print(f"Mean squared error: {before:.3f} before, {after:.3f} after")
    print(f"Streamed {len(frames)} frames at {seconds / len(frames) * 1e6:.0f} µs each")
    print(f"The stream differs from PyTorch on the whole sequence by {difference:.1e}")
    if not difference < 1e-4:
        sys.exit(f"{path} does not match the model.")


if __name__ == "__main__":
    main()
