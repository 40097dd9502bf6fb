"""Exporting models that pack their batches, with lengths in every form that PyTorch takes."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from tests.support.exporting import assert_file_matches, custom_op_types, declared_shapes, module_of
from trtrnn.export import to_onnx

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def tagger(m, tokens, lengths):
    packed = pack_padded_sequence(m.embed(tokens), lengths.cpu(), True, enforce_sorted=False)
    packed, (h, _) = m.lstm(packed)
    packed = PackedSequence(packed.data.relu(), *packed[1:])
    y, lengths = pad_packed_sequence(m.gru(packed)[0], batch_first=True, padding_value=-1)
    return y, y.sum(1) / lengths[:, None], h


def test_packing_takes_lengths_at_run_time(path):
    model = module_of(
        tagger, embed=nn.Embedding(9, 4), lstm=nn.LSTM(4, 3, bidirectional=True), gru=nn.GRU(6, 2)
    )
    to_onnx(model, (torch.randint(9, (2, 5)), torch.tensor([5, 3])), path)
    shapes = declared_shapes(path)
    assert (shapes["tokens"], shapes["lengths"]) == (["batch", "time"], ["batch"])
    examples = [(torch.randint(9, (3, 8)), torch.tensor(n)) for n in ([2, 8, 5], [1, 4, 2])]
    assert_file_matches(path, model, examples)


def test_total_length_keeps_the_inputs_length(path):
    def forward(m, x, lengths):
        packed, _ = m.rnn(pack_padded_sequence(x, lengths))
        return pad_packed_sequence(packed, total_length=x.shape[0])[0]

    model = module_of(forward, rnn=nn.RNN(4, 3))
    to_onnx(model, (torch.randn(1, 1, 4), torch.tensor([1])), path)
    assert declared_shapes(path)["output"] == ["time", "batch", 3]
    assert_file_matches(path, model, [(torch.randn(9, 3, 4), torch.tensor([6, 6, 2]))])


def test_reading_batch_sizes_is_refused_and_torchs_packing_is_restored(path):
    model = module_of(lambda m, x, n: pack_padded_sequence(x, n).batch_sizes[0] * x)
    example = (torch.ones(3, 2, 1), torch.tensor([3, 1]))
    with pytest.raises(ValueError, match="batch_sizes cannot be exported"):
        to_onnx(model, example, path)
    assert pack_padded_sequence(*example).batch_sizes.tolist() == [2, 1, 1]


def batch_of(*lengths):
    return torch.randn(len(lengths), max(lengths) + 1, 4), torch.tensor(lengths)


def run_packed(m, x, lengths, **options):
    packed = pack_padded_sequence(x, lengths, True, **options)
    return pad_packed_sequence(m.gru(packed)[0], True)[0]


def every_form(m, x, lengths):
    assert lengths.min() > 0
    forms = lengths.tolist(), lengths.cpu().numpy() * 1, list(lengths), [int(n) for n in lengths]
    x = x[:, : max(forms[0])] + x[:, : int(lengths.max())]
    halved = run_packed(m, x[:, ::2], torch.ceil(lengths / 2), enforce_sorted=False)
    descending, order = lengths.sort(descending=True)
    by_hand = run_packed(m, x[order], descending.tolist())[order.argsort()]
    return halved, by_hand, *(run_packed(m, x, form, enforce_sorted=False) for form in forms)


def test_lengths_may_become_floats_a_list_or_an_array_and_be_sorted_by_hand(path):
    model = module_of(every_form, gru=nn.GRU(4, 3, bidirectional=True))
    to_onnx(model, batch_of(3, 5), path)
    assert declared_shapes(path)["lengths"] == ["batch"]
    assert_file_matches(path, model, [batch_of(2, 11, 7), batch_of(1)])


@pytest.mark.parametrize("form", [list, np.array])
def test_lengths_that_are_passed_as_a_list_or_an_array_become_an_input(path, form):
    model = module_of(lambda m, x, lengths: run_packed(m, x, lengths), gru=nn.GRU(4, 3))
    to_onnx(model, (torch.randn(2, 6, 4), form([5, 3])), path)
    assert declared_shapes(path)["lengths"] == ["batch"]
    assert_file_matches(path, model, [batch_of(9, 7, 2)])


@pytest.mark.parametrize(
    ("form", "convert"),
    [
        (list, lambda n: torch.LongTensor(n)),
        (list, lambda n: torch.tensor(np.array(n))),
        (np.array, lambda n: torch.from_numpy(np.maximum((n + 1) // 2, 1))),
    ],
)
def test_lengths_become_an_input_however_the_model_converts_them(path, form, convert):
    def forward(m, x, lengths):
        return run_packed(m, x, convert(lengths), enforce_sorted=False)

    model = module_of(forward, gru=nn.GRU(4, 3))
    to_onnx(model, (torch.randn(2, 6, 4), form([5, 3])), path)
    assert_file_matches(path, lambda x, n: model(x, form(n.tolist())), [batch_of(7, 9, 2)])


def test_a_list_of_options_stays_a_constant_though_it_has_the_batchs_size(path):
    def forward(m, x, lengths, widths):
        return run_packed(m, x, lengths).split(widths, -1)

    to_onnx(module_of(forward, gru=nn.GRU(4, 3)), (*batch_of(5, 3), [2, 1]), path)
    assert "widths" not in declared_shapes(path)


def test_a_test_of_the_padded_length_has_total_length_as_its_way_out(path):
    def forward(m, x, lengths):
        y = run_packed(m, x, lengths)
        return y if y.shape[1] == x.shape[1] else torch.cat([y, 0 * x[:, y.shape[1] :, :3]], 1)

    with pytest.raises(ValueError, match=r"test_packing.py:\d+.* total_length"):
        to_onnx(module_of(forward, gru=nn.GRU(4, 3)), batch_of(5, 3), path)


def test_a_loop_over_the_rows_fixes_the_batch_alone(path):
    def forward(m, x, lengths):
        y = run_packed(m, x, [int(n) for n in lengths], enforce_sorted=False)
        return torch.stack([y[row].sum(0) / n for row, n in enumerate(lengths)])

    model = module_of(forward, gru=nn.GRU(4, 3))
    with pytest.warns(UserWarning, match=r"batch became fixed at 2 .*test_packing.py:\d+"):
        to_onnx(model, batch_of(3, 5), path)
    assert_file_matches(path, model, [batch_of(11, 7)])


def test_a_subclass_that_packs_in_its_own_forward_gets_the_kernels(path):
    class Packing(nn.GRU):
        def forward(self, x, lengths):
            return super().forward(pack_padded_sequence(x, lengths, True))[1]

    to_onnx(model := Packing(4, 3), batch_of(5, 3), path)
    assert custom_op_types(path) == ["GruLayer"]
    assert_file_matches(path, model, [batch_of(11, 7, 2)])


def test_a_norm_may_work_on_packed_data(path):
    def forward(m, x, lengths):
        packed = pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        packed = m.gru(packed._replace(data=m.norm(packed.data)))[0]
        packed.data.mul_(2)
        return pad_packed_sequence(packed, True, total_length=lengths.max() + 1)[0]

    model = module_of(forward, gru=nn.GRU(4, 3), norm=nn.BatchNorm1d(4))
    model(*batch_of(4, 9))
    to_onnx(model, batch_of(3, 5), path)
    assert_file_matches(path, model.eval(), [batch_of(2, 11, 7)])


def test_torchs_packing_is_left_alone_for_a_model_that_does_not_pack(path):
    original, seen = rnn.pack_padded_sequence.__code__, []

    def forward(m, x):
        seen.append(rnn.pack_padded_sequence.__code__)
        return x + 1

    to_onnx(module_of(forward), torch.randn(3), path, verify=False)
    assert set(seen) == {original}
