"""Exporting a model, and comparing the file's results with PyTorch's."""

import json

import onnx
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

import trtrnn
from tests.support.compare import assert_close

# These are (time, batch) sizes.
SIZES = [(1, 1), (37, 1), (1, 6), (50, 3), (0, 2), (4, 0)]


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def module_of(forward, **children):
    """Return a module that has these children, and `forward` as its method."""
    module = type("Model", (torch.nn.Module,), {"forward": forward})()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def run(runner, *tensors):
    arrays = (tensor.detach().numpy() for tensor in tree_leaves(tensors))
    return list(runner.run(dict(zip(runner.input_names, arrays, strict=True))).values())


def assert_file_matches(path, model, examples, tolerance=None):
    """Check the file against the model, on the native kernels and on the fallback functions."""
    onnx.checker.check_model(path, full_check=True)
    for native in (True, False):
        runner = trtrnn.export.load(path, native=native)
        for example in examples:
            with torch.no_grad():
                expected = tree_leaves(model(*example))
            for i, pair in enumerate(zip(run(runner, *example), expected, strict=True)):
                assert_close(
                    *pair,
                    tolerance,
                    f"output {i}, native={native}, {tree_leaves(example)[0].shape}",
                )


def declared_shapes(path):
    graph = onnx.load(path).graph
    return {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.output)
    }


def custom_op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node if node.domain == "ai.trtrnn"]


def operators_run(path, inputs, *, native, device=None):
    """Return the operators that a plain ONNX Runtime session runs, according to its profile."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(path.with_name("profile"))
    if native:
        trtrnn.export.register_ops(options, device=device)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    session.run(None, inputs)
    events = json.loads(path.with_name(session.end_profiling().split("/")[-1]).read_text())
    return {event["args"]["op_name"] for event in events if event["cat"] == "Node"}


def edited(source, target, edit):
    """Write a copy of the file in which `edit(node)` has changed the first custom node."""
    model = onnx.load(source)
    edit(next(node for node in model.graph.node if node.domain == "ai.trtrnn"))
    onnx.save(model, target)
    return target


def set_attribute(name, value):
    """Return an edit for `edited` that sets an attribute, or removes it if `value` is None."""

    def edit(node):
        node.attribute.remove(next(entry for entry in node.attribute if entry.name == name))
        if value is not None:
            node.attribute.append(onnx.helper.make_attribute(name, value))

    return edit
