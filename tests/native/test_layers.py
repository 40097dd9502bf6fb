"""The kernels of the layer nodes give torch.nn's results, with each weight type and dot product."""

import contextlib
import functools
from ctypes import byref, c_size_t, c_void_p

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import trtrnn
from tests.native import handles
from tests.simt.build import built
from tests.support.backends import CPU_LEVELS, core_capped_at, poison_memory, runs_here
from tests.support.compare import assert_close
from tests.support.layers import DenseLayer
from tests.support.nodes import node_model, open_node
from trtrnn.export.tools.doctor.cases import make_case
from trtrnn.export.tools.doctor.check import expected_outputs
from trtrnn.native import WEIGHT_TYPES, Device, DType, Plan, TensorType, abi, core
from trtrnn.ops import launcher

each_weight_type = pytest.mark.parametrize("weights", WEIGHT_TYPES, ids=lambda dtype: dtype.name)
KINDS = {
    "LSTM": ("LSTM", {"bidirectional": True}),
    "projected": ("LSTM", {"proj_size": 3}),
    "GRU": ("GRU", {}),
    "RNN": ("RNN", {"bidirectional": True}),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def dense(kind, *arguments):
    name, options = KINDS[kind]
    return DenseLayer(name, *arguments, **options)


@contextlib.contextmanager
def on_build(name, *, vnni=True):
    """Run on a level, or at 16 lanes. That and the baseline have the portable dot products."""
    if not runs_here(name):
        pytest.skip(f"this CPU lacks {name}")
    if name == "sixteen-lanes":
        library = core_capped_at("baseline", vnni=vnni, path=built("libplain.so"))
    else:
        library = core_capped_at(name, vnni=vnni)
    with pytest.MonkeyPatch.context() as patch:
        poison_memory(patch)
        patch.setattr(launcher, "core", lambda: library)
        yield


@pytest.fixture(params=[*CPU_LEVELS, "sixteen-lanes"])
def build(request):
    with on_build(request.param):
        yield request.param


def run(layer, inputs):
    tensors = list(map(torch.tensor, inputs.values()))
    return [y.numpy() for y in launcher.launch(layer.op.name, tensors, layer.attributes)]


def assert_right(layer, inputs, outputs):
    for actual, expected in zip(outputs, layer.expected(inputs), strict=True):
        assert_close(
            actual, expected, layer.tolerance, f"{layer.module} at {inputs['input'].shape}"
        )


def assert_identical(first, second):
    for pair in zip(first, second, strict=True):
        np.testing.assert_array_equal(*pair)


# The sizes leave every kind of remainder: of inputs, units, panels, rows and chunks of time.
@each_kind
@each_weight_type
def test_it_matches_torch_nn(build, kind, weights):
    for sizes, shape in [
        ((67, 33), (1, 1)),
        ((5, 56), (100, 2)),
        ((70, 7), (9, 13)),
        ((1, 75), (2, 99)),
    ]:
        layer = dense(kind, *sizes, weights)
        assert_right(layer, inputs := layer.inputs(*shape), run(layer, inputs))


@each_kind
@pytest.mark.parametrize("hidden", [4, 5, 12, 20, 32])
def test_a_small_layer_matches_torch_nn_at_any_batch(build, kind, hidden):
    layer = dense(kind, hidden + 1, hidden, DType.INT8)
    layer.tolerance = 2e-5  # A small layer widens its weights, and so rounds no activations.
    for batch in (1, 7, 32, 61):
        assert_right(layer, inputs := layer.inputs(5, batch), run(layer, inputs))


@pytest.mark.parametrize("name", ["GruLayer", "SruLayer", "QrnnLayer"])
@each_weight_type
def test_the_cells_that_torch_nn_lacks_match_their_functions(build, name, weights):
    cases, expected = cases_beyond_torch(name, weights)
    for case in cases:
        outputs = launcher.launch(
            name, list(map(torch.tensor, case.inputs.values())), case.attributes
        )
        for key, actual in zip(case.outputs, outputs, strict=True):
            assert_close(actual, expected[key], 3e-2 if weights == DType.INT8 else 2e-5, key)


@functools.cache
def cases_beyond_torch(name, weights):
    options = {"GruLayer": [(0,)], "SruLayer": [(0, 1), (1, 2)], "QrnnLayer": [(0,), (1,)]}[name]
    random, kind = np.random.default_rng(0), WEIGHT_TYPES.index(weights)
    cases = [
        make_case(
            f"{name}{i}",
            core().layers[name],
            (21, 43, 2, *own, kind, i, i, 1 - i),
            DType.FLOAT32,
            random,
            0,
        )
        for i, own in enumerate(options)
    ]
    return cases, expected_outputs(cases)


@pytest.mark.parametrize("vnni", [True, False])
def test_the_portable_dot_products_give_the_bits_of_the_instructions(vnni):
    """With a ReLU and no bias, the result is the product itself, so it differs only by an FMA."""
    layer = DenseLayer("RNN", 203, 45, DType.INT8, nonlinearity="relu")
    layer.attributes = (*layer.attributes[:3], 2, *layer.attributes[4:])
    inputs, results = layer.inputs(1, 11), []
    # The largest weights, times runs of the largest inputs, would saturate a pair's sum.
    inputs["weight_ih"][::2], inputs["input"][0, 0, :100], inputs["input"][0, 0, 100:] = 127, 9, -9
    inputs["h0"][:] = 0
    weight = inputs["weight_ih"] * inputs["scale_ih"][:, None].astype(float)
    exact = np.maximum(inputs["input"] @ weight.T + inputs["bias_ih"] + inputs["bias_hh"], 0)
    for name in filter(runs_here, [*CPU_LEVELS, "sixteen-lanes"]):
        with on_build(name, vnni=vnni):
            results.append(run(layer, inputs)[0])
        assert_close(results[-1], exact, 3e-2, name)
    # Where the CPU lacks VNNI, only the portable builds have the exact dot product.
    for result in results[-2:] if vnni else results:
        assert_close(result, results[-1], 1e-6)


def session_for(layer, threads=1):
    """Return a function that runs the layer in ONNX Runtime, with its weights packed."""
    example = layer.inputs(1, 1)
    constants = example.keys() & layer.parameters.keys()
    session = open_node(layer.op, layer.attributes, example, constants, threads=threads)
    return lambda inputs: session.run(None, {k: v for k, v in inputs.items() if k not in constants})


@each_kind
@each_weight_type
def test_threads_change_no_bit(kind, weights):
    """The shapes make the threads divide the units, the input product alone, and the rows."""
    for sizes, shape in [((40, 260), (110, 1)), ((900, 36), (110, 1)), ((40, 130), (4, 25))]:
        layer, results = dense(kind, *sizes, weights), []
        inputs, before = layer.inputs(*shape), torch.get_num_threads()
        try:
            for threads in (1, 2, 5):
                torch.set_num_threads(threads)
                results.append(run(layer, inputs))
        finally:
            torch.set_num_threads(before)
        packed = session_for(layer, threads=3)
        layer.tolerance *= 2  # With 900 inputs the gates are large, and so is int8's error.
        assert_right(layer, inputs, results[0])
        for other in (*results[1:], packed(inputs), packed(inputs)):
            assert_identical(other, results[0])


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize(("hidden", "batch"), [(70, 3), (4, 32)])
@each_weight_type
def test_chunks_equal_the_whole_bit_for_bit(build, kind, hidden, batch, weights):
    layer = DenseLayer(kind, 9, hidden, weights)
    inputs = layer.inputs(50, batch) | {"padding": np.full(batch, 50, np.int32)}
    whole, pieces = run(layer, inputs), []
    for x in np.split(inputs["input"], [1, 2, 9, 9, 45]):
        y, *finals = run(layer, inputs | {"input": x})
        inputs |= dict(zip(("h0", "c0"), finals, strict=False))
        pieces.append(y)
    assert_identical([np.concatenate(pieces), *finals], whole)


@pytest.mark.parametrize(("hidden", "batch"), [(70, 7), (4, 32)])
@pytest.mark.parametrize("port", ["input", "h0"])
@each_weight_type
def test_a_bad_row_changes_no_bit_of_another(build, hidden, batch, port, weights):
    layer = dense("LSTM", 37, hidden, weights)
    good = run(layer, inputs := layer.inputs(4, batch))
    bad = inputs[port].copy()
    bad[0, 0, 1], bad[0, 1, 2], bad[:, 2], bad[0, 3, :2] = np.nan, -np.inf, 0, (3e38, -3e38)
    bad[0, 4, 3] = 1e6
    found = run(layer, inputs | {port: bad})
    assert_identical([y[:, 5:] for y in found], [y[:, 5:] for y in good])
    assert np.isnan(found[0][0, 0]).any()
    assert all(np.isfinite(y[:, [2, 4]]).all() for y in found)
    assert_close(found[0][:, 2], layer.expected(inputs | {port: bad})[0][:, 2], layer.tolerance)


def test_int8_resolves_a_row_that_is_far_from_zero(build):
    """Features such as log energies have a large mean, which must not take the bytes' range."""
    layer = DenseLayer("RNN", 128, 40, DType.INT8, nonlinearity="relu")
    layer.attributes = (*layer.attributes[:3], 2, *layer.attributes[4:])
    inputs = layer.inputs(1, 4)
    inputs["input"] -= 100
    np.testing.assert_allclose(run(layer, inputs)[0], layer.expected(inputs)[0], atol=0.1)


@each_weight_type
def test_nan_at_padded_steps_has_no_effect(build, weights):
    for layer, batch in ((dense("LSTM", 9, 40, weights), 5), (dense("GRU", 3, 4, weights), 32)):
        inputs = layer.inputs(6, batch)
        clean = run(layer, inputs)
        inputs["input"][np.arange(6)[:, None] >= inputs["padding"]] = np.nan
        assert_identical(run(layer, inputs), clean)


@pytest.mark.parametrize(
    ("port", "change", "message"),
    [
        ("scale_ih", lambda a: a[:1], r"scale_ih must be .* = \(120\), got \(1\)"),
        ("scale_hh", lambda a: a[1:], r"scale_hh must be .* = \(120\), got \(119\)"),
        ("weight_ih", lambda a: a[:, 1:], r"weight_ih must be .* = \(120, 9\), got \(120, 8\)"),
        ("weight_hh", lambda a: a[1:], r"weight_hh must be .* = \(120, 40\), got \(119, 40\)"),
        ("weight_hh", np.ravel, "weight_hh must have the 2 axes"),
    ],
)
def test_the_core_refuses_weights_or_scales_of_the_wrong_size(port, change, message):
    layer = DenseLayer("GRU", 9, 40, DType.INT8)
    layer.parameters[port] = np.ascontiguousarray(change(layer.parameters[port]))
    with pytest.raises(Exception, match=message):
        session_for(layer)(layer.inputs(3, 2))


@pytest.mark.parametrize("vouches", [0, 1])
def test_weights_are_packed_once_only_if_the_node_says_that_they_are_constant(vouches):
    layer, options = DenseLayer("GRU", 9, 40), onnxruntime.SessionOptions()
    model = node_model(layer.op, layer.attributes, inputs := layer.inputs(3, 2))
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("constant_weights", vouches))
    trtrnn.export.register_ops(options, device="cpu")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    first, second = (
        session.run(None, inputs | {"weight_hh": inputs["weight_hh"] * k}) for k in (1, 2)
    )
    assert_right(layer, inputs, first)
    assert np.array_equal(first[0], second[0]) == vouches


