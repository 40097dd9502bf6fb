"""Each op is exported with all its options as nodes of one file, which every runtime must take."""

import functools

import onnx
import pytest
import torch
from torch.utils._pytree import tree_leaves

import trtrnn
from tests.simt.emulator import Emulator
from tests.support.cases import ALL_CASES, each
from tests.support.compare import as_list, assert_close, converted, reference_only, tolerance_for
from tests.support.exporting import (
    SIZES,
    Function,
    assert_file_matches,
    custom_op_types,
    declared_shapes,
    operators_run,
)
from tests.support.plugin import STREAM, through_the_plugin
from trtrnn.export.runtime.tensorrt.backend import errors, tensorrt
from trtrnn.export.runtime.tensorrt.network import Network
from trtrnn.native import core

OPS = list(dict.fromkeys(case.op for case in ALL_CASES.values()))
each_op = pytest.mark.parametrize("op", OPS)


class AllOptions:
    """One model that calls an op once for each of its cases."""

    def __init__(self, op, dtype):
        self.cases, self.dtype = [case for case in ALL_CASES.values() if case.op is op], dtype
        self.layouts = [case.arguments(2, 2, 5, dtype) for case in self.cases]

    def example(self, steps, batch):
        drawn = (case.arguments(steps, batch, 5, self.dtype) for case in self.cases)
        return tuple(v for values in drawn for v in values.values() if isinstance(v, torch.Tensor))

    def dynamic_shapes(self):
        names = {101: "time", 103: "batch"}
        shapes = (tensor.shape for tensor in self.example(*names))
        return [{dim: names[n] for dim, n in enumerate(shape) if n in names} for shape in shapes]

    def __call__(self, *tensors):
        given = iter(tensors)
        return [
            case.op(
                **{k: next(given) if isinstance(v, torch.Tensor) else v for k, v in layout.items()}
            )
            for case, layout in zip(self.cases, self.layouts, strict=True)
        ]


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    @functools.cache
    def export(op, dtype):
        model, path = AllOptions(op, dtype), tmp_path_factory.mktemp("nodes") / "model.onnx"
        # Probing the axes of so many inputs is slow, and one type is enough to test it.
        axes = None if dtype == torch.float32 else model.dynamic_shapes()
        trtrnn.export.to_onnx(Function(model), model.example(2, 3), path, dynamic_shapes=axes)
        return model, path

    return export


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64], ids=str)
@each_op
def test_onnx_runtime_matches_pytorch(export, op, dtype):
    model, path = export(op, dtype)
    assert len(custom_op_types(path)) == len(model.cases)
    assert len(onnx.load(path).functions) == 1
    assert_file_matches(path, model, [model.example(*size) for size in SIZES])


@each_op
def test_onnx_runtime_opens_the_fallbacks_with_fixed_shapes(tmp_path, op):
    """With fixed shapes, ONNX Runtime folds more of each function away while it loads."""
    model, path = AllOptions(op, torch.float32), tmp_path / "model.onnx"
    example = model.example(4, 3)
    fixed = [{}] * len(example)
    trtrnn.export.to_onnx(Function(model), example, path, dynamic_shapes=fixed, precision="fp16")
    assert_file_matches(path, model, [example], 3e-2)


@pytest.mark.parametrize("layer", ["SRU", "QRNN", "LSTM", "GRU"])
def test_a_hidden_size_of_one_leaves_every_untaken_branch_valid(tmp_path, layer):
    model = getattr(trtrnn.nn, layer)(3, 1)
    trtrnn.export.to_onnx(model, torch.randn(5, 2, 3), tmp_path / "model.onnx")
    assert_file_matches(tmp_path / "model.onnx", model, [(torch.randn(7, 3, 3),)])


def test_the_cases_reach_every_node_and_its_native_kernel(export):
    reached = set()
    for op in OPS:
        model, path = export(op, torch.float32)
        arrays = map(torch.Tensor.numpy, model.example(3, 2))
        reached |= operators_run(
            path, dict(zip(declared_shapes(path), arrays, strict=False)), native=True
        )
    # A cell has programs in place of options, and tests of its own in test_cell_nodes.py.
    assert reached >= core().plugins.keys() - {"CellRecurrence"}


def ranges(model, path):
    examples = [model.example(*size) for size in [(1, 1), (8, 2), (64, 4)]]
    bounds = ([tensor.shape for tensor in tensors] for tensors in zip(*examples, strict=True))
    return dict(zip(declared_shapes(path), bounds, strict=False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@each_op
def test_tensorrt_builds_plugin_layers(export, op, dtype):
    model, path = export(op, dtype)
    engine = trtrnn.export.build_engine(
        path, path.with_suffix(".engine"), shapes=ranges(model, path)
    )
    assert len(engine.plugin_layers) == len(model.cases)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@each_op
def test_tensorrt_builds_the_fallback_functions(export, op, dtype):
    model, path = export(op, dtype)
    engine = trtrnn.export.build_engine(
        path, path.with_suffix(".engine"), shapes=ranges(model, path), native=False
    )
    assert (engine.plugin_layers, len(engine.function_layers)) == ((), len(model.cases))


@each_op
def test_tensorrt_finds_one_shape_in_both_branches_of_each_if(export, op, tmp_path):
    """TensorRT gives the result the first branch's shape, whatever the condition is."""
    model, path = export(op, torch.float32)
    proto, trt = onnx.load(path), tensorrt("rtx")
    for value, tensor in zip(proto.graph.input, example := model.example(7, 3), strict=True):
        for dim, size in zip(value.type.tensor_type.shape.dim, tensor.shape, strict=True):
            dim.dim_value = size
    onnx.save(proto, fixed := tmp_path / "fixed.onnx")
    network = Network(trt, trt.Builder(errors(trt).logger), fixed, native=False)
    for layer in map(network.definition.get_layer, range(network.definition.num_layers)):
        if layer.type == trt.LayerType.CONDITIONAL_OUTPUT:
            assert tuple(layer.get_input(0).shape) == tuple(layer.get_input(1).shape), layer.name
    expected = [tensor.shape for tensor in tree_leaves(model(*example))]
    assert [spec.shape for spec in network.outputs()] == expected


@pytest.mark.parametrize("layer", ["SRU", "QRNN", "LSTM", "GRU", "RNN"])
def test_tensorrt_builds_stacked_bidirectional_fallbacks(tmp_path, layer):
    model, path = getattr(trtrnn.nn, layer)(4, 8, 2, bidirectional=True), tmp_path / "model.onnx"
    trtrnn.export.to_onnx(model, torch.randn(7, 2, 4), path)
    shapes = {"time": (1, 8, 64), "batch": (1, 2, 4)}
    engine = trtrnn.export.build_engine(path, tmp_path / "engine", shapes=shapes, native=False)
    assert len(engine.function_layers) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@each(ALL_CASES)
def test_a_recreated_plugin_matches_float64_in_the_emulator(case, dtype):
    emulator, arguments = Emulator(), case.arguments(40, 3, 5, dtype)
    with reference_only():
        expected = case.op(**converted(arguments, torch.float64))
    found = through_the_plugin(emulator, case.op, arguments)
    for pair in zip(as_list(found), as_list(expected), strict=True):
        assert_close(*pair, tolerance_for(arguments))
    assert {launch.stream for launch in emulator.launches()} == {STREAM}
