"""Files that earlier releases wrote still open, and give the results that are stored with them."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch.utils._pytree import tree_leaves

import trtrnn
from tests.simt.emulator import Emulator
from tests.stored.cells import CELLS
from tests.stored.models import LAYERS
from tests.stored.pickles import parametrized, public_objects
from tests.stored.streams import HALFWAY
from tests.support.compare import assert_close
from tests.support.exporting import custom_op_types
from tests.support.plugin import STREAM, deserialized, run_plugin
from trtrnn.export.runtime.tensorrt.backend import tensorrt
from trtrnn.native import core

HERE = Path(__file__).parent

# The stored results are those of the weights before they were narrowed.
TOLERANCES = {"fp16": 1e-3, "int8": 3e-2, "split": 3e-3}


def each(suffix, sets="v*"):
    files = sorted(HERE.glob(f"{sets}/*{suffix}"))
    return pytest.mark.parametrize("path", files, ids=lambda path: str(path.relative_to(HERE)))


def assert_gives_the_stored_outputs(path, run):
    x, *expected = np.load(path.with_suffix(".npz")).values()
    for actual, wanted in zip(run(x), expected, strict=True):
        assert_close(actual, wanted, TOLERANCES.get(path.stem))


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


@each("model.onnx", "streams_v*")
def test_a_streaming_file_starts_afresh_and_from_a_saved_state(path):
    clip, runner = np.load(path.with_name("clip.npz")), trtrnn.export.load(path)
    stream = runner.stateful()
    chunks = [stream.run({"x": x})["y"] for x in np.split(clip["x"], [2, 8], 1)]
    assert_close(np.concatenate(chunks, 1), clip["y"])
    stream.state = dict(np.load(path.with_name("state.npz")))
    assert_close(stream.run({"x": clip["x"][:, HALFWAY:]})["y"], clip["y"][:, HALFWAY // 2 :])
    with pytest.raises(ValueError, match="multiple of 2"):
        stream.run({"x": clip["x"][:, :3]})


@each(".onnx", "v1")
def test_rewriting_a_first_release_file_gives_layer_nodes_and_the_same_results(path, tmp_path):
    trtrnn.export.rewrite(path, target := tmp_path / "model.onnx")
    is_layer = {op in core().layers for op in custom_op_types(target)}
    assert is_layer == {path.stem not in ("tile", "forget_mult")}
    for native in (True, False):
        runner = trtrnn.export.load(target, native=native)
        assert_gives_the_stored_outputs(path, lambda x, r=runner: r.run({"x": x}).values())


def test_a_first_release_file_without_plugins_gets_functions_that_tensorrt_reads(
    tmp_path, monkeypatch
):
    """Its own read the direction inside a subgraph, where TensorRT-RTX finds 0."""
    parser, parsed = tensorrt().OnnxParser, []
    parse = parser.parse
    monkeypatch.setattr(parser, "parse", lambda *given: parsed.append(given[1]) or parse(*given))
    shapes = {"x": [(6, 2, 3)] * 3}
    trtrnn.export.build_engine(HERE / "v1/lstm.onnx", tmp_path / "e", shapes=shapes, native=False)
    [function] = ir.from_proto(onnx.load_from_string(parsed[-1])).functions.values()
    inner = set(function.all_nodes()) - set(function)
    assert not [a for node in inner for a in node.attributes.values() if a.is_ref()]


@each(".json")
def test_a_plugins_stored_fields_give_its_results_on_the_emulator(path):
    graph, fields = onnx.load(path.with_suffix(".onnx")).graph, json.loads(path.read_text())
    op = Emulator().core.ops[graph.node[0].op_type]
    plugin = deserialized(op, fields)
    assert [
        [f.name, f.type.name, f.data.tolist()] for f in plugin.get_fields_to_serialize()
    ] == fields
    weights = {w.name: torch.tensor(onnx.numpy_helper.to_array(w)) for w in graph.initializer}
    others = [weights[name] for name in graph.node[0].input[1:]]
    rules = op.rules(tuple(tuple(values) for _, _, values in fields))[1]
    assert_gives_the_stored_outputs(
        path, lambda x: run_plugin(plugin, rules, [torch.tensor(x), *others], STREAM)
    )


@each(".pt")
def test_a_checkpoint_and_a_pickled_module_load(path):
    saved, fresh = torch.load(path, weights_only=False), (LAYERS | CELLS)[path.stem]().eval()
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


@each(".pickle", "*")
def test_pickled_functions_and_classes_are_still_the_public_ones(path):
    for kind, stored in torch.load(path, weights_only=False).items():
        assert set(stored) <= set(public_objects()[kind])


@each(".checkpoint", "pickles_v*")
def test_a_checkpoint_of_a_parametrized_layer_loads(path):
    saved, layer = torch.load(path), trtrnn.convert(parametrized())
    layer.load_state_dict(saved["state_dict"])
    assert_close(layer(saved["x"])[0], saved["y"])
