"""Exporting the operators and idioms that PyTorch's own translation gets wrong or refuses."""

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import trtrnn
from tests.support.exporting import Function, assert_file_matches, declared_shapes, module_of
from trtrnn.export import to_onnx

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RANGES = {"time": (1, 8, 64), "batch": (1, 2, 4)}


def test_logcumsumexp_is_right_on_a_long_sequence(path):
    def min_gru(x):
        decay = torch.cumsum(-functional.softplus(x), 1)
        scan = (decay + torch.logcumsumexp(functional.logsigmoid(x) - decay, 1)).exp()
        return scan, x.masked_fill(x < 0, -torch.inf).logcumsumexp(-2)

    to_onnx(model := Function(min_gru), torch.randn(2, 9, 4), path)
    assert_file_matches(path, model, [(torch.randn(3, n, 4),) for n in (1, 2, 400)], 1e-4)


def test_cumprod_takes_any_length_and_sign(path):
    def products(x):
        return (x.sign() + x / 50).cumprod(1), torch.cumprod(x > -2, -2), x.clamp(0, 1).cumprod(0)

    to_onnx(model := Function(products), torch.randn(2, 9, 4), path)
    assert_file_matches(path, model, [(torch.randn(3, n, 4),) for n in (1, 2, 400)], 1e-4)


def test_an_epsilon_keeps_silence_finite(path):
    model = Function(lambda x: (x / (x.abs() + 1e-8), (1e-12 + x * x).log(), (x - 1e-9).sign()))
    to_onnx(model, torch.randn(2, 9), path)
    assert_file_matches(path, model, [(torch.zeros(3, 4),)])


def test_max_pool1d_takes_any_length(path):
    pools = nn.Sequential(nn.MaxPool1d(3, 2, 1, ceil_mode=True), nn.MaxPool1d([2], dilation=2))
    assert to_onnx(pools, torch.randn(2, 3, 20), path).route == "torch.export"
    assert_file_matches(path, pools, [(torch.randn(3, 3, n),) for n in (9, 42)])


def test_an_image_may_be_squeezed_and_pooled_to_a_line(path):
    def forward(m, image):
        x = m.conv(image)
        line = functional.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), (None, 1)).squeeze(3)
        y = m.gru(line + m.tall(image).squeeze(2).transpose(1, 2))[0].transpose(1, 2)
        pools = functional.adaptive_avg_pool1d, functional.adaptive_max_pool1d
        return [pool(y, size).squeeze(-1) for pool in pools for size in (1, 3)]

    model = module_of(
        forward,
        conv=nn.Conv2d(1, 4, (3, 1)),
        tall=nn.Conv2d(1, 4, (7, 1)),
        gru=nn.GRU(4, 3, batch_first=True),
    )
    to_onnx(model, torch.randn(2, 1, 7, 9), path)
    assert declared_shapes(path)["image"] == ["batch", 1, 7, "time"]
    assert_file_matches(path, model, [(torch.randn(3, 1, 7, n),) for n in (2, 14)])


def test_squeeze_without_an_axis_keeps_the_batch(path):
    model = module_of(lambda m, x: m.gru(x)[1].squeeze(), gru=nn.GRU(4, 3))
    with pytest.warns(UserWarning, match="squeezes axis 1 of 'x'.* The file keeps that axis"):
        to_onnx(model, torch.randn(5, 1, 4), path)
    assert declared_shapes(path)["output"] == ["batch", 3]
    assert_file_matches(path, model, [(torch.randn(7, 4, 4),)])


def test_a_step_that_squeezes_its_time_keeps_the_models_shape(path):
    model = module_of(lambda m, x: m.gru(x)[0].squeeze(0), gru=nn.GRU(4, 3))
    with pytest.warns(UserWarning, match="time is fixed at 1"):
        to_onnx(model, torch.randn(1, 1, 4), path)
    assert_file_matches(path, model, [(torch.randn(1, n, 4),) for n in (1, 4)])


def test_a_spectrum_may_be_masked_and_inverted(path):
    def forward(m, audio):
        options = {"n_fft": 16, "hop_length": 4, "win_length": 12, "window": torch.hann_window(12)}
        spectrum = torch.stft(audio, **options, return_complex=True)
        mask = m.gru(spectrum.abs().transpose(1, 2))[0].transpose(1, 2)
        polar = mask * torch.exp(1j * spectrum.angle()) + (mask + 1j * mask)
        return (
            torch.istft(spectrum * mask, **options),
            torch.istft(polar, **options, normalized=True, length=audio.shape[1]),
        )

    model = module_of(forward, gru=nn.GRU(9, 9, batch_first=True))
    to_onnx(model, torch.randn(2, 36), path)
    assert_file_matches(path, model, [(torch.randn(3, n),) for n in (9, 123)], 1e-4)


