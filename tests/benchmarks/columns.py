"""The benchmarks of SRU, QRNN, ForgetMult and Tile. Shapes are (time, batch, hidden)."""

import dataclasses
import functools
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch._functorch.config
from onnx import TensorProto, helper, numpy_helper

import trtrnn
from tests.benchmarks.implementations import checked, product_rate, session, training
from tests.benchmarks.timing import THREADS, Benchmark, Limit
from tests.support.cases import sru_arguments
from tests.support.compare import assert_close, converted
from tests.support.sru_package import sru_package

SHAPES = [(256, 1, 256), (128, 32, 512), (2048, 4, 256)]
FORGET_MULT_SHAPES = [(128, 32, 512), (2048, 4, 256), (4096, 1, 512)]
GPU_SHAPES = [*FORGET_MULT_SHAPES, (4096, 8, 1536), (1024, 64, 1024)]
TILINGS = [
    ((1, 32, 512), (128, 1, 1)),
    ((64, 1, 512), (1, 256, 1)),
    ((256, 256), (16, 16)),
    ((8, 16, 32, 32), (2, 2, 4, 4)),
]


def input_product(x, threads):
    weight = numpy_helper.from_array(torch.randn(x.shape[2], 3 * x.shape[2]).numpy(), "w")
    ports = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xu")
    graph = helper.make_graph([helper.make_node("MatMul", "xw", "u")], "product", *ports, [weight])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    return Limit("its input product", session(model.SerializeToString(), x, threads=threads))


def srus(hidden):
    ours, theirs = (package.SRU(hidden, hidden, 1) for package in (trtrnn.nn, sru_package()))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def inference(name, shape, threads=THREADS, *, with_package=True):
    x, peers = torch.randn(shape), {}
    layer, theirs = srus(shape[2]) if name == "SRU" else (trtrnn.nn.QRNN(shape[2], shape[2]), None)
    if theirs and with_package:
        peers["sru"] = torch.no_grad()(partial(theirs.eval(), x))
    with tempfile.TemporaryDirectory() as folder:
        trtrnn.export.to_onnx(layer, x[:2], path := Path(folder, "layer.onnx"))
        ours = session(path, x, native=True, threads=threads)
        peers["the fallback"] = session(path, x, threads=threads)
    limit = input_product(x, threads)
    return checked(Benchmark(f"{name}, inference", shape, ours, peers, limit, threads=threads))


def loops(step):
    """Return plain PyTorch's ways to loop `state, output = step(state, *frames)`, by name."""

    def loop(step, *sequences):
        state, outputs = torch.zeros_like(sequences[0][0]), []
        for frames in zip(*sequences, strict=True):
            state, output = step(state, *frames)
            outputs.append(output)
        return torch.stack(outputs)

    return {"a loop": partial(loop, step), "a compiled loop": partial(loop, compiled(step))}


@functools.cache
def compiled(step):
    """Compile the step alone, since the unrolled loop would take minutes for each length."""
    torch._functorch.config.donated_buffer = False  # Backward passes reuse one graph.
    return torch.compile(step, dynamic=True)


def forget_mult_step(h, x, f):
    h = torch.lerp(h, x, f)
    return h, h


def qrnn_step(c, gates_z, gates_f, gates_o):
    c = torch.lerp(c, gates_z.tanh(), gates_f.sigmoid())
    return c, gates_o.sigmoid() * c


def in_training(name, shape):
    steps, batch, hidden = shape
    if name == "SRU":
        layer, theirs = srus(hidden)
        peers = {"sru": theirs}
    else:
        layer = trtrnn.nn.QRNN(hidden, hidden)

        def plain(loop, x):
            return [loop(*torch.nn.functional.linear(x, *layer.parameters()).chunk(3, 2))]

        peers = {key: partial(plain, loop) for key, loop in loops(qrnn_step).items()}
    limit = product_rate(3 * steps * batch * 3 * hidden**2)
    return training(name, shape, layer, peers, torch.randn(shape), limit=limit)


