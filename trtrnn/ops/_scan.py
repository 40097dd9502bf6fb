"""Any recurrence, from a function that computes one step of it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from trtrnn.cell.pytorch.cache import StepCache
from trtrnn.cell.pytorch.compiling import compile_step, compile_symbolic_step
from trtrnn.cell.pytorch.description import describe_trace
from trtrnn.cell.pytorch.signature import Leaf, Signature, flatten
from trtrnn.ops.arguments import cast, check_tensor, under_autocast
from trtrnn.ops.dispatch import has_kernels
from trtrnn.ops.lengths import Lengths, checked_lengths, padding_mask
from trtrnn.ops.onnx_nodes import exporting_to_onnx
from trtrnn.ops.scan_capture import captured
from trtrnn.ops.scan_kernel import ScanKernel
from trtrnn.ops.tracers import is_traced

State = TypeVar("State")

_KERNELS = StepCache(ScanKernel)


def scan(
    step: Callable[[State, Any], tuple[State, Any]],
    init: State,
    xs: Any,
    *,
    reverse: bool = False,
    lengths: Lengths | None = None,
    resets: Tensor | None = None,
) -> tuple[State, Any]:
    """Run `state, y = step(state, x)` over time on native kernels, as `jax.lax.scan` does.

    The step is traced on its first call, and must be a pure function that treats each row of the
    batch on its own. Gradients reach `xs`, `init` and every tensor that the step uses.

    Args:
        step: a function or a module. States, inputs and outputs may be nested in tuples, lists and
            dicts.
        init: the initial state, whose tensors are (batch, ...).
        xs: the inputs, whose tensors are (time, batch, ...).
        reverse: whether to start at the last step. Outputs keep the order of the inputs.
        lengths: the length of each row. Past it the state is kept, and the outputs are zero.
        resets: a (time, batch) mask. Where it is not 0, the row returns to `init` before that step.

    Returns:
        The final state, and the outputs of all steps as (time, batch, ...).
    """
    if torch.compiler.is_dynamo_compiling():
        return captured(scan, step, init, xs, reverse=reverse, lengths=lengths, resets=resets)
    if torch._C._is_tracing():
        raise RuntimeError(
            "scan cannot run under torch.jit.trace or torch.onnx.export(dynamo=False). Use "
            "torch.export.export or trtrnn.export.to_onnx."
        )
    return run_scan(_KERNELS, step, init, xs, bool(reverse), lengths, resets)


def run_scan(
    kernels: Callable[[Any, Signature, int], tuple[ScanKernel, list[Tensor]]],
    step: Callable[[State, Any], tuple[State, Any]],
    init: State,
    xs: Any,
    reverse: bool,
    lengths: Lengths | None = None,
    resets: Tensor | None = None,
) -> tuple[State, Any]:
    """Do what `scan` does, with the caller's own cache."""
    call = _checked_call(step, init, xs, lengths, resets)
    signature, (steps, batch) = call.signature, call.inputs[0].shape[:2]
    if is_traced():  # Comparing symbolic sizes with a cached call's would fix them.
        compiled = compile_symbolic_step(step, signature, batch)
        kernel, closed_over = ScanKernel(compiled), compiled.trace.closure.originals
    else:
        kernel, closed_over = kernels(step, signature, batch)
    results = kernel([*call.inputs, *closed_over], reverse)

    count = len(signature.states)
    ys = [_shaped(y, (steps, batch), *leaf[:2]) for y, leaf in zip(results, kernel.outputs)]  # noqa: B905
    finals = [
        _shaped(final, (batch,), leaf.shape, dtype)
        for final, leaf, dtype in zip(
            results[-count:], signature.states, kernel.final_types, strict=True
        )
    ]
    return signature.state_structure.nest(finals), kernel.output_structure.nest(ys)


