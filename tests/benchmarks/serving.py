"""The benchmarks of layers in ONNX Runtime, in each type. Shapes are (time, batch, hidden)."""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
from onnx import TensorProto, helper
from torch.utils._pytree import tree_leaves

import trtrnn
from tests.benchmarks import dense
from tests.benchmarks.implementations import (
    BUILT_IN,
    ITS_INT8,
    checked,
    in_int8,
    openvino,
    product_rate,
    session,
    with_errors,
)
from tests.benchmarks.timing import Benchmark, Limit

SEQUENCES = [shape for shape in dense.SHAPES if shape[0] > 1] + [(77, 6, 328)]
LONG = [(256, 1, hidden) for hidden in (128, 256, 512)]
FRAMES = [(1, 1, hidden) for hidden in (16, 64, 128, 256, 640)]
SMALL = [(33, 1, 4), (1, 33, 8), (32, 64, 4), (32, 64, 16)]


def write_stock(layer, x, path):
    """Export the layer with ONNX's own operator, and return the file's inputs."""
    state = dense.state_of(layer, x)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(layer, (x, state), path, dynamo=False)
    return tree_leaves((x, state))


def empty_session(inputs):
    """Return the cost of a session that only copies a frame's inputs to its outputs."""
    ports = (
        [
            helper.make_tensor_value_info(f"{p}{i}", TensorProto.FLOAT, None)
            for i in range(len(inputs))
        ]
        for p in "xy"
    )
    nodes = [helper.make_node("Identity", [f"x{i}"], [f"y{i}"]) for i in range(len(inputs))]
    graph = helper.make_graph(nodes, "empty", *ports)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    return Limit("an empty session", session(model.SerializeToString(), *inputs, threads=1))


def inference(name, shape, threads=1, quantize=None, *, with_openvino=True):
    """Compare the stock file with the file that `rewrite` makes of it."""
    _, theirs, x = dense.layers(name, shape)
    with tempfile.TemporaryDirectory() as folder:
        inputs = write_stock(theirs, x, stock := Path(folder, "stock.onnx"))
        run = partial(session, threads=threads)
        trtrnn.export.rewrite(
            stock, path := Path(folder, "ours.onnx"), quantize=quantize, verify=False
        )
        ours, peers = run(path, *inputs, native=True), {BUILT_IN: run(stock, *inputs)}
        if with_openvino:
            peers["OpenVINO"] = openvino(stock, *inputs, threads=threads)
        if quantize == "int8" and name == "LSTM":
            peers[ITS_INT8] = run(in_int8(stock), *inputs)
    work = f"{name}, {quantize or 'inference'}"
    benchmark = Benchmark(work, shape, ours, peers, threads=threads)
    if quantize:
        return with_errors(checked(benchmark, 0.3), BUILT_IN)
    state = dense.state_of(theirs, x)
    peers["torch.nn"] = torch.no_grad()(lambda: theirs(x, state)[:1])
    is_frame = shape[0] == 1
    benchmark.limit = (
        empty_session(inputs) if is_frame else product_rate(dense.multiplications(theirs, x))
    )
    return checked(benchmark)


def runner(shape):
    """Compare `load` with a bare session of the same file."""
    _, theirs, x = dense.layers("LSTM", shape)
    with tempfile.TemporaryDirectory() as folder:
        inputs = write_stock(theirs, x, path := Path(folder, "model.onnx"))
        trtrnn.export.rewrite(path, path)
        loaded, bare = (
            trtrnn.export.load(path, threads=1),
            session(path, *inputs, native=True, threads=1),
        )
    feed = dict(zip(loaded.input_names, (x.numpy() for x in inputs), strict=True))
    return Benchmark(
        "Runner", shape, partial(loaded.run, feed), limit=Limit("a bare session", bare), threads=1
    )


def stream(shape):
    """Compare `stateful` with a bare session of the same file, whose caller carries the state."""
    _, theirs, x = dense.layers("LSTM", shape)
    with tempfile.TemporaryDirectory() as folder:
        inputs = write_stock(theirs, x, path := Path(folder, "model.onnx"))
        trtrnn.export.rewrite(path, path)
        ours = trtrnn.export.load(path, threads=1).stateful()
        bare = session(path, *inputs, native=True, threads=1)
    run, (x_name, h_name, c_name) = bare.func, bare.args[1]
    frame, h, c = bare.args[1].values()

    def by_hand():
        nonlocal h, c
        y, h, c = run(None, {x_name: frame, h_name: h, c_name: c})
        return y

    limit = Limit("a bare session", by_hand)
    return Benchmark("Stream", shape, lambda: ours.run({x_name: frame}), limit=limit, threads=1)


def each(names, shapes, **options):
    return [partial(inference, name, shape, **options) for name in names for shape in shapes]


BENCHMARKS = [
    *each(dense.CELLS, SEQUENCES + FRAMES),
    *each(dense.CELLS, SEQUENCES + FRAMES[2:], threads=2),
    *each(["LSTM", "GRU"], SMALL),
    *each(["LSTM", "GRU"], LONG[1:] + FRAMES[3:], quantize="fp16"),
    *each(["LSTM", "GRU"], LONG + FRAMES, quantize="int8"),
    *(partial(runner, shape) for shape in FRAMES[2:4]),
    *(partial(stream, shape) for shape in FRAMES[:4]),
]
