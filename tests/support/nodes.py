"""An op of the table as a model of one node, made without the exporter."""

import contextlib

import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

import trtrnn
from trtrnn.export.graph.fallbacks.attach import attach_functions
from trtrnn.native import DOMAIN, DOMAIN_VERSION
from trtrnn.ops import launcher
from trtrnn.ops.onnx_nodes import node_inputs


@contextlib.contextmanager
def running_as_nodes(*, native):
    """Send the ops to ONNX Runtime, which has neither gradients nor bfloat16."""

    def launch(op, inputs, attributes, device):
        feed = _arrays(op, inputs, attributes)
        session = open_node(op, attributes, feed, native=native)
        return [torch.from_numpy(array) for array in session.run(None, feed)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(launcher.LAUNCHERS, "cpu", launch)
        yield


def node_of(function, arguments):
    """The op, attributes and arrays by name that a call of a function of trtrnn.ops comes to."""
    launch, calls = launcher.LAUNCHERS["cpu"], []

    def record(op, inputs, attributes, device):
        calls.append((op, attributes, _arrays(op, inputs, attributes)))
        return launch(op, inputs, attributes, device)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(launcher.LAUNCHERS, "cpu", record)
        function(**arguments)
    [call] = calls
    return call


def _arrays(op, inputs, attributes):
    tensors = zip(op.inputs, node_inputs(op, inputs, attributes), strict=True)
    return {port.name: tensor.numpy() for port, tensor in tensors}


def node_model(op, attributes, arrays, constants=()):
    """Its inputs have the types and ranks of `arrays`, and any sizes."""
    types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in arrays.items()}
    inputs = [
        helper.make_tensor_value_info(name, types[name], [None] * array.ndim)
        for name, array in arrays.items()
        if name not in constants
    ]
    outputs = [
        helper.make_tensor_value_info(port.name, op.dtype_of(port, types[op.inputs[0].name]), None)
        for port in op.outputs
    ]
    node = helper.make_node(
        op.name,
        list(arrays),
        [port.name for port in op.outputs],
        domain=DOMAIN,
        **{spec.name: value for spec, value in zip(op.attributes, attributes, strict=True)},
    )
    initializers = [numpy_helper.from_array(arrays[name], name) for name in constants]
    return helper.make_model(
        helper.make_graph([node], op.name, inputs, outputs, initializers),
        ir_version=9,
        opset_imports=[helper.make_opsetid("", 20), helper.make_opsetid(DOMAIN, DOMAIN_VERSION)],
    )


def open_node(op, attributes, arrays, constants=(), *, native=True, threads=1):
    """A session on the kernel alone, or on the fallback function alone."""
    model, options = node_model(op, attributes, arrays, constants), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if native:
        trtrnn.export.register_ops(options)
    else:
        attach_functions(model)
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
