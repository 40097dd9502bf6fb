"""The benchmarks of whole published ONNX files, each beside the file that `rewrite` makes of it."""

import tempfile
from functools import partial
from pathlib import Path

import torch

import trtrnn
from tests.benchmarks.implementations import SITE, checked, session, with_errors
from tests.benchmarks.timing import Benchmark

ORIGINAL = "the original"


def from_hub(repository):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, "onnx/model.onnx")


# Each model has a function that finds its file, and a shape or a value for each input.
MODELS = {
    "Silero VAD 5.1.2, a frame": (
        lambda: SITE / "silero_vad/data/silero_vad.onnx",
        [(1, 576), (2, 1, 128), 16000],
    ),
    "Silero VAD 6 in faster-whisper, 10 seconds": (
        lambda: SITE / "faster_whisper/assets/silero_vad_v6.onnx",
        [(312, 576), (1, 1, 128), (1, 1, 128)],
    ),
    "pyannote segmentation 3.0": (
        partial(from_hub, "onnx-community/pyannote-segmentation-3.0"),
        [(1, 1, 160000)],
    ),
    "ddddocr 1.6.1": (lambda: SITE / "ddddocr/common.onnx", [(1, 1, 64, 192)]),
    "AECMOS": (
        lambda: SITE / "speechmos/aecmos_models/Run_1663915512_Stage_0.onnx",
        [(1, 3, 300, 160), (4, 1, 64)],
    ),
    "PLCMOS 2": (
        lambda: SITE / "speechmos/plcmos_models/plcmos_v2.onnx",
        [(1, 1, 300, 257), (1, 64)],
    ),
}


def whole_file(name, threads=1, quantize=None):
    find, given = MODELS[name]
    inputs = [torch.randn(x) / 10 if isinstance(x, tuple) else torch.tensor(x) for x in given]
    with tempfile.TemporaryDirectory() as folder:
        trtrnn.export.rewrite(
            find(), path := Path(folder, "ours.onnx"), quantize=quantize, verify=False
        )
        ours = session(path, *inputs, native=True, threads=threads)
    peers = {ORIGINAL: session(find(), *inputs, threads=threads)}
    benchmark = Benchmark(f"{name}, {quantize or 'fp32'}", given[0], ours, peers, threads=threads)
    return with_errors(checked(benchmark, 0.3 if quantize else 1e-3), ORIGINAL)


VARIANTS = [(1, None), (2, None), (1, "fp16"), (1, "int8")]
BENCHMARKS = [partial(whole_file, name, *variant) for name in MODELS for variant in VARIANTS]
