"""Exporting trtrnn's own layers."""

import onnx
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import trtrnn
from tests.support.compare import assert_close
from tests.support.exporting import (
    SIZES,
    Function,
    assert_file_matches,
    custom_op_types,
    declared_shapes,
    run,
)
from trtrnn.export import to_onnx
from trtrnn.nn import QRNN


@pytest.mark.parametrize(
    "options",
    [{"zoneout": 0.2}, {"window": 2}, {"window": 2, "bidirectional": True, "batch_first": True}],
    ids=str,
)
def test_a_qrnn_takes_its_state_and_lengths_at_run_time(tmp_path, options):
    model, path = QRNN(5, 4, 2, **options).eval(), tmp_path / "qrnn.onnx"

    def example(steps, batch):
        x = torch.randn((batch, steps, 5) if model.batch_first else (steps, batch, 5))
        return x, tree_map(torch.randn_like, model(x)[1]), torch.randint(steps + 1, (batch,))

    to_onnx(model, example(1, 1), path)
    # With two directions, each has its own windows, and so its own product.
    assert custom_op_types(path) == ["QrnnRecurrence" if model.bidirectional else "QrnnLayer"] * 2
    assert_file_matches(path, model, [example(*size) for size in SIZES])

    x, state, _ = example(3, 2)
    clamped = [(x, state, torch.tensor([-4, 9]))]
    assert_file_matches(path, lambda *_: model(x, state, [0, 3]), clamped)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 3}),
        ("LSTM", {"batch_first": True, "bias": False}),
        ("GRU", {"num_layers": 2, "linear_before_reset": False}),
        ("RNN", {"bidirectional": True, "nonlinearity": "identity"}),
    ],
    ids=str,
)
def test_a_dense_layer_takes_any_length_with_its_state_and_lengths(tmp_path, name, options):
    model, path = getattr(trtrnn.nn, name)(5, 4, **options), tmp_path / "dense.onnx"

    def example(steps, batch):
        x = torch.randn((batch, steps, 5) if model.batch_first else (steps, batch, 5))
        return x, tree_map(torch.randn_like, model(x)[1]), torch.randint(steps + 1, (batch,))

    to_onnx(model, example(5, 1), path)
    assert len(custom_op_types(path)) == model.num_layers
    assert_file_matches(path, model, [example(*size) for size in SIZES])

    x, state, _ = example(3, 2)
    clamped = [(x, state, torch.tensor([-4, 9]))]
    assert_file_matches(path, lambda *_: model(x, state, [0, 3]), clamped)

    bounds = zip(*(tree_leaves(example(*size)) for size in [(1, 1), (8, 2), (64, 4)]), strict=True)
    shapes = {
        name: [t.shape for t in tensors]
        for name, tensors in zip(declared_shapes(path), bounds, strict=False)
    }
    engine = trtrnn.export.build_engine(path, tmp_path / "dense.engine", shapes=shapes)
    assert len(engine.plugin_layers) == model.num_layers


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_weights_packed_once_serve_every_shape_on_any_pool(tmp_path, threads):
    model, path = trtrnn.nn.LSTM(8, 200), tmp_path / "lstm.onnx"
    to_onnx(model, torch.randn(2, 2, 8), path)
    runner = trtrnn.export.load(path, threads=threads)
    for size in [(0, 1), (1, 1), (50, 1), (9, 40)]:
        x = torch.randn(*size, 8)
        assert_close(run(runner, x)[0], model(x)[0])


def test_computing_with_a_16_bit_layers_state_needs_a_cast(tmp_path):
    class Classifier(torch.nn.Module):
        def __init__(self, casts):
            super().__init__()
            self.gru, self.head, self.casts = trtrnn.nn.GRU(4, 4), torch.nn.Linear(4, 2), casts

        def forward(self, x):
            h = self.gru(x)[1][-1]
            return self.head(h.to(x.dtype) if self.casts else h)

    x, path = torch.randn(5, 3, 4).half(), tmp_path / "model.onnx"
    with pytest.raises(TypeError, match=r"final state is float32: add \.to\(x\.dtype\)"):
        to_onnx(Classifier(casts=False).half(), x, path)
    assert not path.exists()
    to_onnx(model := Classifier(casts=True).half(), x, path)
    assert_file_matches(path, model, [(x,)], 5e-3)


def test_constant_repeats_are_the_custom_node(tmp_path):
    model, path = trtrnn.nn.Tile((2, 1, 3)), tmp_path / "tile.onnx"
    to_onnx(model, torch.randn(4, 5), path)
    assert custom_op_types(path) == ["TileCopies"]
    assert_file_matches(path, model, [(torch.randn(7, 2),)])


def test_repeats_that_follow_a_dynamic_size_are_the_standard_node(tmp_path):
    model = Function(lambda summary, x: x + trtrnn.ops.tile(summary, (x.shape[0], 1, 1)))
    path = tmp_path / "tile.onnx"
    to_onnx(model, (torch.randn(2, 3), torch.randn(4, 2, 3)), path)
    assert custom_op_types(path) == []
    assert "Tile" in [node.op_type for node in onnx.load(path).graph.node]
    assert_file_matches(path, model, [(torch.randn(2, 3), torch.randn(9, 2, 3))])
