"""A streaming file that is written by hand, with the model in PyTorch that it must equal."""

import dataclasses
import itertools

import numpy as np
import torch

from tests.support.text_models import write
from trtrnn.export.graph.stream_record import StreamRecord

STATES = {"cache": "next_cache", "h": "next_h", "begun": "next_begun", "seen": "next_seen"}

_TEXT = """g (float[batch, 4, time] x, float[batch, 4, 1] speaker, float[batch, 4, 2] cache,
    float[1, batch, {hidden}] h, bool[batch] begun, int64 seen)
    => (float[{frames}, 1, batch, {hidden}] y, float[1, batch, {hidden}] last, int64[batch] steps,
    float[batch, 4, 2] next_cache, float[1, batch, {hidden}] next_h, bool[batch] next_begun,
    int64 next_seen) {{
    joined = Concat <axis = 2> (cache, x)
    next_cache = Slice(joined, minus_two, far, two)
    filtered = Conv <strides = [{stride}]> (joined, K)
    shifted = Add(filtered, speaker)
    frames = Transpose <perm = [2, 0, 1]> (shifted)
    y, next_h = RNN <hidden_size = {hidden}> (frames, W, R, "", "", h)
    last = Neg(next_h)
    shape = Shape(x)  length = Gather(shape, index)  next_seen = Add(seen, length)
    not_begun = Not(begun)  next_begun = Or(begun, not_begun)
    flags = Cast <to = 7> (next_begun)  steps = Mul(flags, next_seen)
}}"""


class StreamFile:
    """A causal convolution and an RNN from a learned state, beside a flag and a shared counter."""

    def __init__(self, path, *, stride=1, hidden=8, recorded=True, **changes):
        torch.manual_seed(0)
        self.conv = torch.nn.Conv1d(4, 4, 3, stride, bias=False).requires_grad_(False)
        self.rnn = torch.nn.RNN(4, hidden, bias=False).requires_grad_(False)
        self.h0 = torch.randn(1, 1, hidden) if recorded else torch.zeros(1, 1, hidden)
        self.first_step = 100 * recorded
        record = StreamRecord(
            states=STATES,
            initial={"h": self.h0.numpy().ravel(), "seen": np.array([self.first_step])},
            time_axes={"x": 2, "y": 0},
            batch_axes={"x": 0, "speaker": 0, "cache": 0, "h": 1, "begun": 0},
            multiples={"x": stride} if stride > 1 else {},
        )
        self.path = write(
            path,
            _TEXT.format(stride=stride, hidden=hidden, frames="frames" if stride > 1 else "time"),
            dataclasses.replace(record, **changes).entries() if recorded else {},
            K=self.conv.weight.numpy(),
            W=self.rnn.weight_ih_l0[None].numpy(),
            R=self.rnn.weight_hh_l0[None].numpy(),
            **{"minus_two": [-2], "far": [2**31 - 1], "two": [2], "index": 2},
        )

    def inputs(self, steps, rows, seed=0):
        random = np.random.default_rng(seed)
        shapes = {"x": (rows, 4, steps), "speaker": (rows, 4, 1)}
        return {name: random.standard_normal(shape, "f") for name, shape in shapes.items()}

    def expected(self, inputs):
        """Return the outputs for a whole sequence."""
        x, speaker = (torch.from_numpy(inputs[name]) for name in ("x", "speaker"))
        frames = (self.conv(torch.nn.functional.pad(x, (2, 0))) + speaker).permute(2, 0, 1)
        y, h = self.rnn(frames, self.h0.expand(1, len(x), -1))
        steps = np.full(len(x), self.first_step + x.shape[2])
        return {"y": y[:, None].numpy(), "last": -h.numpy(), "steps": steps}


def part(inputs, start, end=None):
    return inputs | {"x": inputs["x"][..., start:end]}


def streamed(stream, inputs, *cuts):
    """Return y for the steps from the first cut to the last, with a chunk between each two."""
    chunks = (part(inputs, *ends) for ends in itertools.pairwise(cuts))
    return np.concatenate([stream.run(chunk)["y"] for chunk in chunks])
