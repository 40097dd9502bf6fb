"""What looks ahead or across all of time is refused, with the user's line."""

import pytest
import torch
from torch import nn

from tests.export.pytorch.streaming.support import WIDTH, clips, conv, gru
from tests.support.exporting import module_of
from trtrnn.export import MismatchError, to_onnx
from trtrnn.export.graph.streaming import convolutions

AHEAD, ACROSS = "looks ahead in time", "computes across all of time"

# Each has a function of (batch, time, channels), its layer, and the reason to refuse it.
CASES = {
    "reverse": (lambda m, x: m.layer(x)[0], gru(bidirectional=True), "runs backwards through time"),
    "flip": (lambda m, x: x.flip(1).cumsum(1), None, "runs backwards through time"),
    "centred": (lambda m, x: m.layer(x.mT).relu()[..., -1], conv(padding=1), AHEAD),
    "same": (lambda m, x: m.layer(x.mT) + x.mT, conv(4, padding="same"), AHEAD),
    "unpadded": (lambda m, x: m.layer(x.mT), conv(), AHEAD),
    "uncut": (lambda m, x: m.layer(x.mT), conv(padding=2), "adds steps to the sequence"),
    "reflected": (lambda m, x: m.layer(x.mT)[..., :-2], nn.ReflectionPad1d((2, 0)), AHEAD),
    "mean": (lambda m, x: x - x.mean(1, keepdim=True), None, ACROSS),
    "softmax": (lambda m, x: x.softmax(1), None, ACROSS),
    "norm": (lambda m, x: m.layer(x.mT), nn.GroupNorm(2, WIDTH), ACROSS),
    "attention": (lambda m, x: (x @ x.mT).tril() @ x, None, "relates every step to every other"),
    "length": (lambda m, x: x.cumsum(1) / x.shape[1], None, "computes with the length"),
    "bounded": (lambda m, x: x.cumsum(1) / min(x.shape[1], 8), None, "computes with the length"),
    "einsum": (lambda m, x: torch.einsum("btd,bsd,bse->bte", x, x, x), None, ACROSS),
    "last": (lambda m, x: x - x[:, -1:], None, "gives the last step, which the model then uses"),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", CASES)
def test_the_error_names_the_line_and_the_file_stays(path, case):
    function, layer, why = CASES[case]
    model = module_of(lambda m, x: function(m, x), layer=layer)
    path.write_text("old")
    place = f"{__file__}:{function.__code__.co_firstlineno}"
    module = " of 'layer'" if layer else ""
    with pytest.raises(ValueError, match=rf"cannot stream: the \w+{module} at {place} {why}"):
        to_onnx(model, clips(2, 9), path, streaming=True, verify=False)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_a_loop_that_fixes_the_length_is_refused(path):
    def forward(m, x):
        return torch.stack([x[:, : t + 1].amax(1) for t in range(x.shape[1])], 1)

    with pytest.raises(ValueError, match=f"a stream needs any length, .* at {__file__}"):
        to_onnx(module_of(forward), clips(2, 5), path, streaming=True)


def test_a_model_with_neither_time_nor_state_is_refused(path):
    with pytest.raises(ValueError, match="it keeps no state, and no axis"):
        to_onnx(nn.Linear(WIDTH, 2), torch.randn(3, WIDTH), path, streaming=True)


def test_verification_catches_a_context_that_is_not_carried(path, monkeypatch):
    """This graph is right on any one chunk, and wrong from the second on."""

    def sliding(g, track, pads, fill, span, stride):
        return g("Pad", track.tensor, g.ints(0, 0, pads[0], 0, 0, 0)), 0

    monkeypatch.setattr(convolutions, "sliding", sliding)
    model = module_of(lambda m, x: m.conv(x)[..., :-2], conv=conv(padding=2))
    with pytest.raises(MismatchError, match="in chunks, output 'output' differs"):
        to_onnx(model, torch.randn(2, WIDTH, 9), path, streaming=True)
    assert not path.exists()
