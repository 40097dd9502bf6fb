"""Taking a plugin through what TensorRT does with it, on the emulated library."""

import gc

import numpy as np
import pytest
import torch

from trtrnn.export.tensorrt._backend import tensorrt
from trtrnn.export.tensorrt._plugin import make_creator
from trtrnn.ops import _launch
from trtrnn.ops._registry import node_inputs

STREAM = 0x5EED


def describe(tensor):
    trt = tensorrt()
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


def bounded(tensor):
    port = tensorrt().DynamicPluginTensorDesc()
    port.desc = describe(tensor)
    port.min = port.opt = port.max = port.desc.dims
    return port


def recreated(op, attributes):
    """Made from INT32 fields, as by the parser; serialized to bytes; and made again from those."""
    trt = tensorrt()
    creator = make_creator(trt, op)
    parsed = [
        trt.PluginField(spec.name, np.array(value, np.int32, ndmin=1), trt.PluginFieldType.INT32)
        for spec, value in zip(op.attributes, attributes, strict=True)
    ]
    built = creator.create_plugin(
        "layer", trt.PluginFieldCollection(parsed), trt.TensorRTPhase.BUILD
    )
    stored = [(f.name, f.data.tobytes(), f.type) for f in built.clone().get_fields_to_serialize()]
    del built
    gc.collect()
    fields = [
        trt.PluginField(name, np.frombuffer(data, np.int64), kind) for name, data, kind in stored
    ]
    loaded = creator.create_plugin(
        "layer", trt.PluginFieldCollection(fields), trt.TensorRTPhase.RUNTIME
    )
    return loaded.attach_to_context(None)


def through_the_plugin(emulator, function, arguments):
    """Call an op of trtrnn.ops, with the plugin's enqueue in the place of the launch."""

    def launch(op, inputs, attributes, device):
        inputs = [tensor.contiguous() for tensor in node_inputs(op, inputs, attributes)]
        shapes = [tensor.shape for tensor in inputs]
        plugin = recreated(emulator.core.ops[op.name], attributes)
        types = plugin.get_output_data_types([describe(tensor).type for tensor in inputs])
        outputs = [
            torch.full(
                rule.shape(shapes),
                torch.nan,
                dtype=torch.float32 if kind.name == "FLOAT" else inputs[0].dtype,
            )
            for rule, kind in zip(op.rules(attributes)[1], types, strict=True)
        ]
        size = plugin.get_workspace_size(list(map(bounded, inputs)), list(map(bounded, outputs)))
        workspace = torch.full((size,), 255, dtype=torch.uint8)
        descriptions = [list(map(describe, side)) for side in (inputs, outputs)]
        addresses = [[tensor.data_ptr() for tensor in side] for side in (inputs, outputs)]
        plugin.set_tactic(0)
        plugin.on_shape_change(*descriptions)
        plugin.enqueue(*descriptions, *addresses, workspace.data_ptr(), STREAM)
        return outputs

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(_launch.LAUNCHERS, "cpu", launch)
        return function(**arguments)