def passes(forward, leaves, gradient):
    """Return a function that runs the forward pass, or only the backward pass of `gradient`."""
    if gradient is None:
        return lambda: [forward(*leaves)]
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    return partial(torch.autograd.grad, forward(*leaves), leaves, gradient, retain_graph=True)


def forget_mult(shape, mode, device="cpu", *, with_loops=True):
    """`torch.mul` moves as many bytes as the forward pass, and half as many as the backward."""
    x, f = torch.randn(shape, device=device), torch.rand(shape, device=device)
    gradient = torch.randn_like(x) if mode == "backward" else None
    ours = passes(trtrnn.ops.forget_mult, [x, f], gradient)
    plain = loops(forget_mult_step) if with_loops else {}
    peers = {name: passes(loop, [x, f], gradient) for name, loop in plain.items()}
    if not with_loops:  # On a GPU the loops would take minutes.
        assert_close(trtrnn.ops.forget_mult(x, f), trtrnn.ops.forget_mult(x.cpu(), f.cpu()), 1e-3)
    limit = Limit("bandwidth", partial(torch.mul, f, x), 2 if mode == "backward" else 1)
    return checked(Benchmark(f"ForgetMult, {mode}", shape, ours, peers, limit))


def tile(shape, reps, mode, device="cpu"):
    x = torch.randn(shape, device=device)
    y = torch.randn_like(x.tile(reps))
    ours, theirs = (
        passes(lambda x, op=op: op(x, reps), [x], y if mode == "backward" else None)
        for op in (trtrnn.ops.tile, torch.tile)
    )
    limit = Limit("bandwidth", y.sum if mode == "backward" else partial(torch.ones_like, y))
    return checked(
        Benchmark(f"Tile, {mode}", f"{shape} x {reps}", ours, {"torch.tile": theirs}, limit)
    )


def sru_kernel(shape, mode, device="cpu", package_kernel=None):
    """Compare the kernel with a copy of as many bytes, or with the `sru` package's kernel."""
    arguments = sru_arguments(*shape)
    expected, _ = trtrnn.ops.sru(**arguments)
    arguments, names = converted(arguments, device), ("u", "x", "v", "bias")

    def forward(*leaves):
        return trtrnn.ops.sru(**arguments | dict(zip(names, leaves, strict=True)))[0]

    leaves = [arguments[name] for name in names]
    assert_close(h := forward(*leaves), expected, 1e-3)
    gradient = h if mode == "backward" else None
    ours = passes(forward, leaves, gradient)
    if package_kernel:

        def theirs(*leaves):
            return package_kernel(*leaves, arguments["c0"], 0, shape[2], False, True)[0]

        peers = {"sru": passes(theirs, leaves, gradient)}
        return checked(Benchmark(f"SRU kernel, {mode}, beside the package", shape, ours, peers))
    source, copy = h.new_zeros(2, h.numel() * (10 if mode == "backward" else 5) // 2)
    limit = Limit("bandwidth", partial(copy.copy_, source))
    return Benchmark(f"SRU kernel, {mode}", shape, ours, limit=limit)


def kernels(mode):
    yield from (partial(sru_kernel, shape, mode) for shape in FORGET_MULT_SHAPES)
    yield from (partial(forget_mult, shape, mode) for shape in FORGET_MULT_SHAPES)
    yield from (partial(tile, *tiling, mode) for tiling in TILINGS)


def forget_mult_alone(shape):
    return dataclasses.replace(forget_mult(shape, "forward", with_loops=False), threads=1)


BENCHMARKS = [
    *(partial(inference, name, shape, 1) for name in ("SRU", "QRNN") for shape in SHAPES),
    *(partial(forget_mult_alone, shape) for shape in FORGET_MULT_SHAPES),
    *(
        partial(benchmark, name, shape)
        for benchmark in (inference, in_training)
        for name in ("SRU", "QRNN")
        for shape in SHAPES
    ),
    *kernels("forward"),
    *kernels("backward"),
]
