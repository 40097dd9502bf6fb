"""The schedules run cells that the library does not ship: those in custom_cells/."""

import pytest
import torch

from tests.simt.emulator import Emulator
from tests.support.compare import TOLERANCE, assert_close
from trtrnn.native import Device, DType, Executor, Plan, TensorType

F32, F16, F64 = torch.float32, torch.float16, torch.float64
DTYPES = {F32: DType.FLOAT32, F16: DType.FLOAT16, F64: DType.FLOAT64, torch.int32: DType.INT32}
TORCH_DTYPES = {native: dtype for dtype, native in DTYPES.items()}
BOTH_DIRECTIONS = 2


def run(emulator, op_name, hidden, schedule, tensors):
    """Run an op on the tensors that its ports name, and return its outputs by name."""
    op = emulator.core.ops[op_name]
    inputs = [tensors.get(port.name) for port in op.inputs]
    types = [x if x is None else TensorType(DTYPES[x.dtype], tuple(x.shape)) for x in inputs]
    device = Device.CPU if schedule == "cpu" else Device.CUDA
    plan = Plan(op, (hidden, BOTH_DIRECTIONS), types, device)
    assert plan.schedule() == schedule
    outputs = [torch.full(y.shape, torch.nan, dtype=TORCH_DTYPES[y.dtype]) for y in plan.outputs]
    workspace = torch.full((plan.workspace_bytes,), 255, dtype=torch.uint8)
    addresses = [0 if x is None else x.data_ptr() for x in inputs + outputs]
    plan.run(addresses, workspace.data_ptr(), Executor())
    return {port.name: y for port, y in zip(op.outputs, outputs, strict=True)}


def loop(step, inputs, h, pad, direction):
    """Return one direction's outputs and final state, from a plain loop over `step`."""
    outputs = [None] * len(inputs)
    for t in range(len(inputs))[:: -1 if direction else 1]:
        padded, updated = pad[t, :, None].bool(), step(inputs[t], h)
        outputs[t], h = updated.masked_fill(padded, 0), torch.where(padded, h, updated)
    return torch.stack(outputs), h


def assert_matches_reference(cell, hidden, schedule, tensors, reference, tolerance, **device):
    """Compare both passes with `reference`, which maps float64 inputs to named outputs."""
    emulator = Emulator(f"{Emulator.DEFAULT_BUILD}_custom_cells", **device)
    leaves = {name: x.double().requires_grad_() for name, x in tensors.items() if name != "pad"}
    expected = reference(**leaves)
    found = run(emulator, f"{cell}Training", hidden, schedule, tensors)
    for name, y in expected.items():
        assert_close(found[name], y, tolerance, name)

    incoming = {f"d_{name}": torch.randn_like(found[name]) for name in expected}
    torch.autograd.backward(list(expected.values()), [d.double() for d in incoming.values()])
    gradients = run(emulator, f"{cell}Backward", hidden, schedule, tensors | found | incoming)
    for name, gradient in gradients.items():
        assert_close(gradient, leaves[name.removeprefix("d_")].grad, tolerance, name)


def many_gates(x, weight, h):
    gates = len(weight)
    return sum((k + 1) / gates**2 * torch.tanh(x[:, k] + h @ weight[k].T) for k in range(gates))


def three_phases(x, weight, h):
    a0 = torch.tanh(x[:, 0] + h @ weight[0].T)
    a1 = torch.tanh(x[:, 1] + a0 @ weight[1].T)
    return torch.tanh(x[:, 2] + a1 @ weight[2].T) + a0 * a1


DENSE = {
    "Gates5": (many_gates, 5, F32),
    "Gates6": (many_gates, 6, F64),
    "Gates8": (many_gates, 8, F16),
    "Phases3": (three_phases, 3, F32),
}


@pytest.mark.parametrize(
    ("cell", "schedule", "shape", "target"),
    [
        *((cell, "cpu", (3, 7, 75), 80) for cell in DENSE),
        ("Gates5", "cpu", (2, 1, 75), 80),  # This is too short for the weights to be packed.
        ("Gates5", "polling", (2, 9, 20), 80),
        ("Gates8", "polling", (2, 9, 20), 80),
        ("Gates5", "stepwise", (2, 17, 20), 75),
        ("Gates6", "stepwise", (2, 9, 20), 80),
        ("Gates8", "stepwise", (2, 17, 20), 80),
        ("Phases3", "stepwise", (3, 3, 20), 80),
    ],
    ids=str,
)
def test_each_schedule_matches_a_loop_with_more_gates_or_phases(cell, schedule, shape, target):
    (step, count, dtype), (steps, batch, hidden) = DENSE[cell], shape
    pad = (torch.rand(steps, batch) < 0.25).int()
    tensors = {
        "gates": torch.randn(steps, batch, 2 * count * hidden, dtype=dtype),
        "weight_hh": torch.randn(2 * count * hidden, hidden, dtype=dtype) / hidden**0.5,
        "h0": torch.randn(2, batch, hidden, dtype=torch.promote_types(dtype, F32)),
        "pad": pad,
    }

    def reference(gates, weight_hh, h0):
        x, w = gates.view(steps, batch, 2, count, hidden), weight_hh.view(2, count, hidden, hidden)
        runs = [
            loop(lambda x, h, d=d: step(x, w[d], h), x[:, :, d], h0[d], pad, d) for d in range(2)
        ]
        return {"y": torch.cat([y for y, _ in runs], 2), "h": torch.stack([h for _, h in runs])}

    # One multiprocessor is too few for polling. Float16 values are rounded at every step.
    device = {"target": target, "multiprocessors": 1 if schedule == "stepwise" else 132}
    tolerance = TOLERANCE[dtype] * (3 if dtype == F16 else 1)
    assert_matches_reference(cell, hidden, schedule, tensors, reference, tolerance, **device)


@pytest.mark.parametrize(
    ("schedule", "steps", "padded"),
    [("cpu", 37, True), ("pipeline", 37, True), ("prefetch", 19, True), ("prefetch", 19, False)],
)
def test_each_schedule_matches_the_parameter_gradients_of_a_nonlinear_column_cell(
    schedule, steps, padded
):
    batch, hidden = 3, 23
    pad = (torch.rand(steps, batch) < 0.25 * padded).int()
    tensors = {
        "x": torch.randn(steps, batch, 2 * hidden),
        "v": torch.rand(2 * hidden),
        "bias": torch.randn(2 * hidden),
        "c0": torch.randn(batch, 2 * hidden),
    }

    def reference(x, v, bias, c0):
        def direction(d):
            def step(x_t, h):
                total = x_t + v.chunk(2)[d] * h + bias.chunk(2)[d]
                total.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
                return total.tanh()

            return loop(step, x.chunk(2, 2)[d], c0.chunk(2, 1)[d], pad, d)

        outputs, states = zip(direction(0), direction(1), strict=True)
        return {"h": torch.cat(outputs, 2), "c": torch.cat(states, 1)}

    tensors |= {"pad": pad} if padded else {}
    assert_matches_reference("IndRnn", hidden, schedule, tensors, reference, TOLERANCE[F32])