def describe_scan(
    step: Callable[[State, Any], tuple[State, Any]],
    init: State,
    xs: Any,
    *,
    lengths: Lengths | None = None,
    resets: Tensor | None = None,
) -> str:
    """Return a listing of what `scan` makes of a step: what runs before, in and after the loop."""
    with torch.no_grad():
        call = _checked_call(step, init, xs, lengths, resets)
    return describe_trace(step, compile_step(step, call.signature, call.inputs[0].shape[1]).trace)


class _Call(NamedTuple):
    signature: Signature
    inputs: list[Tensor]
    """The kernel's inputs, up to the tensors that the step closes over."""


def _checked_call(step: Any, init: Any, xs: Any, lengths: Any, resets: Any) -> _Call:
    if not callable(step):
        raise TypeError(f"scan: step must be a function or a module, got {type(step).__name__}")
    (sequences, x_structure), (states, state_structure) = flatten(xs, "xs"), flatten(init, "init")
    if not sequences or sequences[0].dim() < 2:
        found = tuple(sequences[0].shape) if sequences else "no tensor"
        raise ValueError(f"scan: xs must have a tensor of (time, batch, ...), got {found}")
    first = sequences[0]
    leading, device = first.shape[:2], first.device
    if not (has_kernels([*sequences, *states]) or first.is_meta):
        raise RuntimeError(
            "scan runs only on the CPU and on CUDA, and not under torch.func or forward-mode "
            f"autograd. Its tensors are on {device}."
        )
    # The kernels need a state, so a step without any gets one that it never sees.
    states = states or [torch.zeros(leading[1], 1, device=device)]
    training = torch.is_grad_enabled()
    x_leaves = _leaves("xs", sequences, leading, "time, batch", device, training)
    state_leaves = _leaves("init", states, leading[1:], "batch", device, training)

    inputs = [_flat(x, 2) for x in sequences]
    if lengths is not None:
        checked = checked_lengths("scan", lengths, *leading)
        inputs.append(padding_mask(checked, leading[0], device)[..., None])
    if resets is not None:
        check_tensor("scan", "resets", resets)
        if resets.shape != leading:
            raise ValueError(
                f"scan: resets must be (time, batch) = {tuple(leading)}, got {tuple(resets.shape)}"
            )
        inputs.append(resets.to(device, torch.bool)[..., None])
    inputs += [_flat(state, 1) for state in states] * (1 if resets is None else 2)
    exporting = exporting_to_onnx()
    signature = Signature(
        x_leaves,
        state_leaves,
        x_structure,
        state_structure,
        lengths is not None,
        resets is not None,
        training and not exporting,
        torch.get_autocast_dtype(device.type) if under_autocast(device) else None,
        device,
        exporting,
    )
    return _Call(signature, inputs)


def _leaves(
    name: str,
    tensors: Sequence[Tensor],
    leading: torch.Size,
    axes: str,
    device: torch.device,
    training: bool,
) -> tuple[Leaf, ...]:
    leaves = []
    for tensor in tensors:
        shape, dtype = tensor.shape, tensor.dtype
        sizes = tuple(map(int, shape[len(leading) :]))
        if shape[: len(leading)] != leading or 0 in sizes:
            raise ValueError(
                f"scan: each tensor of {name} must be ({axes}, ...) = "
                f"({', '.join(map(str, leading))}, ...) with no empty axis after those, got "
                f"{tuple(shape)}"
            )
        if tensor.device != device:
            raise ValueError(f"scan: {name} must be on {device}, as xs is, got {tensor.device}")
        if dtype.is_complex:
            raise TypeError(f"scan: {name} is {dtype}. Pass the real and imaginary parts apart.")
        leaves.append(Leaf(sizes, dtype, training and tensor.requires_grad))
    return tuple(leaves)


def _flat(tensor: Tensor, leading: int) -> Tensor:
    if tensor.dim() == leading + 1:
        return tensor
    return tensor.reshape(*tensor.shape[:leading], math.prod(tensor.shape[leading:]))


def _shaped(
    flat: Tensor, leading: Sequence[int], shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return cast(flat if len(shape) == 1 else flat.reshape(*leading, *shape), dtype)