def plan_of(layer, steps=3, device=Device.CPU, **types):
    inputs = layer.inputs(1, 2) | {"input": np.empty((0, 2, layer.module.input_size), "f")}
    specs = [
        TensorType(
            types.get(name, DType[a.dtype.name.upper()]),
            (steps, *a.shape[1:]) if name == "input" else a.shape,
        )
        for name, a in inputs.items()
    ]
    return Plan(layer.op, layer.attributes, specs, device), specs


def test_the_core_refuses_other_types_and_a_gpu():
    layer = DenseLayer("GRU", 9, 40, DType.INT8)
    with pytest.raises(
        TypeError, match="weight_hh must be int8, as the attribute weight_type says"
    ):
        plan_of(layer, weight_hh=DType.FLOAT16)
    with pytest.raises(TypeError, match="input must be float32, got float16"):
        plan_of(layer, input=DType.FLOAT16)
    with pytest.raises(ValueError, match="runs only on the CPU"):
        plan_of(layer, device=Device.CUDA)
    with pytest.raises(ValueError, match="in int8, weight_ih must have at most 65536 columns"):
        layer.op.rules((2**16 + 1, *layer.attributes[1:]))


def test_the_workspace_holds_neither_the_sequence_nor_packed_weights():
    layer = DenseLayer("LSTM", 512, 512)
    (short, specs), (long, _) = plan_of(layer, 100), plan_of(layer, 10**6)
    assert long.workspace_bytes == short.workspace_bytes

    handle, size, count = c_void_p(), c_size_t(), len(specs)
    attributes = handles.attributes(*layer.attributes)
    handles.call(
        "handle_create", layer.op.pointer, attributes, len(attributes), Device.CPU, byref(handle)
    )
    tensors = (abi.Tensor * count)(*((kind, len(shape), shape) for kind, shape in specs))
    plan = functools.partial(
        handles.call, "handle_plan", handle, tensors, count, (abi.Tensor * 3)(), 3, size
    )
    plan()
    inputs = layer.inputs(1, 2)
    handles.call("handle_pack", handle, handles.addresses(*inputs.values()), count)
    plan()
    handles.destroy(handle)
    assert size.value < inputs["weight_hh"].nbytes / 3 < short.workspace_bytes / 6
