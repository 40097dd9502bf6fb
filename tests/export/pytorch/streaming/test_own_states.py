"""Streaming models that have a state of their own: in attributes, in buffers or as arguments."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import trtrnn
from tests.export.pytorch.streaming.support import (
    WIDTH,
    along_time,
    assert_rows_start_again,
    assert_streams,
    clips,
    conv,
    gru,
    streamed,
    whole,
)
from tests.support.compare import assert_close
from tests.support.exporting import declared_shapes, module_of
from trtrnn.export import to_onnx

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LENGTHS = [1, 3, 1, 6]


def test_attributes_and_buffers_start_from_their_values_or_from_zeros(path):
    def forward(m, x):
        if m.past is None or len(m.past) != len(x):
            m.past = x.new_zeros(len(x), 2, WIDTH)
        window = torch.cat([m.past, x], 1)
        m.past = window[:, -2:].detach()
        y, m.hx = m.lstm(along_time(m.conv, window), m.hx)
        y, m.h = m.gru(y, m.h.expand(1, len(x), WIDTH).contiguous())
        m.calls, m.last = m.calls + 1, y
        return along_time(m.conv, y, (2, 0))

    model = module_of(forward, conv=conv(), gru=gru(), lstm=nn.LSTM(4, 4, batch_first=True))
    model.register_buffer("h", first := torch.randn(1, 1, WIDTH))
    model.past, model.hx, model.calls = None, None, 0
    report = to_onnx(model, clips(2, 9), path, streaming=True)
    own = {"state_past", "state_hx_0", "state_hx_1", "state_h"}
    assert set(report.states) == own | {"state_conv_context"}
    assert (model.past, model.hx, model.calls, model.h is first) == (None, None, 0, True)
    x = clips(3, sum(LENGTHS))
    stream = assert_streams(path, model, x, LENGTHS)
    assert_rows_start_again(stream, model, x, clips(3, sum(LENGTHS)), LENGTHS)


def test_a_model_that_counts_its_own_steps_is_not_counted_twice(path):
    def forward(m, x):
        totals = x.cumsum(1) + m.total
        counts = m.count + torch.arange(1, x.shape[1] + 1)
        m.total.copy_(totals[:, -1:])
        m.count += x.shape[1]
        return totals / counts[:, None]

    model = module_of(forward)
    model.register_buffer("total", torch.full((1, 1, WIDTH), 2.0))
    model.count = 5
    report = to_onnx(model, clips(1, 9), path, streaming=True)
    assert set(report.states) == {"state_total", "state_count"}
    assert_streams(path, model, clips(1, sum(LENGTHS)), LENGTHS)


def test_a_state_that_has_run_on_two_rows_fixes_the_batch(path):
    def forward(m, x):
        y, m.h = m.gru(x, m.h)
        return y

    model = module_of(forward, gru=gru())
    model.h = torch.randn(1, 2, WIDTH)
    with pytest.warns(UserWarning, match="batch is fixed at 2, since the rows of 'state_h' differ"):
        to_onnx(model, clips(2, 9), path, streaming=True)
    assert_streams(path, model, clips(2, sum(LENGTHS)), LENGTHS)


def test_a_model_that_takes_one_frame_keeps_its_state(path):
    def forward(m, frame):
        m.h = m.cell(frame, m.h)
        return 2 * m.h

    model = module_of(forward, cell=nn.GRUCell(WIDTH, 5))
    model.h = None
    with pytest.raises(ValueError, match=r"keeps state .* attribute 'h'.* streaming=True"):
        to_onnx(model, torch.randn(2, WIDTH), path)
    to_onnx(model, torch.randn(2, WIDTH), path, streaming=True)
    stream, reference = trtrnn.export.load(path).stateful(), copy.deepcopy(model)
    for frame in torch.randn(4, 3, WIDTH):
        assert_close(stream.run({"frame": frame.numpy()})["output"], reference(frame).detach())


def test_a_state_is_found_wherever_it_is_kept_and_however_seldom_it_matters(path):
    def forward(m, x):
        m.count += 1
        m.peak = torch.maximum(m.peak, x.abs().max())
        m.old.data = m.old.data / 2 + x
        m.frozen.data.mul_(0.5).add_(x)
        m.helper.h = m.cell(m.old + m.frozen / m.peak, m.helper.h) * (m.count % 9 != 0)
        m.log.append(x)
        return m.helper.h

    model = module_of(forward, cell=nn.GRUCell(WIDTH, 5))
    model.register_buffer("count", torch.tensor(0))
    model.register_buffer("peak", torch.tensor(1e-3))
    model.register_buffer("old", torch.ones(1, WIDTH))
    model.frozen = nn.Parameter(torch.randn(1, WIDTH), requires_grad=False)
    model.helper, model.log = SimpleNamespace(h=None), []
    report = to_onnx(model, torch.randn(1, WIDTH), path, streaming=True)
    assert sorted(report.states) == [
        f"state_{name}" for name in ("count", "frozen", "helper_h", "old", "peak")
    ]
    stream, reference = trtrnn.export.load(path).stateful(), copy.deepcopy(model)
    for x in torch.randn(20, 1, WIDTH):
        assert_close(stream.run({"x": x.numpy()})["output"], reference(x).detach())


def test_a_state_that_is_passed_in_and_out_keeps_its_names(path):
    def forward(m, x, hx, speaker):
        y, hx = m.lstm(along_time(m.conv, x, (2, 0)), hx)
        voice = m.enrol(speaker)[0].mean(1)
        return m.gru(y + voice[:, None], voice[None])[0], hx

    lstm = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True)
    model = module_of(forward, conv=conv(), lstm=lstm, gru=gru(), enrol=gru())
    example = clips(3, 9), tuple(torch.randn(2, 2, 3, WIDTH)), clips(3, 5)
    to_onnx(model, example, path, output_names=["y", "h", "c"], streaming=True)
    stream = trtrnn.export.load(path).stateful()
    assert (stream.pairs["hx_0"], stream.pairs["hx_1"]) == ("h", "c")
    assert (stream.input_names, stream.output_names) == (("x", "speaker"), ("y",))
    x, speaker = clips(2, sum(LENGTHS)), clips(2, 7)
    [chunks] = streamed(stream, x, LENGTHS, speaker=speaker.numpy())
    y, h, _ = whole(model, x, None, speaker)
    assert_close(np.concatenate(chunks, 1), y)
    assert_close(stream.state["hx_0"], h)


def test_a_model_that_packs_streams_without_its_lengths(path):
    def forward(m, x, lengths=None):
        lengths = [x.shape[1]] * len(x) if lengths is None else lengths
        packed, _ = m.gru(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return pad_packed_sequence(packed, batch_first=True)[0]

    model = module_of(forward, gru=gru())
    with pytest.warns(UserWarning, match="no input 'lengths', since a stream has no padding"):
        to_onnx(model, (clips(3, 9), torch.tensor([5, 9, 7])), path, streaming=True)
    assert "lengths" not in declared_shapes(path)
    assert_streams(path, model, clips(2, sum(LENGTHS)), LENGTHS)


def grows(m, x):
    m.h = x if m.h is None else torch.cat([m.h, x], 1)
    return x + m.h.sum(1, keepdim=True)


def starts_from_ones(m, x):
    y, m.h = m.gru(x, x.new_ones(1, len(x), WIDTH) if m.h is None else m.h)
    return y


def remembers_its_first_frame(m, x):
    m.h = x[:, :1] if m.h is None else m.h
    return m.gru(x - m.h)[0]


def averages_each_chunk(m, x):
    y = m.gru(x if m.h is None else x - m.h)[0]
    m.h = x.mean(1, keepdim=True)
    return y


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (grows, "what it keeps in 'h' grows with each call"),
        (starts_from_ones, r"other results if \['h'\] hold tensors, with zeros for None"),
        (remembers_its_first_frame, r"other results if \['h'\] hold tensors"),
        (averages_each_chunk, "ReduceMean at .* computes across all of time"),
    ],
)
def test_a_state_that_no_file_can_hold_is_refused(path, forward, message):
    model = module_of(forward, gru=gru())
    model.h = None
    with pytest.raises(ValueError, match=message):
        to_onnx(model, clips(2, 9), path, streaming=True)
