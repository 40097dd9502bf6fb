"""Every host gives a missing attribute its default, and passes on a list of any length.

No shipped op has either yet, so these tests use AddPattern, which extra_op/table.cpp defines.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import RuntimeException

from tests.export.runtime.harness import PLUGIN_VARIANTS, PLUGINS, load_plugin_life
from tests.native.c_programs import RELEASED_HEADER, compile_program, run_program
from tests.simt.build import built
from tests.simt.emulator import emulated_core
from tests.support.plugin import enqueue, recreated
from trtrnn.export.graph.fallbacks.builder import make_function
from trtrnn.export.graph.queries import attributes_of
from trtrnn.export.runtime.tensorrt.backend import tensorrt
from trtrnn.export.runtime.tensorrt.plugin import make_creator
from trtrnn.native import DOMAIN, Device, DType, Executor, Plan, TensorType, core

X = np.arange(5003, dtype=np.float32) % 17
X_TYPE = TensorType(DType.FLOAT32, X.shape)
SHORT, LONG = (5, 6, 7), tuple(np.random.default_rng(0).integers(1000, size=5000).tolist())

each_signature = pytest.mark.parametrize(
    "attributes",
    [(SHORT,), (SHORT, 0), (LONG,), (LONG, 2, (1, 2, 3))],
    ids=["oldest", "older", "long", "long and complete"],
)


def with_defaults(pattern, gain=3, offsets=(10, 20)):
    return pattern, gain, offsets


def expected(*attributes):
    pattern, gain, offsets = with_defaults(*attributes)
    return gain * X + np.resize(pattern, X.size) + np.resize(offsets, X.size)


@pytest.fixture(scope="module")
def op():
    return emulated_core("extra_op").ops["AddPattern"]


def test_the_table_reports_the_defaults(op):
    assert [spec.default for spec in op.attributes] == [None, 3, (10, 20)]
    assert {spec.default for spec in core().ops["SruRecurrence"].attributes} == {None}


def through_a_plan(op, attributes):
    y = np.empty_like(X)
    Plan(op, attributes, [X_TYPE], Device.CPU).run([X.ctypes.data, y.ctypes.data], 0, Executor())
    return y


@each_signature
def test_a_handle_takes_them(op, attributes):
    np.testing.assert_array_equal(through_a_plan(op, attributes), expected(*attributes))


def test_an_attribute_in_the_middle_may_be_left_out(op):
    np.testing.assert_array_equal(through_a_plan(op, (SHORT, (), (4,))), expected(SHORT, 3, (4,)))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ((), "expected 1 to 3 attributes, got 0"),
        ((SHORT, 1, (1,), 1), "expected 1 to 3 attributes, got 4"),
        (((), 1), "attribute pattern is missing"),
        (((*LONG, -1),), "attribute pattern must be from 0 to 1048576, got -1"),
        ((SHORT, 101), "attribute gain must be from 0 to 100, got 101"),
        ((SHORT, 1, (1,) * 9), "attribute offsets must have at most 8 values, got 9"),
    ],
)
def test_they_are_still_checked(op, attributes, message):
    with pytest.raises(ValueError, match=message):
        op.rules(attributes)


def test_a_c_program_that_knows_fewer_attributes_gets_the_defaults(tmp_path):
    program = compile_program("add_pattern_v1", RELEASED_HEADER, built("libextra_op.so"), tmp_path)
    np.testing.assert_array_equal(run_program(program, X[:7], "3"), expected(SHORT)[:7])
    with pytest.raises(RuntimeError, match="has 9 values, but a trtrnn_attribute holds 8"):
        run_program(program, X[:7], "9")


def model(*attributes):
    named = dict(zip(("pattern", "gain", "offsets"), attributes, strict=False))
    node = helper.make_node(
        "AddPattern", ["x"], ["y"], domain=DOMAIN, plugin_namespace=DOMAIN, **named
    )
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, X.shape) for name in "xy")
    return helper.make_model(
        helper.make_graph([node], "graph", [x], [y]),
        ir_version=9,
        opset_imports=[helper.make_opsetid("", 20), helper.make_opsetid(DOMAIN, 1)],
    ).SerializeToString()


def session(*attributes):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.register_custom_ops_library(str(built("libextra_op.so")))
    return onnxruntime.InferenceSession(model(*attributes), options, ["CPUExecutionProvider"])


@each_signature
def test_onnx_runtime_takes_them(attributes):
    [y] = session(*attributes).run(None, {"x": X})
    np.testing.assert_array_equal(y, expected(*attributes))


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ((2.0,), "gain must be an integer"),
        (("2",), "gain must be an integer"),
        (((2,),), "gain must be an integer"),
        ((2, 1), "offsets must be a list of integers"),
        ((2, (1.0,)), "offsets must be a list of integers"),
    ],
)
def test_onnx_runtime_does_not_take_a_wrong_type_for_a_missing_attribute(later, message):
    with pytest.raises(RuntimeException, match=f"AddPattern: attribute {message}"):
        session(SHORT, *later)


@each_signature
def test_a_fallback_function_takes_them(op, attributes):
    def body(g, *, x):
        names = [g.attribute("gain"), g.attribute("offsets", ir.AttributeType.INTS)]
        gain, offsets = (g("CastLike", value, x) for value in names)
        return [g("Add", g("Mul", x, gain), g("ReduceSum", offsets))]

    with_function = ir.from_proto(onnx.load_from_string(model(*attributes)))
    function = make_function(op, body, 20, ["plugin_namespace"])
    with_function.functions[function.identifier()] = function
    stock = onnxruntime.InferenceSession(ir.to_proto(with_function).SerializeToString())
    _, gain, offsets = with_defaults(*attributes)
    np.testing.assert_array_equal(stock.run(None, {"x": X})[0], gain * X + sum(offsets))


def test_the_graph_passes_do_not_take_a_wrong_type_for_a_missing_attribute(op):
    [node] = ir.from_proto(onnx.load_from_string(model(SHORT, 2.0))).graph
    with pytest.raises(ValueError, match="AddPattern: attribute gain must be an integer"):
        attributes_of(node, op)


def stored_fields(*attributes):
    """Return what an engine should store, which is every attribute, defaults included."""
    values = [np.atleast_1d(value).tolist() for value in with_defaults(*attributes)]
    return list(zip(("pattern", "gain", "offsets"), values, strict=True))


@each_signature
def test_the_python_plugin_takes_and_stores_them(op, attributes):
    fields = recreated(op, attributes).get_fields_to_serialize()
    assert [(field.name, field.data.tolist()) for field in fields] == stored_fields(*attributes)
    [y] = enqueue(op, attributes, [torch.tensor(X)], 0)
    np.testing.assert_array_equal(y, expected(*attributes))


def test_the_python_plugin_loads_the_fields_of_an_old_engine_and_refuses_a_wrong_type(op):
    def load(*fields):
        collection = trt.PluginFieldCollection(list(fields))
        return make_creator(trt, op).create_plugin("layer", collection, trt.TensorRTPhase.RUNTIME)

    trt, values = tensorrt(), (np.array(SHORT, np.int64), np.ones(1, np.float32))
    pattern = trt.PluginField("pattern", values[0], trt.PluginFieldType.INT64)
    fields = load(pattern).get_fields_to_serialize()
    assert [(field.name, field.data.tolist()) for field in fields] == stored_fields(SHORT)
    with pytest.raises(ValueError, match="AddPattern: attribute gain must be an integer"):
        load(pattern, trt.PluginField("gain", values[1], trt.PluginFieldType.FLOAT32))


BUILD_AN_ENGINE = """
import sys
from trtrnn.export.runtime.tensorrt.backend import tensorrt
from trtrnn.export.runtime.tensorrt.plugin import make_creator
from trtrnn.native import DOMAIN, Core

