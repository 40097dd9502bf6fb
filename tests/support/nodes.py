"""Running an op of the table as a model of one node, which is made without the exporter."""

import contextlib

import onnx_ir as ir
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
    """Make trtrnn.ops run in ONNX Runtime, which has neither gradients nor bfloat16."""

    def launch(op, inputs, attributes, device, given):
        feed = _arrays(op, inputs, attributes)
        session = open_node(op, attributes, feed, native=native)
        return [torch.from_numpy(array) for array in session.run(None, feed)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(launcher.LAUNCHERS, "cpu", launch)
        yield


def node_of(function, arguments):
    """Call a function of trtrnn.ops, and return the op, attributes and arrays that it runs."""
    launch, calls = launcher.LAUNCHERS["cpu"], []

    def record(op, inputs, attributes, device, given):
        calls.append((op, attributes, _arrays(op, inputs, attributes)))
        return launch(op, inputs, attributes, device, given)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(launcher.LAUNCHERS, "cpu", record)
        function(**arguments)
    [call] = calls
    return call


def _arrays(op, inputs, attributes):
    tensors = zip(op.inputs, node_inputs(op, inputs, attributes), strict=True)
    return {port.name: tensor.numpy() for port, tensor in tensors}


def node_model(op, attributes, arrays, constants=()):
    """Return a model of one node, whose inputs have the types and ranks of `arrays`."""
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
    """Open a session that has only the kernel, or only the fallback function."""
    model, options = node_model(op, attributes, arrays, constants), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if native:
        trtrnn.export.register_ops(options)
    else:
        attach_functions(with_function := ir.from_proto(model))
        model = ir.to_proto(with_function)
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
