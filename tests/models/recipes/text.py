"""Models of text."""

import torch

from tests.models.recipe import descending_lengths, mask_of, recipe, skip_init, unsorted_lengths

FIELD = "text"


@recipe(FIELD, "stanza")
def stanza_highway():
    """The tagger's `HighwayLSTM`: computes on packed data, and makes its own `PackedSequence`."""
    skip_init("stanza")
    from stanza.models.common.hlstm import HighwayLSTM

    model = HighwayLSTM(
        10, 12, 2, batch_first=True, bidirectional=True, highway_func=torch.tanh, pad=True
    )
    return model, lambda time, batch: (
        torch.randn(batch, time, 10),
        descending_lengths(time, batch),
    )


@recipe(FIELD, "stanza")
def stanza_mwt():
    """`CharacterClassifier`: counts a mask into a list of lengths."""
    skip_init("stanza")
    from stanza.models.mwt.character_classifier import CharacterClassifier

    sizes = {"vocab_size": 30, "emb_dim": 10, "hidden_dim": 16, "num_layers": 1, "dropout": 0.0}
    return CharacterClassifier(sizes), lambda time, batch: (
        torch.randint(4, 30, (batch, time)),
        ~mask_of(descending_lengths(time, batch)),
    )


@recipe(FIELD, "supar")
def supar_char_lstm():
    """`CharLSTM`: a boolean index, `tolist`, `unbind` and `masked_scatter_`. Time counts words."""
    skip_init("supar", "supar.modules")
    from supar.modules.lstm import CharLSTM

    def arguments(time, batch):
        letters = torch.randint(1, 7, (batch, time)) * mask_of(unsorted_lengths(time, batch))
        return (torch.randint(1, 30, (batch, time, 6)) * (torch.arange(6) < letters[..., None]),)

    return CharLSTM(30, 10, 16), arguments


@recipe(FIELD, "allennlp-light")
def allennlp_encoder():
    """`LstmSeq2SeqEncoder`: sorts by hand, drops empty rows, and pads again."""
    skip_init("tango", "allennlp_light", "allennlp_light.modules")
    skip_init("allennlp_light.modules.seq2seq_encoders")
    from allennlp_light.modules.seq2seq_encoders.pytorch_seq2seq_wrapper import LstmSeq2SeqEncoder

    return LstmSeq2SeqEncoder(10, 12, bidirectional=True), lambda time, batch: (
        torch.randn(batch, time, 10),
        mask_of(unsorted_lengths(time, batch)),
    )


@recipe(FIELD, "fastai")
def ulmfit():
    """The `AWD_LSTM` classifier, on one chunk: dropped weights, a cached state, and a slice by a
    value."""
    from fastai.text.models import AWD_LSTM, get_text_classifier

    config = {"emb_sz": 12, "n_hid": 16, "n_layers": 2}
    model = get_text_classifier(AWD_LSTM, 30, 4, seq_len=1440, config=config)
    return model, lambda time, batch: (torch.randint(2, 30, (batch, time)),)


@recipe(FIELD, "minGRU-pytorch")
def min_gru():
    """`minLM`: scans with `logcumsumexp`, and has another branch for one step."""
    from minGRU_pytorch.minLM import minLM

    model = minLM(num_tokens=30, dim=16, depth=2)
    return model, lambda time, batch: (torch.randint(30, (batch, time)),)
