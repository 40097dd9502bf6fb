"""The demo's character model trains on the GPU as on the CPU, and its export runs on the plugin."""

import contextlib
import math

import pytest
import torch

import trtrnn
from samples import char_lm
from tests.support.backends import pretending_a_gpu
from tests.support.compare import assert_close
from tests.support.plugin import available_bindings, run_with_plugins

pytestmark = pytest.mark.gpu

# A GPU draws other dropout masks and batches. On the CPU, seeds move the loss by up to 0.02.
LOSS_TOLERANCE = 0.04


def trained(cell, device, text, steps):
    alphabet, training, held_out = char_lm.tokenized(text)
    torch.manual_seed(0)
    model = char_lm.CharModel(len(alphabet), cell).to(device)
    char_lm.train(model, training.to(device), steps)
    with torch.no_grad():
        return model, held_out, char_lm.loss_on(model, held_out[:, None].to(device)).item()


@pytest.mark.parametrize("cell", ["SRU", "LSTM"])
def test_the_demo_reaches_the_cpus_loss_and_runs_on_the_plugin(
    cell, emulated, monkeypatch, record_property, tmp_path
):
    text, steps, tolerance = char_lm.read_text(None), char_lm.STEPS, LOSS_TOLERANCE
    if emulated:
        # At this size the LSTM still takes the polling schedule, as the demo's does. The emulator
        # uses the CPU's random numbers, so the losses must agree closely.
        for name, size in {"HIDDEN": 68, "WINDOW": 5, "BATCH": 4}.items():
            monkeypatch.setattr(char_lm, name, size)
        text, steps, tolerance = text[:400], 10, 1e-3
    _, held_out, cpu_loss = trained(cell, "cpu", text, steps)

    def on_the_gpu():
        return pretending_a_gpu() if emulated else contextlib.nullcontext("cuda")

    with on_the_gpu() as gpu, trtrnn.ops.record_schedules() as calls:
        model, _, gpu_loss = trained(cell, gpu, text, steps)
    assert {call.schedule for call in calls} <= {"polling", "pipeline", "prefetch", "scan"}
    assert f"{cell.title()}Backward" in {call.op for call in calls}

    tokens = held_out[: min(len(held_out), 256) // 4 * 4].view(4, -1).T.contiguous()
    state = torch.randn_like(model.blank_state(4).cpu()) / 2
    char_lm.export(model.cpu(), tokens[:1, :1], path := tmp_path / "char_lm.onnx")
    with torch.no_grad():
        expected = model(tokens, state)
    for bindings in available_bindings():
        with on_the_gpu() as gpu:
            found, enqueued = run_with_plugins(path, [tokens, state], gpu, bindings)
        difference = (found[0] - expected[0]).abs().max().item()
        figures = {"gpu_loss": gpu_loss, "cpu_loss": cpu_loss, "difference": difference}
        record_property("demo", {"cell": cell} | figures)
        assert enqueued == [f"{cell.title()}Recurrence"] * char_lm.LAYERS
        for pair in zip(found, expected, strict=True):
            assert_close(*pair, 1e-4)
    assert gpu_loss == pytest.approx(cpu_loss, abs=tolerance)
    assert gpu_loss < math.log(model.head.out_features)
