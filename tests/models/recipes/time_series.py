"""Models that forecast or classify time series."""

import torch

from tests.models.recipe import recipe, skip_init, unsorted_lengths

FIELD = "time series"


@recipe(FIELD, "pytorch-forecasting")
def forecasting_lstm():
    """The `LSTM` of its DeepAR and TFT: a subclass of torch's that branches on the lengths'
    values."""
    skip_init("pytorch_forecasting", "pytorch_forecasting.models", "pytorch_forecasting.models.nn")
    from pytorch_forecasting.models.nn.rnn import LSTM

    return LSTM(10, 16, 2, batch_first=True), lambda time, batch: (
        torch.randn(batch, time, 10),
        None,
        unsorted_lengths(time, batch),
        False,
    )


@recipe(FIELD, "tsai")
def mlstm_fcn():
    """`MLSTM_FCN`: an LSTM beside convolutions, with adaptive pooling over time."""
    from tsai.models.RNN_FCN import MLSTM_FCN

    model = MLSTM_FCN(6, 4, hidden_size=16, shuffle=False, conv_layers=[32, 32, 16])
    return model, lambda time, batch: (torch.randn(batch, 6, time),)


@recipe(FIELD, "gluonts")
def tft_encoder():
    """`TemporalFusionEncoder`: one LSTM hands its state to another, over a second time axis."""
    skip_init("gluonts.torch", "gluonts.torch.model", "gluonts.torch.model.tft")
    from gluonts.torch.model.tft.layers import TemporalFusionEncoder

    return TemporalFusionEncoder(10, 16), lambda time, batch: (
        torch.randn(batch, time, 10),
        torch.randn(batch, time // 4 + 1, 10),
        [torch.randn(1, batch, 16), torch.randn(1, batch, 16)],
    )
