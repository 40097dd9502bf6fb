"""Train a causal denoiser on whole clips, and stream it one frame at a time with no change to it.

For comparison, the same weights are also streamed the usual way: in a second model that passes its
state by hand, exported by PyTorch and run by stock ONNX Runtime.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from rich.progress import track
from torch import Tensor, nn

import trtrnn

FRAME, CHANNELS, HIDDEN, LAYERS = 8, 32, 128, 2
DILATIONS = (1, 4)

Array = NDArray[np.float32]


class Denoiser(nn.Module):
    """Plain PyTorch that knows nothing of streams. It takes (batch, time, FRAME)."""

    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv1d(width, CHANNELS, 3, dilation=dilation)
            for width, dilation in zip((FRAME, CHANNELS), DILATIONS, strict=True)
        )
        self.lstm = nn.LSTM(CHANNELS, HIDDEN, LAYERS, batch_first=True)
        self.head = nn.Linear(HIDDEN, FRAME)

    def forward(self, frames: Tensor) -> Tensor:
        x = frames.transpose(1, 2)
        for conv, dilation in zip(self.convs, DILATIONS, strict=True):
            x = torch.tanh(conv(nn.functional.pad(x, (2 * dilation, 0))))
        y, _ = self.lstm(x.transpose(1, 2))
        denoised: Tensor = self.head(y)
        return denoised


class ByHand(nn.Module):
    """The second model, which trtrnn does not need."""

    def __init__(self, model: Denoiser) -> None:
        super().__init__()
        self.model = model

    def forward(self, frame: Tensor, h: Tensor, c: Tensor, *pasts: Tensor) -> tuple[Tensor, ...]:
        x, nexts = frame.transpose(1, 2), []
        for conv, past in zip(self.model.convs, pasts, strict=True):
            window = torch.cat([past, x], 2)
            nexts.append(window[:, :, 1:])
            x = torch.tanh(conv(window))
        y, (h, c) = self.model.lstm(x.transpose(1, 2), (h, c))
        return self.model.head(y), h, c, *nexts


def tones(batch: int, steps: int) -> tuple[Tensor, Tensor]:
    """Return noisy and clean sine waves of random pitch and phase, as (batch, time, FRAME)."""
    samples = torch.arange(steps * FRAME).view(steps, FRAME)
    pitch, phase = 0.05 + 0.25 * torch.rand(batch, 1, 1), 7 * torch.rand(batch, 1, 1)
    clean = torch.sin(samples * pitch + phase)
    return clean + 0.5 * torch.randn_like(clean), clean


def trained(steps: int) -> Denoiser:
    model = Denoiser()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in track(range(steps), description="Training"):
        noisy, clean = tones(32, 32)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(noisy), clean).backward()
        optimizer.step()
    return model.eval()


def with_trtrnn(model: Denoiser, path: Path, **options: Any) -> Callable[[Array], Array]:
    """Export the model as it is. Return a function that denoises a clip frame by frame."""
    clip, _ = tones(2, 32)
    trtrnn.export.to_onnx(model, clip, path, output_names=["denoised"], streaming=True, **options)
    runner = trtrnn.export.load(path, threads=1)

    def denoise(frames: Array) -> Array:
        stream = runner.stateful()
        return np.stack([stream.run({"frames": frame})["denoised"] for frame in frames])

    return denoise


def with_stock_export(model: Denoiser, path: Path) -> Callable[[Array], Array]:
    """Do the same without trtrnn. This file's sizes are fixed, which is its fastest form."""
    names = ["frames", "h", "c", "past_1", "past_2"]
    shapes = [(1, 1, FRAME), (LAYERS, 1, HIDDEN), (LAYERS, 1, HIDDEN)]
    shapes += [(1, FRAME, 2 * DILATIONS[0]), (1, CHANNELS, 2 * DILATIONS[1])]
    example = tuple(map(torch.zeros, shapes))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(ByHand(model), example, path, input_names=names, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def denoise(frames: Array) -> Array:
        results, state = [], [np.zeros(shape, np.float32) for shape in shapes[1:]]
        for frame in frames:
            result, *state = session.run(None, dict(zip(names, (frame, *state), strict=True)))
            results.append(result)
        return np.stack(results)

    return denoise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="training steps (default: 400)")
    parser.add_argument(
        "--output", type=Path, default=Path("build/streaming_lstm"), help="a folder"
    )
    options = parser.parse_args()

    torch.manual_seed(0)
    model, folder = trained(options.steps), options.output
    ways = {
        "trtrnn": with_trtrnn(model, folder / "denoiser.onnx"),
        "trtrnn in int8": with_trtrnn(model, folder / "int8.onnx", quantize="int8"),
        "stock export": with_stock_export(model, folder / "stock.onnx"),
    }

    noisy, clean = tones(1, 500)
    frames = noisy.numpy().reshape(-1, 1, 1, FRAME)
    results, seconds = {}, dict.fromkeys(ways, float("inf"))
    for _ in range(9):  # They take turns, so that a busy moment slows none of them alone.
        for name, denoise in ways.items():
            start = time.perf_counter()
            results[name] = denoise(frames).reshape(noisy.shape)
            seconds[name] = min(seconds[name], time.perf_counter() - start)

    before, after = (np.mean((x - clean.numpy()) ** 2) for x in (noisy.numpy(), results["trtrnn"]))
    print(f"Mean squared error: {before:.3f} before, {after:.3f} after")
    whole = model(noisy).detach().numpy()
    errors = {name: np.abs(result - whole).max() for name, result in results.items()}
    for name in ways:
        print(
            f"{name}: {seconds[name] / len(frames) * 1e6:.1f} µs for each frame, and differs from "
            f"PyTorch on the whole sequence by {errors[name]:.1e}"
        )
    if not errors["trtrnn"] < 1e-4:
        sys.exit("The stream does not match the model.")


if __name__ == "__main__":
    main()
