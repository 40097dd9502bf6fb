"""Drive the Python plugin through the calls that TensorRT would make."""

import contextlib
import gc

import numpy as np
import onnx_ir as ir
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from tests.support import plugin_bindings
from trtrnn.export.graph.layer_splitting import split_layers
from trtrnn.export.graph.storage import read_model
from trtrnn.export.runtime.tensorrt.backend import tensorrt
from trtrnn.export.runtime.tensorrt.plugin import make_creator
from trtrnn.native import DOMAIN
from trtrnn.ops import launcher
from trtrnn.ops.onnx_nodes import node_inputs

STREAM = 0x5EED


def available_bindings():
    yield plugin_bindings
    with contextlib.suppress(ModuleNotFoundError):
        yield tensorrt()


def describe(tensor, trt=None):
    trt = trt or tensorrt()
    names = {
        torch.float32: "FLOAT",
        torch.float16: "HALF",
        torch.bfloat16: "BF16",
        torch.int32: "INT32",
    }
    description = trt.PluginTensorDesc()
    description.dims, description.format = trt.Dims(tensor.shape), trt.TensorFormat.LINEAR
    description.type = getattr(trt.DataType, names[tensor.dtype])
    return description


def bounded(tensor, trt=None):
    """Describe a port whose profile allows only this tensor's shape."""
    port = (trt or tensorrt()).DynamicPluginTensorDesc()
    port.desc = describe(tensor, trt)
    port.min = port.opt = port.max = port.desc.dims
    return port


def recreated(op, attributes, trt=None):
    """Return a plugin that was built from INT32 fields, serialized, and loaded from those bytes.

    Attributes past the end of `attributes` get no field, as when an ONNX file lacks them.
    """
    trt = trt or tensorrt()
    creator = make_creator(trt, op)
    parsed = [
        trt.PluginField(spec.name, np.array(value, np.int32, ndmin=1), trt.PluginFieldType.INT32)
        for spec, value in zip(op.attributes[: len(attributes)], attributes, strict=True)
    ]
    built = creator.create_plugin(
        "layer", trt.PluginFieldCollection(parsed), trt.TensorRTPhase.BUILD
    )
    stored = [
        (f.name, f.type.name, f.data.tolist()) for f in built.clone().get_fields_to_serialize()
    ]
    del built
    gc.collect(1)  # The plugin is young, and a full collection takes a second.
    return deserialized(op, stored, trt)


def deserialized(op, stored, trt=None):
    """Return the plugin of an engine that holds these fields, each as (name, type, values)."""
    trt = trt or tensorrt()
    fields = [
        trt.PluginField(name, np.array(values, kind.lower()), getattr(trt.PluginFieldType, kind))
        for name, kind, values in stored
    ]
    loaded = make_creator(trt, op).create_plugin(
        "layer", trt.PluginFieldCollection(fields), trt.TensorRTPhase.RUNTIME
    )
    return loaded.attach_to_context(None)


def enqueue(op, attributes, inputs, stream, trt=None):
    """Run a recreated plugin on these CPU or GPU tensors, and return its outputs."""
    return run_plugin(recreated(op, attributes, trt), op.rules(attributes)[1], inputs, stream, trt)


def run_plugin(plugin, output_rules, inputs, stream, trt=None):
    shapes = [tensor.shape for tensor in inputs]
    types = plugin.get_output_data_types([describe(tensor, trt).type for tensor in inputs])
    outputs = [
        inputs[0].new_full(
            rule.shape(shapes), torch.nan, dtype=torch.float32 if kind.name == "FLOAT" else None
        )
        for rule, kind in zip(output_rules, types, strict=True)
    ]
    sides = (inputs, outputs)
    size = plugin.get_workspace_size(*([bounded(t, trt) for t in side] for side in sides))
    workspace = inputs[0].new_full((size,), 255, dtype=torch.uint8)
    descriptions = [[describe(tensor, trt) for tensor in side] for side in sides]
    addresses = [[tensor.data_ptr() for tensor in side] for side in sides]
    plugin.set_tactic(0)
    plugin.on_shape_change(*descriptions)
    plugin.enqueue(*descriptions, *addresses, workspace.data_ptr(), stream)
    return outputs


def through_the_plugin(emulator, function, arguments):
    """Call a function of trtrnn.ops, with the plugin running its kernel on the emulator."""

    def launch(op, inputs, attributes, device, given):
        inputs = [tensor.contiguous() for tensor in node_inputs(op, inputs, attributes)]
        return enqueue(emulator.core.ops[op.name], attributes, inputs, STREAM)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(launcher.LAUNCHERS, "cpu", launch)
        return function(**arguments)


def run_with_plugins(path, inputs, device, trt):
    """Run an ONNX file with plugins for trtrnn's nodes and NumPy for the rest.

    Return the outputs, and the names of the nodes that the plugins ran.
    """
    enqueued = []

    def run(node, *arrays, **attributes):
        op = launcher.core().ops[node.onnx_node.op_type]
        given = tuple(
            tuple(map(int, attributes[spec.name])) if spec.is_list else int(attributes[spec.name])
            for spec in op.attributes
        )
        tensors = [torch.tensor(array, device=device).contiguous() for array in arrays]
        enqueued.append(op.name)
        # PyTorch's default stream is stream 0.
        return tuple(y.cpu().numpy() for y in enqueue(op, given, tensors, 0, trt))

    split_layers(split := read_model(path))  # The builder does this too.
    split.functions.clear()
    model = ir.to_proto(split)
    nodes = [
        type(op, (OpRun,), {"op_domain": DOMAIN, "_run": run}) for op in launcher.core().plugins
    ]
    evaluator = ReferenceEvaluator(model, new_ops=nodes)
    feed = {name: x.numpy() for name, x in zip(evaluator.input_names, inputs, strict=True)}
    return list(map(torch.tensor, evaluator.run(None, feed))), enqueued
