"""Files that earlier releases wrote still open, and give the results that are stored with them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import trtrnn
from tests.stored.models import LAYERS
from tests.stored.pickles import parametrized, public_objects
from tests.support.compare import assert_close
from tests.support.exporting import custom_op_types
from trtrnn.native import core

HERE = Path(__file__).parent


def each(suffix, sets="v*"):
    files = sorted(HERE.glob(f"{sets}/*{suffix}"))
    return pytest.mark.parametrize("path", files, ids=lambda path: str(path.relative_to(HERE)))


def assert_gives_the_stored_outputs(path, run):
    x, *expected = np.load(path.with_suffix(".npz")).values()
    for actual, wanted in zip(run(x), expected, strict=True):
        assert_close(actual, wanted)


def test_every_node_has_a_stored_file():
    assert {op for path in HERE.glob("v*/*.onnx") for op in custom_op_types(path)} == {
        *core().nodes
    }


@each(".onnx")
def test_an_onnx_file_runs_and_builds(path, tmp_path):
    for native in (True, False):
        runner = trtrnn.export.load(path, native=native)
        assert_gives_the_stored_outputs(path, lambda x, r=runner: r.run({"x": x}).values())
    shapes = {"x": [(1, 1, 3), (6, 2, 3), (9, 4, 3)]}
    engine = trtrnn.export.build_engine(path, tmp_path / "model.engine", shapes=shapes)
    assert len(engine.plugin_layers) == len(custom_op_types(path))


@each(".pt")
def test_a_checkpoint_and_a_pickled_module_load(path):
    saved, fresh = torch.load(path, weights_only=False), LAYERS[path.stem]().eval()
    fresh.load_state_dict(saved["state_dict"])
    for model in (fresh, saved["module"]):
        assert_gives_the_stored_outputs(path, lambda x, m=model: tree_leaves(m(torch.tensor(x))))


@each(".pt", "pickles_v*")
def test_a_pickled_callable_gives_its_results_on_the_kernels(path):
    saved = torch.load(path, weights_only=False)
    with trtrnn.ops.record_schedules() as calls:
        found = tree_leaves(saved["callable"](saved["x"]))
    assert calls
    for actual, expected in zip(found, saved["expected"], strict=True):
        assert_close(actual, expected)


@each(".pickle", "pickles_v*")
def test_pickled_functions_and_classes_are_still_the_public_ones(path):
    for kind, stored in torch.load(path, weights_only=False).items():
        assert set(stored) <= set(public_objects()[kind])


@each(".checkpoint", "pickles_v*")
def test_a_checkpoint_of_a_parametrized_layer_loads(path):
    saved, layer = torch.load(path), trtrnn.convert(parametrized())
    layer.load_state_dict(saved["state_dict"])
    assert_close(layer(saved["x"])[0], saved["y"])
