"""Exporting one model with one exporter, in a process of its own.

A trial reports its findings as it goes, so a crash or a timeout loses only the stage it was in.
"""

import inspect
import multiprocessing
import os
import re
import sys
import traceback
import warnings

import onnx
import onnxruntime
import torch
from torch.utils import _pytree as pytree

import trtrnn.export
from tests.models import recipes  # noqa: F401  (Importing them registers them.)
from tests.models.recipe import FOLDER, RECIPES, use_packages
from tests.models.subject import EXAMPLE, LONG, OTHER, SHORT, Frozen, Subject, Wrong
from trtrnn.native import DOMAIN

OURS, PEERS = "to_onnx", ("dynamo", "torchscript")
EXPORTERS = OURS, *PEERS

# Importing torch's compiler takes longer than most exports, so a server does it once and forks.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__, "torch._dynamo", "torch.onnx", "onnxscript"])


def run(name, exporter, timeout):
    """Return a trial's findings: its `verdict`, any `error`, and for our exporter a few more."""
    reader, writer = _PROCESSES.Pipe(duplex=False)
    process = _PROCESSES.Process(target=_trial, args=(name, exporter, writer), daemon=True)
    process.start()
    writer.close()
    process.join(timeout)
    late = process.is_alive()
    process.kill()
    process.join()
    findings = {"verdict": "broken"}
    try:
        while reader.poll():
            findings |= reader.recv()
    except EOFError:
        pass
    if late:
        findings |= {"verdict": "timeout", "error": f"no result after {timeout} s"}
    elif process.exitcode:
        findings["error"] = f"the process ended with code {process.exitcode}"
    return findings


def _trial(name, exporter, pipe):
    path = FOLDER / "files" / f"{name}.{exporter}.onnx"
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    with path.with_suffix(".log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    use_packages()
    torch.set_num_threads(1)
    warnings.simplefilter("default", UserWarning)
    try:
        subject = Subject(RECIPES[name])
        model = subject.model()
        pipe.send({"verdict": "fails"})
        stages = _ours if exporter == OURS else _dynamo if exporter == "dynamo" else _torchscript
        for findings in stages(subject, model, str(path)):
            pipe.send(findings)
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, Frozen | Wrong):
            pipe.send({"verdict": type(error).__name__.lower()})
        if isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__:
            error = error.__cause__  # The outer message is the same for every failure.
        text = " ".join(re.sub(r"\x1b\[\d*m", "", str(error)).split())
        pipe.send({"error": f"{type(error).__name__}: {text[:600]}"})


def _ours(subject, model, path):
    written = trtrnn.export.to_onnx(model, subject.arguments(*EXAMPLE), path)
    yield {"route": written.route, "verdict": "wrong"}

    native = onnxruntime.SessionOptions()
    trtrnn.export.register_ops(native)
    difference = max(subject.compare(path, one) for one in (native, onnxruntime.SessionOptions()))
    graph = onnx.load(path, load_external_data=False).graph
    yield {"verdict": "no engine", "difference": difference, "nodes": _count_our_nodes(graph)}

    engine = path.removesuffix(".onnx") + ".engine"
    trtrnn.export.build_engine(path, engine, shapes=_ranges(subject, graph), backend="rtx")
    yield {"verdict": "right"}


def _count_our_nodes(graph):
    return sum(
        (node.domain == DOMAIN) + sum(_count_our_nodes(attribute.g) for attribute in node.attribute)
        for node in graph.node
    )


def _ranges(subject, graph):
    """Return a range for each of the file's axes that follows time or batch, and for no other."""
    bounds = [subject.shapes(*size) for size in (SHORT, EXAMPLE, (LONG[0], OTHER[1]))]
    # An axis that the recipe keeps at one size may still be the time of an inner recurrence.
    kept = {
        dim.dim_param: size
        for value, shape in zip(graph.input, subject.shapes(*EXAMPLE), strict=True)
        for dim, size in zip(value.type.tensor_type.shape.dim, shape, strict=True)
        if dim.dim_param.startswith("time")
    }
    return kept | {
        value.type.tensor_type.shape.dim[axis].dim_param: [shape[axis] for shape in shapes]
        for value, axes, *shapes in zip(graph.input, subject.varying_axes(), *bounds, strict=True)
        for axis in axes
    }


def _dynamo(subject, model, path):
    arguments, axes = subject.arguments(*EXAMPLE), iter(subject.varying_axes())

    def dynamic(leaf):
        # A named `Dim` is an error wherever tracing meets a bound, and `AUTO` accepts the bound.
        is_tensor = isinstance(leaf, torch.Tensor)
        return dict.fromkeys(next(axes), torch.export.Dim.AUTO) if is_tensor else None

    # Binding groups the shapes as `torch.export` expects for a `forward` that takes `*args`.
    bound = inspect.signature(model.forward).bind(*pytree.tree_map(dynamic, arguments))
    shapes, names = tuple(bound.arguments.values()), _input_names(subject)
    arguments = _positional(arguments)
    torch.onnx.export(model, arguments, path, input_names=names, dynamic_shapes=shapes, dynamo=True)
    yield _judged(subject, path, names)


def _torchscript(subject, model, path):
    arguments, names = _positional(subject.arguments(*EXAMPLE)), _input_names(subject)
    axes = dict(zip(names, subject.varying_axes(), strict=True))
    torch.onnx.export(model, arguments, path, input_names=names, dynamic_axes=axes, dynamo=False)
    yield _judged(subject, path, names)


def _positional(arguments):
    """Keep torch's exporters from taking a final dict for the keyword arguments."""
    return (*arguments, {}) if isinstance(arguments[-1], dict) else arguments


def _input_names(subject):
    return [f"input_{index}" for index in range(len(subject.varying_axes()))]


def _judged(subject, path, names):
    difference = subject.compare(path, onnxruntime.SessionOptions(), names)
    return {"verdict": "right", "difference": difference}
