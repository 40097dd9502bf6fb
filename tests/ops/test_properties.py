"""Properties that hold on every backend for any op, options, sizes, type, mask and layout."""

import os

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.backends import CPU_LEVELS, KERNEL_BUILDS, running_on, runs_here
from tests.support.compare import (
    TOLERANCE,
    as_list,
    assert_same_bits,
    converted,
    reference_only,
    results_and_gradients,
)
from tests.support.nodes import running_as_nodes
from tests.support.problems import OPS, one_of, problems
from trtrnn import ops

# This is the number of examples for each op and property. Setting it also makes the draws differ
# from run to run.
EXAMPLES = os.environ.get("TRTRNN_TEST_EXAMPLES")
examples = settings(
    max_examples=int(EXAMPLES or 15),
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
ONNX_RUNTIME = ["native-node", "fallback"]
RECURRENCES = [op for op in OPS if op is not ops.tile]


def backends_for(problem, builds=KERNEL_BUILDS):
    runtimes = [] if problem.dtype == torch.bfloat16 else ONNX_RUNTIME
    return [*filter(runs_here, builds), *runtimes]


def any_backend(data, problem):
    return data.draw(one_of(*backends_for(problem)), "backend")


def outputs(backend, problem, arguments):
    if backend in ONNX_RUNTIME:
        context = running_as_nodes(native=backend == "native-node")
    else:
        context = running_on(backend, problem.seed)
    with context:
        return as_list(problem.call(**arguments))


def results(backend, problem, arguments):
    """Return the outputs of inference, and those of training with its gradients if it exists."""
    found = {f"inference {i}": y for i, y in enumerate(outputs(backend, problem, arguments))}
    if backend not in ONNX_RUNTIME:
        with running_on(backend, problem.seed):
            found |= results_and_gradients(problem.call, arguments)
    return found


def assert_agree(found, expected, problem, name):
    """Compare with a tolerance relative to at least 1, since a small result sums terms near 1."""
    assert found.shape == expected.shape, name
    scale = max(expected.abs().max().item() if expected.numel() else 0, 1)
    torch.testing.assert_close(
        found.double(),
        expected.double(),
        rtol=0,
        atol=4 * TOLERANCE[problem.dtype] * scale,
        msg=lambda text: f"{name}: {text}",
    )


@pytest.mark.parametrize("op", OPS)
@examples
@given(data=st.data())
def test_every_backend_agrees_with_the_reference(op, data):
    problem = data.draw(problems(op))
    arguments = problem.arguments()
    with reference_only():
        expected = results_and_gradients(op, converted(arguments, torch.float64))
    level = data.draw(one_of(*filter(runs_here, [*CPU_LEVELS, "sixteen-lanes"])), "level")
    for backend in backends_for(problem, [level, "emulated"]):
        for name, found in results(backend, problem, arguments).items():
            wanted = expected[name.replace("inference", "output")]
            assert_agree(found, wanted, problem, f"{name} on {backend}")


@pytest.mark.parametrize("op", RECURRENCES)
@examples
@given(data=st.data())
def test_chunks_equal_the_whole(op, data):
    # ForgetMult's state is its last output, which padding would set to zero.
    unpadded = {"pad": st.just(False)} if op is ops.forget_mult else {}
    problem = data.draw(problems(op, direction=one_of("forward", "reverse"), **unpadded))
    backend, arguments = any_backend(data, problem), problem.arguments()
    cuts = sorted(data.draw(st.lists(st.integers(0, problem.steps), min_size=1, max_size=3)))
    axes = problem.axes("steps")
    time = next(iter(axes.values()))
    pieces = {name: arguments[name].tensor_split(cuts, axis) for name, axis in axes.items()}
    order = -1 if arguments.get("reverse") or arguments.get("direction") == "reverse" else 1
    state_names = ["c0"] if op in (ops.sru, ops.qrnn) else ["h0", "c0"]

    chunks, carried, states = [], {}, []
    for i in range(len(cuts) + 1)[::order]:
        piece = {name: parts[i] for name, parts in pieces.items()}
        y, *states = outputs(backend, problem, arguments | piece | carried)
        chunks.append(y)
        if op is not ops.forget_mult:
            carried = dict(zip(state_names, states, strict=False))
        elif y.shape[time]:
            carried = {"h0": y.select(time, -1 if order == 1 else 0)}

    chunked = [torch.cat(chunks[::order], time), *states]
    for i, pair in enumerate(zip(chunked, outputs(backend, problem, arguments), strict=True)):
        assert_agree(*pair, problem, f"output {i}")


@pytest.mark.parametrize("op", RECURRENCES)
@examples
@given(data=st.data())
def test_a_row_does_not_depend_on_its_neighbours(op, data):
    problem = data.draw(problems(op, batch=st.integers(2, 10)))
    backend, row = any_backend(data, problem), data.draw(st.integers(0, problem.batch - 1), "row")
    arguments, axes = problem.arguments(), problem.axes("batch")
    alone, among_nans = dict(arguments), dict(arguments)
    for name, axis in axes.items():
        value = arguments[name]
        alone[name] = value.narrow(axis, row, 1)
        among_nans[name] = ~value if name == "pad" else torch.full_like(value, torch.nan)
        among_nans[name].narrow(axis, row, 1).copy_(alone[name])

    def rows(arguments, row):
        y, *states = outputs(backend, problem, arguments)
        return [y.select(next(iter(axes.values())), row), *(s.select(-2, row) for s in states)]

    expected = rows(arguments, row)
    assert_same_bits(dict(enumerate(rows(among_nans, row))), dict(enumerate(expected)))
    # Another batch size may take another schedule, which rounds differently.
    for i, pair in enumerate(zip(rows(alone, 0), expected, strict=True)):
        assert_agree(*pair, problem, f"output {i}")


@pytest.mark.parametrize("op", OPS)
@examples
@given(data=st.data())
def test_runs_repeat_bit_for_bit(op, data):
    problem = data.draw(problems(op))
    backend, arguments = any_backend(data, problem), problem.arguments()
    reordered = problem._replace(seed=problem.seed + 1000)
    assert_same_bits(results(backend, problem, arguments), results(backend, reordered, arguments))


@pytest.mark.parametrize("op", [op for op in RECURRENCES if op is not ops.forget_mult])
@examples
@given(data=st.data())
def test_saturated_gates_give_finite_results(op, data):
    problem = data.draw(problems(op, **{"activation": st.just("tanh")} if op is ops.elman else {}))
    backend, arguments = any_backend(data, problem), problem.arguments()
    if op is ops.sru:
        gates = arguments["u"].unflatten(2, (len(arguments["v"]) // 2, -1))[..., 1:3]
    else:
        gates = arguments["gates"]
    gates.copy_(1e4 * gates.sign())
    for name, found in results(backend, problem, arguments).items():
        assert found.isfinite().all(), name
