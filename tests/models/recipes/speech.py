"""Models of speech and music."""

import torch

from tests.models.recipe import (
    SITE,
    amplified,
    descending_lengths,
    recipe,
    skip_init,
    unsorted_lengths,
)

FIELD = "speech"


@recipe(FIELD, "torchaudio")
def deepspeech():
    """`DeepSpeech`: squeezes a channel, and clips its activations."""
    from torchaudio.models.deepspeech import DeepSpeech

    return DeepSpeech(20, 32, 12), lambda time, batch: (torch.randn(batch, 1, time, 20),)


@recipe(FIELD, "torchaudio")
def wavernn():
    """`WaveRNN`: two inputs whose lengths are tied, and a minimum length."""
    from torchaudio.models.wavernn import WaveRNN

    model = WaveRNN([2, 2], 16, 4, 1, n_rnn=24, n_fc=24, n_freq=10, n_hidden=16, n_output=16)
    return model, lambda time, batch: (
        torch.randn(batch, 1, 4 * (time - 4)),
        torch.randn(batch, 1, 10, time),
    )


@recipe(FIELD, "torchaudio")
def rnnt_predictor():
    """The RNN-T's `_Predictor` in decoding: loops its cell over one step, with nested states."""
    from torchaudio.models.rnnt import _Predictor

    return _Predictor(30, 16, 12, 2, 24, lstm_layer_norm=True), lambda time, batch: (
        torch.randint(30, (batch, 1)),
        torch.ones(batch, dtype=torch.int64),
        [[torch.randn(batch, 24), torch.randn(batch, 24)] for _ in range(2)],
    )


@recipe(FIELD, "speechbrain")
def speechbrain_lstm():
    """`nnet.RNN.LSTM`: packs by float lengths, which are fractions of the longest."""
    from speechbrain.nnet.RNN import LSTM

    return LSTM(16, input_size=10, num_layers=2, bidirectional=True), lambda time, batch: (
        torch.randn(batch, time, 10),
        None,
        unsorted_lengths(time, batch) / time,
    )


@recipe(FIELD, "speechbrain")
def dprnn():
    """`Dual_Path_Model` with LSTMs: pads to whole chunks, with branches on the remainder."""
    from speechbrain.lobes.models.dual_path import Dual_Path_Model, SBRNNBlock

    model = Dual_Path_Model(12, 16, SBRNNBlock(16, 8, 1), SBRNNBlock(16, 8, 1), K=8)
    return model, lambda time, batch: (torch.randn(batch, 12, time),)


@recipe(FIELD, "speechbrain")
def tacotron2_encoder():
    """Tacotron 2's `Encoder`: packs by lengths that it has turned into a NumPy array."""
    from speechbrain.lobes.models.Tacotron2 import Encoder

    return Encoder(encoder_embedding_dim=16), lambda time, batch: (
        torch.randn(batch, 16, time),
        descending_lengths(time, batch),
    )


@recipe(FIELD, "deepfilternet")
def deepfilternet():
    """DeepFilterNet3 with its post-filter: complex numbers as a last axis of 2, and `clamp` between
    a float and an int."""
    skip_init("df")
    from df.config import config
    from df.deepfilternet3 import init_model

    config.use_defaults(allow_reload=True)
    settings = {"conv_ch": 8, "emb_hidden_dim": 16, "df_hidden_dim": 16, "mask_pf": True}
    for name, value in settings.items():
        config.set(name, value, type(value), "deepfilternet")
    return amplified(init_model()), lambda time, batch: (
        torch.randn(batch, 1, time, 481, 2),
        torch.randn(batch, 1, time, 32),
        torch.randn(batch, 1, time, 96, 2),
    )


@recipe(FIELD, "openunmix")
def open_unmix():
    """`OpenUnmix`: reads its sizes from `x.data`, and works in place."""
    from openunmix.model import OpenUnmix

    model = OpenUnmix(nb_bins=33, hidden_size=16, max_bin=25)
    return model, lambda time, batch: (torch.rand(batch, 2, 33, time),)


@recipe(FIELD, "demucs")
def hybrid_demucs():
    """`HDemucs`: `stft`, complex numbers and `istft`. Its LSTMs take 200 frames at a time, so the
    longest input here has 168."""
    from demucs.hdemucs import HDemucs

    model = HDemucs(
        ["voice", "rest"], channels=16, nfft=64, depth=3, norm_starts=2, dconv_lstm=2,
        dconv_attn=2, dconv_depth=1, dconv_init=1.0,
    )  # fmt: skip
    return amplified(model), lambda time, batch: (torch.randn(batch, 2, 5 * time + 370),)


@recipe(FIELD, "silero-vad")
def silero_vad():
    """The 16 kHz network, with its trained weights: TorchScript, one frame and a stacked state."""
    model = torch.jit.load(SITE / "silero_vad/data/silero_vad.jit")._model
    return model, lambda time, batch: (torch.randn(batch, 576) / 8, torch.rand(2, batch, 128))
