"""Streaming together with the exporter's other options, and from the command line."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import trtrnn
from tests.export.pytorch.streaming.support import (
    along_time,
    assert_streams,
    clips,
    conv,
    gru,
    whole,
)
from tests.support import commands
from tests.support.compare import assert_close
from trtrnn.export import to_onnx


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.conv, self.gru = conv(stride=2), gru()

    def forward(self, x):
        return self.gru(along_time(self.conv, x, (2, 0)), torch.ones_like(x[None, :, 0]))[0]


@pytest.mark.parametrize(
    ("options", "operator", "tolerance"),
    [
        ({"standard": True}, "GRU", None),
        ({"quantize": "int8"}, "GruLayer", 3e-2),
        ({"precision": "fp16"}, "GruRecurrence", 1e-2),
    ],
)
def test_a_stream_may_be_standard_or_narrow(path, options, operator, tolerance):
    to_onnx(model := Model(), clips(2, 9), path, streaming=True, **options)
    assert operator in [node.op_type for node in onnx.load(path).graph.node]
    assert_streams(path, model, clips(3, 16), [2, 8, 2, 4], tolerance=tolerance)


def test_the_commands_export_run_and_build_a_stream(path, tmp_path):
    export = "export", f"{__name__}:Model", "-i", "x=2x8x4", "--streaming", "-o", path
    assert "multiple of 2" in commands.trtrnn(*export).output
    np.save(tmp_path / "x.npy", x := clips(3, 14))
    commands.trtrnn(
        "run", path, "-i", f"x={tmp_path}/x.npy", "--chunk", 4, "-o", tmp_path / "y.npz"
    )
    assert_close(np.load(tmp_path / "y.npz")["output"], *whole(Model(), x))
    shapes = {"time": (2, 2, 16), "batch": (1, 1, 4)}
    engine = trtrnn.export.build_engine(path, tmp_path / "model.engine", shapes=shapes)
    assert len(engine.plugin_layers) == 1
