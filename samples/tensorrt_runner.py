"""Build an engine for a streaming GRU, and run it in chunks with trtrnn's runner."""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch

import trtrnn

FEATURES, HIDDEN, LAYERS, CHUNK = 40, 128, 2, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/tensorrt"), help="a folder")
    folder = parser.parse_args().output

    torch.manual_seed(0)
    model = trtrnn.nn.GRU(FEATURES, HIDDEN, LAYERS)
    x, h = torch.randn(10 * CHUNK, 4, FEATURES), torch.zeros(LAYERS, 4, HIDDEN)
    trtrnn.export.to_onnx(
        model, (x, h), folder / "gru.onnx", input_names=["x", "h"], output_names=["y", "next_h"]
    )
    # One profile is tuned for chunks, and one for whole recordings. The runner picks by shape.
    profiles = [
        {"time": (1, CHUNK, 64), "batch": (1, 4, 32)},
        {"time": (65, 512, 2048), "batch": (1, 4, 32)},
    ]
    engine = trtrnn.export.build_engine(folder / "gru.onnx", folder / "gru.engine", shapes=profiles)
    print(f"{engine.path} has {len(engine.plugin_layers)} plugin layers")

    try:
        runner = trtrnn.export.load(engine.path, cuda_graph=True)
    except trtrnn.export.NoGpuError as error:
        print(f"The engine was built and not run: {error}")
        return

    whole = runner.run({"x": x.numpy(), "h": h.numpy()})["y"]
    state, chunks = h.numpy(), []
    for chunk in x.split(CHUNK):
        outputs = runner.run({"x": chunk.numpy(), "h": state})
        state = outputs["next_h"]
        chunks.append(outputs["y"])

    expected = model(x, h)[0].detach().numpy()
    difference = np.abs(np.stack([whole, np.concatenate(chunks)]) - expected).max()
    print(f"Whole and in chunks, the engine differs from PyTorch by {difference:.1e}")
    if not difference < 1e-2:  # TensorRT multiplies in TF32.
        sys.exit(f"{engine.path} does not match the model.")


if __name__ == "__main__":
    main()