trt = tensorrt()
creator = make_creator(trt, Core(sys.argv[1]).ops["AddPattern"])
assert trt.get_plugin_registry().register_creator(creator, DOMAIN)
logger = trt.Logger(trt.Logger.ERROR)
builder = trt.Builder(logger)
network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
parser = trt.OnnxParser(network, logger)
assert parser.parse(sys.stdin.buffer.read()), parser.get_error(0)
engine = builder.build_serialized_network(network, builder.create_builder_config())
sys.stdout.buffer.write(engine)
"""


def test_tensorrt_builds_an_old_file_and_the_engine_holds_the_long_list_and_the_defaults():
    """The build has its own process, because a plugin registry lasts as long as its process."""
    command = [sys.executable, "-c", BUILD_AN_ENGINE, built("libextra_op.so")]
    result = subprocess.run(command, input=model(LONG), capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    for values in (LONG, (10, 20)):
        assert np.array(values, np.int64).tobytes() in result.stdout


@pytest.fixture(scope="module", params=PLUGIN_VARIANTS)
def plugin_life(request, tmp_path_factory):
    return load_plugin_life(request.param, tmp_path_factory.mktemp("harness"), "extra_op")


@each_signature
def test_the_cpp_plugin_takes_and_stores_them(plugin_life, op, attributes):
    y = np.empty_like(X)
    stored = plugin_life(op, attributes, [X_TYPE], [X.ctypes.data, y.ctypes.data])
    assert [(name, values) for name, _, values in stored] == stored_fields(*attributes)
    np.testing.assert_array_equal(y, expected(*attributes))


def test_a_mistake_in_an_ops_names_or_defaults_does_not_compile():
    source = Path(__file__).with_name("extra_op") / "mistakes.cpp"
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{PLUGINS}", source]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert errors.count("error:") == 7, errors
    assert "a name must be 1 to 21 letters" in errors
    assert "two ports, or two attributes, have the same name" in errors
    assert "defaults must be those of the last attributes" in errors
    assert "a default is outside its attribute's range" in errors
    assert "a default has too few or too many values" in errors
    assert "more defaults than attributes" in errors
