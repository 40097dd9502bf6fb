from types import SimpleNamespace

import pytest
import torch

import trtrnn
from tests.support.cases import random_pad
from trtrnn.export.graph.declarations import declare_outputs
from trtrnn.export.graph.fallbacks.attach import attach_functions
from trtrnn.export.graph.layer_splitting import split_layers
from trtrnn.export.graph.storage import read_model, save


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Export a two-layer bidirectional SRU, with a state and a mask, from one step of one row."""
    torch.manual_seed(0)
    model = trtrnn.nn.SRU(5, 7, bidirectional=True, rescale=True).eval()
    path = tmp_path_factory.mktemp("exported") / "sru.onnx"

    def example(steps, batch):
        return torch.randn(steps, batch, 5), torch.randn(2, batch, 14), random_pad(steps, batch)

    def inputs(steps, batch):
        return dict(
            zip(["x", "c0", "pad"], map(torch.Tensor.numpy, example(steps, batch)), strict=True)
        )

    trtrnn.export.to_onnx(
        model, example(1, 1), path, input_names=["x", "c0", "pad"], output_names=["h", "c"]
    )
    shapes = {
        "x": [(1, 1, 5), (8, 2, 5), (64, 4, 5)],
        "c0": [(2, 1, 14), (2, 2, 14), (2, 4, 14)],
        "pad": [(1, 1), (8, 2), (64, 4)],
    }
    # `split` has a MatMul and a recurrence for each layer node.
    split_layers(graph := read_model(path))
    declare_outputs(graph)
    attach_functions(graph)
    save(graph, split := path.with_name("split.onnx"))
    return SimpleNamespace(
        model=model, path=path, split=split, example=example, inputs=inputs, shapes=shapes
    )