def test_assigning_through_a_mask_needs_no_nonzero(path):
    def forward(m, x):
        y = m.gru(x)[0] * 1
        y[y > 0.3] = 1
        y[x[..., 0] > 1] = torch.arange(3.0)
        y[:, x[0, :, 1] > 0] = -2.0
        y[1:][..., x[0, 0, :3] > 0] = x.mean()
        y[0, :, 1:] = 5
        return y

    to_onnx(model := module_of(forward, gru=nn.GRU(4, 3)), torch.randn(5, 2, 4), path)
    assert_file_matches(path, model, [(torch.randn(n, 4, 4),) for n in (2, 30)])
    assert "NonZero" not in {node.op_type for node in onnx.load(path).graph.node}


def test_splitting_needs_no_sequence_operators(path):
    def forward(m, x, state, pair):
        first, second = state.unbind(0)
        h, c = pair.chunk(2, -1)
        y = m.gru(x, (first + second + h * c)[None])[0]
        return *y.split(2, -1), *y.split([1, y.shape[0] - 1]), *torch.cat([y, -y]).chunk(2)

    def example(steps, batch):
        return torch.randn(steps, batch, 4), torch.randn(2, batch, 3), torch.randn(batch, 6)

    to_onnx(model := module_of(forward, gru=nn.GRU(4, 3)), example(5, 2), path)
    assert not [node for node in onnx.load(path).graph.node if "Sequence" in node.op_type]
    assert_file_matches(path, model, [example(8, 3)])
    assert trtrnn.export.build_engine(
        path, path.with_suffix(".engine"), shapes=RANGES
    ).plugin_layers


def test_clamp_takes_bounds_of_mixed_types(path):
    def clamps(x, n):
        return (
            x.clamp(0, 0.5),
            n.clamp(1, 2.5),
            n.clamp(min=0.5, max=x.shape[0]),
            torch.clip(x, x.mean(), 1),
            x.clone().clamp_(-1, 1e-3),
            functional.hardtanh(x, 0, 0.5),
        )

    to_onnx(model := Function(clamps), (torch.randn(5), torch.arange(5)), path)
    assert_file_matches(path, model, [(torch.randn(7), torch.arange(7) * 2)])


def test_len_int_data_and_ratios_of_sizes_stay_dynamic(path):
    def forward(m, x):
        h = torch.ones(1, len(x), 3)
        return m.gru(x.data, h)[0][:, : int(x.shape[1] / 2) + 1] * (float(len(x[0])) / x.shape[0])

    model, code = module_of(forward, gru=nn.GRU(4, 3, batch_first=True)), forward.__code__
    assert to_onnx(model, torch.randn(2, 5, 4), path).route == "torch.export"
    assert forward.__code__ is code
    assert_file_matches(path, model, [(torch.randn(3, 7, 4),)])


def test_complex_numbers_may_be_padded_and_filtered(path):
    def deep_filter(pairs, weights):
        spectrum = functional.pad(torch.view_as_complex(pairs), (1, 0))
        taps = torch.view_as_complex(weights)
        return torch.view_as_real(torch.einsum("tn,n->t", spectrum.unfold(0, 2, 1), taps))

    to_onnx(model := Function(deep_filter), (torch.randn(5, 2), torch.randn(2, 2)), path)
    assert_file_matches(path, model, [(torch.randn(9, 2), torch.randn(2, 2))])


def test_caches_may_be_sliced_and_joined_again(path):
    def forward(m, x, cache, states):
        padded = torch.cat([cache[:, :, 1:], x], 2)
        cache[:, :, :2] = cache[:, :, 1:].clone()
        y, h = m.gru(m.conv(padded).transpose(1, 2), states[:1].contiguous())
        return y, torch.cat([cache, x], 2)[:, :, -3:], torch.cat([h, states[1:]])

    def example(steps, batch):
        return torch.randn(batch, 4, steps), torch.randn(batch, 4, 3), torch.randn(2, batch, 3)

    model = module_of(forward, conv=nn.Conv1d(4, 4, 3), gru=nn.GRU(4, 3, batch_first=True))
    to_onnx(model, example(1, 1), path)
    assert_file_matches(
        path, lambda x, c, h: model(x, c.clone(), h), [example(1, 1), example(6, 3)]
    )
    assert trtrnn.export.build_engine(
        path, path.with_suffix(".engine"), shapes=RANGES
    ).plugin_layers


def test_layers_export_under_cond(path):
    def forward(m, x, on):
        return torch.cond(on, lambda x: m.gru(x)[0].contiguous(), lambda x: x.clone(), (x,))

    to_onnx(
        model := module_of(forward, gru=nn.GRU(4, 4)),
        (torch.randn(5, 2, 4), torch.tensor(False)),
        path,
    )
    assert {f.name for f in onnx.load(path).functions} == {"GruRecurrence", "GruLayer"}
    examples = [(torch.randn(7, 3, 4), torch.tensor(on)) for on in (True, False)]
    assert_file_matches(path, lambda x, on: model.gru(x)[0] if on else x, examples)
