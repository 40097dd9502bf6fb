"""Models that read a line of text from an image. Time is the image's width."""

import torch

from tests.models.recipe import amplified, recipe, skip_init, unsorted_lengths

FIELD = "OCR"


@recipe(FIELD, "easyocr")
def easyocr():
    """The second generation's `Model`: adaptive pooling, then `squeeze`."""
    skip_init("easyocr")
    from easyocr.model.vgg_model import Model

    model = amplified(Model(1, 32, 16, 20))
    return model, lambda time, batch: (torch.rand(batch, 1, 64, 4 * time), None)


@recipe(FIELD, "cnocr")
def cnocr():
    """`OcrModel` with a GRU, without its decoder to strings: divides the lengths, and branches on
    their values."""
    skip_init("cnocr")
    from cnocr.models.ocr_model import OcrModel

    model = OcrModel.from_name("densenet_lite_114-gru", list("abcdefghij"))
    model.postprocessor = None
    return model, lambda time, batch: (
        torch.rand(batch, 1, 32, 8 * time),
        8 * unsorted_lengths(time, batch),
    )


@recipe(FIELD, "kraken")
def kraken():
    """A VGSL network's layers: carry the lengths along, and check their values."""
    skip_init("kraken.lib.vgsl")
    from kraken.lib.vgsl import layers

    model = layers.MultiParamSequential(
        layers.ActConv2D(1, 4, (3, 3), (1, 1), "r"),
        layers.MaxPool((2, 2), (2, 2)),
        layers.Reshape(2, 1, -1, 2, 1),
        layers.TransposedSummarizingRNN(32, 12, "b", transpose=False, summarize=False),
        layers.LinSoftmax(24, 20),
    )
    return model, lambda time, batch: (
        torch.rand(batch, 1, 16, 2 * time),
        2 * unsorted_lengths(time, batch),
    )
