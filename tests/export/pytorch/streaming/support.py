"""Streaming a file by hand, and comparing it with the model on the whole sequence."""

import copy

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import trtrnn
from tests.support.compare import assert_close

WIDTH = 4


def gru(**options):
    return nn.GRU(WIDTH, WIDTH, batch_first=True, **options)


def conv(size=3, **options):
    return nn.Conv1d(WIDTH, WIDTH, size, **options)


def along_time(layer, x, pads=(0, 0), **options):
    """Apply a layer for (batch, channels, time) to (batch, time, channels), after padding it."""
    x = x.transpose(1, 2)
    return layer(functional.pad(x, pads, **options) if any(pads) else x).transpose(1, 2)


def clips(batch, steps):
    return torch.randn(batch, steps, WIDTH)


def whole(model, *inputs):
    with torch.no_grad():
        return tree_leaves(copy.deepcopy(model).eval()(*inputs))


def streamed(stream, x, lengths, axis=1, **others):
    """Return each output's chunks."""
    chunks = [{stream.input_names[0]: part.numpy()} | others for part in x.split(lengths, axis)]
    return list(zip(*(stream.run(chunk).values() for chunk in chunks), strict=True))


def assert_streams(path, model, x, lengths, axis=1, tolerance=None, finals=0):
    """Check a new stream. Time is `axis` in each output but the last `finals`, which have none."""
    onnx.checker.check_model(path, full_check=True)
    stream = trtrnn.export.load(path).stateful()
    results, expected = streamed(stream, x, lengths, axis), whole(model, x)
    for index, (chunks, wanted) in enumerate(zip(results, expected, strict=True)):
        actual = np.concatenate(chunks, axis) if index < len(expected) - finals else chunks[-1]
        assert_close(actual, wanted, tolerance, f"output {index}")
    return stream


def assert_rows_start_again(stream, model, first, second, lengths, finals=0):
    """After `first`, row 1 is reset. It must then give `second` alone, and row 0 must go on."""
    stream.reset([1])
    results = streamed(stream, second, lengths)
    going_on, fresh = whole(model, torch.cat([first, second], 1)), whole(model, second)
    for index, chunks in enumerate(results):
        is_final = index >= len(results) - finals
        actual = chunks[-1] if is_final else np.concatenate(chunks, 1)
        old = going_on[index][0] if is_final else going_on[index][0, -actual.shape[1] :]
        assert_close(actual[0], old, None, f"output {index}, row 0")
        assert_close(actual[1], fresh[index][1], None, f"output {index}, row 1")
