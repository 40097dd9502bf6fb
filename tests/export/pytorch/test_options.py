"""The `precision` and `standard` options of `to_onnx`."""

import onnx
import pytest
import torch
from onnx import TensorProto
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import trtrnn
from tests.support.exporting import assert_file_matches, custom_op_types, module_of
from trtrnn.export import to_onnx


def streaming(m, tokens, hx):
    y, hx = m.lstm(m.embed(tokens), hx)
    return m.head(m.norm(m.sru(y)[0])), hx


def streaming_model():
    return module_of(
        streaming,
        embed=nn.Embedding(9, 32),
        lstm=nn.LSTM(32, 32, 2),
        sru=trtrnn.nn.SRU(32, 32, 1),
        norm=nn.LayerNorm(32),
        head=nn.Linear(32, 9),
    ).eval()


def streaming_example(steps, batch):
    return torch.randint(9, (steps, batch)), tuple(torch.randn(2, batch, 32) for _ in "hc")


@pytest.mark.parametrize(
    ("precision", "narrow"), [("fp16", TensorProto.FLOAT16), ("bf16", TensorProto.BFLOAT16)]
)
def test_16_bits_narrow_the_weights_and_keep_the_ports(path, precision, narrow):
    model = streaming_model()
    to_onnx(model, streaming_example(5, 2), path, precision=precision)
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    ports = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    assert ports == [TensorProto.INT64] + [TensorProto.FLOAT] * 5
    assert {w.data_type for w in graph.initializer if len(w.dims) == 2 and w.dims[0] > 2} == {
        narrow
    }
    assert custom_op_types(path) == ["LstmRecurrence"] * 2 + ["SruRecurrence"]
    if precision == "fp16":
        assert_file_matches(path, model, [streaming_example(40, 3)], 1e-2)
    shapes = {"time": (1, 8, 64), "batch": (1, 2, 4)}
    summary = trtrnn.export.build_engine(path, path.with_suffix(".engine"), shapes=shapes)
    assert len(summary.plugin_layers) == 3


def test_precision_refuses_what_it_cannot_hold(path):
    model, x = nn.GRU(4, 3), torch.randn(5, 2, 4)
    with pytest.raises(ValueError, match=r"precision must be one of .* got 'int8'"):
        to_onnx(model, x, path, precision="int8")
    with torch.no_grad():
        model.weight_hh_l0[0, 0] = 1e5
    with pytest.raises(ValueError, match=r"weight_hh_l0' reaches 1e\+05, beyond .* float16"):
        to_onnx(model, x, path, precision="fp16", verify=False)
    assert not path.exists()


def op_types(graph):
    return [
        kind
        for node in graph.node
        for kind in (node.op_type, *(k for a in node.attribute for k in op_types(a.g)))
    ]


def assert_standard(path, recurrences):
    model = onnx.load(path)
    assert ([opset.domain for opset in model.opset_import], list(model.functions)) == ([""], [])
    assert [k for k in op_types(model.graph) if k in ("LSTM", "GRU", "RNN", "Scan")] == recurrences


def test_standard_writes_the_stock_operators(path):
    def forward(m, x, lengths, h):
        y, (_, c) = m.lstm(pack_padded_sequence(x, lengths, enforce_sorted=False))
        y, h = m.gru(y, h)
        return m.rnn(pad_packed_sequence(y)[0])[0], m.cell(c[0]), h

    def example(steps, *lengths):
        batch = len(lengths)
        return torch.randn(steps, batch, 4), torch.tensor(lengths), torch.randn(2, batch, 5)

    model = module_of(
        forward,
        lstm=nn.LSTM(4, 3, bidirectional=True),
        gru=nn.GRU(6, 5, 2),
        rnn=nn.RNN(5, 2, nonlinearity="relu", bias=False),
        cell=nn.GRUCell(3, 2),
    )
    to_onnx(model, example(5, 5, 2), path, standard=True)
    assert_standard(path, ["LSTM", "GRU", "GRU", "RNN", "GRU"])
    assert_file_matches(path, model, [example(1, 1), example(12, 3, 11, 7)])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_standard_writes_a_scan_where_no_stock_operator_fits(path, precision):
    model = module_of(
        lambda m, x: m.gru(m.qrnn(m.sru(m.lstm(x)[0])[0])[0])[0],
        lstm=nn.LSTM(4, 5, proj_size=3),
        sru=trtrnn.nn.SRU(3, 4, 1, bidirectional=True),
        qrnn=trtrnn.nn.QRNN(8, 3, window=2),
        gru=nn.GRU(3, 3),
    ).eval()
    to_onnx(model, torch.randn(5, 2, 4), path, standard=True, precision=precision)
    assert_standard(path, ["Scan"] * 4 + ["GRU"])
    tolerance = 1e-2 if precision == "fp16" else None
    assert_file_matches(path, model, [(torch.randn(11, 3, 4),)], tolerance)
