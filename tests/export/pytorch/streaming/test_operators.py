"""Whatever is causal streams. Each model joins several forms, since tracing takes the time."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import trtrnn
from tests.export.pytorch.streaming.support import (
    WIDTH,
    along_time,
    assert_rows_start_again,
    assert_streams,
    clips,
    conv,
    gru,
)
from tests.support.compare import assert_close
from tests.support.exporting import custom_op_types, declared_shapes, module_of
from trtrnn.export import to_onnx

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LENGTHS = [1, 1, 4, 2, 1, 11, 3]


def check(path, model, unit=1, finals=0, rows=True):
    report = to_onnx(model, clips(2, 12), path, streaming=True)
    assert (report.verified, report.chunk_multiple) == (True, unit)
    lengths = [unit * n for n in LENGTHS]
    first, second = clips(3, sum(lengths)), clips(3, sum(lengths))
    stream = assert_streams(path, model, first, lengths, finals=finals)
    if rows:
        assert_rows_start_again(stream, model, first, second, lengths, finals)
    return report


def test_every_kind_of_recurrence_carries_the_state_that_the_model_drops(path):
    def forward(m, x):
        y = m.gru(m.lstm(x)[0], m.h0.expand(1, len(x), WIDTH).contiguous())[0]
        y = m.qrnn(m.sru(m.rnn(y)[0].transpose(0, 1))[0])[0].transpose(0, 1)
        h, results = x.new_ones(len(x), WIDTH), []
        for t in range(x.shape[1]):
            h = torch.tanh(m.linear(h) + y[:, t])
            results.append(h)
        return torch.stack(results, 1), y[:, -1], h

    model = module_of(
        forward,
        lstm=nn.LSTM(WIDTH, 6, 2, batch_first=True, proj_size=WIDTH),
        gru=gru(),
        rnn=nn.RNN(WIDTH, WIDTH, batch_first=True),
        sru=trtrnn.nn.SRU(WIDTH, WIDTH, 1),
        qrnn=trtrnn.nn.QRNN(WIDTH, WIDTH, window=2),
        linear=nn.Linear(WIDTH, WIDTH),
    )
    model.h0 = nn.Parameter(torch.randn(1, 1, WIDTH))
    report = check(path, model, finals=2)
    assert report.states[:3] == ("state_lstm_h", "state_lstm_c", "state_lstm_h_2")
    assert declared_shapes(path)["next_state_lstm_c"] == [1, "batch", 6]
    assert [op.endswith("Layer") for op in custom_op_types(path)] == [True] * 7


def test_causal_convolutions_and_shifts_keep_their_left_context(path):
    def forward(m, x):
        y = along_time(m.dilated, along_time(m.plain, x, (2, 0), value=0.5).tanh(), (8, 0))
        shifted = torch.zeros_like(x)
        shifted[:, 2:] = x[:, :-2]
        return (
            y + along_time(m.chomped, y)[:, :-4],
            along_time(m.chomped, x)[:, : x.shape[1]],
            along_time(m.plain, x, (2, 0), mode="replicate"),
            along_time(m.transposed, x)[:, :-4],
            along_time(nn.MaxPool1d(3, 1, 1), x, (1, 0), value=-0.5)[:, :-1],
            functional.pad(x, (1, 0, 1, -1)),
            functional.pad(x[:, 1:] - x[:, :-1], (0, 0, 1, 0)),
            torch.diff(x, dim=1, prepend=x[:, :1]),
            shifted,
            m.norm(functional.pad(x, (0, 0, 2, 0)).flatten(0, 1)).view(len(x), -1, WIDTH)[:, :-2],
            torch.cat([x[:, :1] > 0, x[:, :-1] > 0], 1).float(),
        )

    model = module_of(
        forward,
        plain=conv(),
        dilated=conv(dilation=4),
        chomped=conv(dilation=2, padding=4, groups=2),
        transposed=nn.ConvTranspose1d(WIDTH, WIDTH, 3, dilation=2),
        norm=nn.BatchNorm1d(WIDTH),
    )
    check(path, model)
    shapes = declared_shapes(path)
    assert (shapes["x"], shapes["state_dilated_context"]) == (["batch", "time", 4], ["batch", 4, 8])


def test_strides_set_the_sizes_of_chunks(path):
    def forward(m, x):
        low = along_time(m.third, along_time(m.second, x, (2, 0)), (1, 0))
        spectrum = torch.stft(
            functional.pad(x[..., 0], (3, 0)),
            6,
            3,
            window=m.window,
            center=False,
            return_complex=True,
        )
        return (
            x + along_time(m.up, m.gru(low)[0])[:, :-2],
            along_time(nn.Upsample(scale_factor=2), low).repeat_interleave(3, 1),
            along_time(m.sparse, x[:, ::2]),
            along_time(nn.AvgPool1d(2, ceil_mode=True), x),
            functional.pad(x, (0, 0, 3, 0)).unfold(1, 4, 2).flatten(2),
            x.reshape(len(x), -1, 2 * WIDTH).cumsum(1),
            spectrum.abs().transpose(1, 2),
        )

    model = module_of(
        forward,
        second=conv(stride=2),
        third=conv(4, stride=3),
        gru=gru(),
        up=nn.ConvTranspose1d(WIDTH, WIDTH, 8, 6),
        sparse=nn.ConvTranspose1d(WIDTH, WIDTH, 2, 3, output_padding=1),
    )
    model.register_buffer("window", torch.hann_window(6))
    check(path, model, unit=6)
    stream = trtrnn.export.load(path).stateful()
    with pytest.raises(ValueError, match="'x' must be a multiple of 6, the model's stride, got 4"):
        stream.run({"x": clips(1, 4).numpy()})


def test_samples_may_be_cut_into_long_frames(path):
    def forward(m, x):
        return m.gru(functional.pad(x, (60, 0)).unfold(1, 100, 40))[0], x[:, 79::80]

    model = module_of(forward, gru=nn.GRU(100, WIDTH, batch_first=True))
    assert to_onnx(model, torch.randn(1, 1600), path, streaming=True).chunk_multiple == 80
    assert_streams(path, model, torch.randn(2, 480), [80, 240, 160])


def test_zipped_inputs_are_streamed_together(path):
    def forward(m, frames, dones):
        h, results = frames.new_zeros(frames.shape[1], WIDTH), []
        for x, done in zip(frames, dones):  # noqa: B905 (either may be the shorter)
            h = m.cell(x, (1 - done)[:, None] * h)
            results.append(h)
        return torch.stack(results)

    model, x, dones = (
        module_of(forward, cell=nn.GRUCell(WIDTH, WIDTH)),
        clips(9, 2),
        torch.rand(9, 2),
    )
    to_onnx(model, (x, dones), path, streaming=True)
    stream = trtrnn.export.load(path).stateful()
    chunks = zip(x.split([1, 5, 3]), dones.split([1, 5, 3]), strict=True)
    results = [stream.run({"frames": a.numpy(), "dones": b.numpy()})["output"] for a, b in chunks]
    assert_close(np.concatenate(results), model(x, dones).detach())


def test_a_recurrence_may_start_before_or_after_the_first_step(path):
    def forward(m, x):
        mean, means = x[:, 0], [x[:, 0]]
        for t in range(1, x.shape[1]):
            mean = 0.9 * mean + 0.1 * x[:, t]
            means.append(mean)
        prompted = torch.cat([m.prompt.expand(len(x), 2, WIDTH), x], 1)
        return (
            torch.stack(means, 1),
            m.gru(prompted)[0][:, 2:],
            m.gru(x, x[None, :, 0].tanh())[0],
            m.gru(along_time(m.unpadded, x))[1][0],
        )

    model = module_of(forward, gru=gru(), unpadded=conv(5))
    model.prompt = nn.Parameter(torch.randn(1, 2, WIDTH))
    check(path, model, finals=1)


def test_time_and_batch_may_share_axes_with_frequency(path):
    def forward(m, x):
        batch, steps, _ = x.shape
        y = m.spread(x).view(batch, steps, 3, WIDTH)
        y = m.across(y.flatten(0, 1))[0].view(batch, steps, 3, WIDTH)
        y = m.rows_first(y.transpose(1, 2).flatten(0, 1))[0].view(batch, 3, steps, WIDTH)
        y = m.rows_last(y.permute(2, 1, 0, 3).flatten(1, 2))[0].view(steps, 3, batch, WIDTH)
        return m.conv(y.permute(2, 3, 0, 1))[:, :, :-1].transpose(1, 2)

    model = module_of(
        forward,
        spread=nn.Linear(WIDTH, 3 * WIDTH),
        across=nn.GRU(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True),
        rows_first=gru(),
        rows_last=nn.GRU(WIDTH, WIDTH),
        conv=nn.Conv2d(WIDTH, 2, (2, 3), padding=1),
    )
    check(path, model)
    assert declared_shapes(path)["state_rows_last_h"] == [1, 3, "batch", WIDTH]


def test_positions_and_running_totals_go_on(path):
    def forward(m, x):
        steps = x.shape[1]
        mean = x.cumsum(1) / torch.arange(1, steps + 1)[:, None]
        coded = x + m.table[:steps] + m.bias.repeat(1, steps, 1)
        return mean, coded, x.logcumsumexp(1), torch.cumprod(1 + x / 9, dim=1)

    model = module_of(forward)
    model.table, model.bias = torch.randn(99, WIDTH), torch.randn(1, 1, WIDTH)
    check(path, model, rows=False)


def test_a_model_of_convolutions_alone_shows_its_time_axis(path):
    model = nn.Sequential(nn.ZeroPad2d((1, 1, 2, 0)), nn.Conv2d(2, 4, 3), nn.PixelShuffle(2))
    to_onnx(model, torch.randn(1, 2, 1, 7), path, streaming=True)
    assert declared_shapes(path)["input"] == ["batch", 2, "time", 7]
    assert_streams(path, model, torch.randn(3, 2, sum(LENGTHS), 7), LENGTHS, axis=2)


def test_the_user_chooses_between_axes_that_could_be_time(path):
    model, x = (
        nn.Sequential(nn.ZeroPad2d((1, 0, 2, 0)), nn.Conv2d(2, 3, (3, 2))),
        torch.randn(2, 2, 5, 7),
    )
    with pytest.warns(UserWarning, match="along axis 3 of 'input', though axis 2 .* could be time"):
        to_onnx(model, x, path, streaming=True)
    to_onnx(model, x, path, streaming=True, dynamic_shapes={"input": {0: "batch", 2: "time"}})
    assert_streams(path, model, x, [1, 3, 1], axis=2)
