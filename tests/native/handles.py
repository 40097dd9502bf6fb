"""Call the C interface's handle functions directly, on an Elman node with a hidden size of 3."""

from ctypes import byref, c_size_t, c_void_p

import numpy as np

from trtrnn.native import Device, DType, abi, core

HIDDEN, FORWARD, TANH = 3, 0, 1


def call(function, *arguments):
    """Call trtrnn_{function}, and raise its message if it fails."""
    error = abi.Error()
    if status := getattr(core().library, f"trtrnn_{function}")(*arguments, byref(error)):
        raise error.exception(status)


def elman():
    return core().ops["ElmanRecurrence"].pointer


def attributes(*values):
    return (abi.AttributeView * len(values))(*map(abi.AttributeView.of, values))


def create():
    handle = c_void_p()
    call("handle_create", elman(), attributes(HIDDEN, FORWARD, TANH), 3, Device.CPU, handle)
    return handle


def clone(handle):
    copy = c_void_p()
    call("handle_clone", handle, byref(copy))
    return copy


def destroy(handle):
    core().library.trtrnn_handle_destroy(handle)


def inputs(steps=4, batch=2, dtype=DType.FLOAT32):
    return (abi.Tensor * 6)((dtype, 3, (steps, batch, HIDDEN)), (dtype, 2, (HIDDEN, HIDDEN)))


def plan(handle, *arguments, **options):
    """Plan for `inputs(...)`, and return the size of the workspace."""
    size = c_size_t()
    call("handle_plan", handle, inputs(*arguments, **options), 6, (abi.Tensor * 2)(), 2, size)
    return size.value


def addresses(*arrays):
    return (c_void_p * len(arrays))(*(None if a is None else a.ctypes.data for a in arrays))


def pack(handle, weights):
    call("handle_pack", handle, addresses(None, weights, None, None, None, None), 6)


def run(handle, gates, weights, workspace_bytes):
    """Run the handle's present plan, and return y."""
    y, h = np.full_like(gates, np.nan), np.full_like(gates[0], np.nan)
    data = addresses(gates, weights, None, None, None, None, y, h)
    workspace = np.empty(workspace_bytes, np.uint8)
    call("handle_run", handle, data, 8, workspace.ctypes.data, workspace_bytes, abi.Executor())
    return y
