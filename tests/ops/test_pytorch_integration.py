"""Every op works with autograd, torch.func, torch.compile, autocast and other devices."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.cases import ALL_CASES, ONE_OF_EACH, each
from tests.support.compare import (
    as_list,
    assert_close,
    converted,
    differentiable,
    results_and_gradients,
)


def as_function(op, arguments):
    leaves = differentiable(arguments)
    return lambda *t: op(**arguments | dict(zip(leaves, t, strict=True))), list(leaves.values())


@each(ALL_CASES)
def test_gradcheck(device, case):
    arguments = converted(case.arguments(3, 2, 2, torch.float64), device)
    assert torch.autograd.gradcheck(
        *as_function(case.op, arguments), check_forward_ad=True, fast_mode=True
    )


@each(ONE_OF_EACH)
def test_second_derivatives_are_right(case):
    assert torch.autograd.gradgradcheck(
        *as_function(case.op, case.arguments(3, 2, 2, torch.float64)), fast_mode=True
    )


@each(ONE_OF_EACH)
def test_torch_func_gives_autograds_gradient(case):
    function, leaves = as_function(case.op, case.arguments(3, 2, 4, torch.float64))

    def loss(*tensors):
        return as_list(function(*tensors))[0].square().sum()

    assert_close(torch.func.grad(loss)(*leaves), torch.autograd.grad(loss(*leaves), leaves[0])[0])


class NativeCalls(TorchDispatchMode):
    def __enter__(self):
        self.calls = []
        return super().__enter__()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "trtrnn":
            self.calls.append((op, arguments))
        return op(*arguments, **keywords or {})


@each(ONE_OF_EACH)
def test_opcheck(device, case):
    # With bfloat16 inputs the states are float32, which the fake implementations must get right.
    arguments = converted(case.arguments(5, 3, 4, torch.bfloat16), device)
    with NativeCalls() as seen:
        case.op(**arguments)
        results_and_gradients(case.op, arguments)
    assert len(seen.calls) == 3  # These are inference, training and backward.
    for position, (op, given) in enumerate(seen.calls):
        fresh = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda t, trains=position == 1: t.detach().requires_grad_(trains and t.requires_grad),
            given,
        )
        assert set(torch.library.opcheck(op, fresh).values()) == {"SUCCESS"}


@each(ONE_OF_EACH)
def test_compiles_whole_once_for_all_lengths_and_batches(device, case):
    torch.compiler.reset()
    compiled = torch.compile(case.op, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, steps, batch in [("default", 5, 3), ("fail_on_recompile", 9, 6)]:
        arguments = converted(case.arguments(steps, batch, 7), device)
        with torch.compiler.set_stance(stance):
            found = results_and_gradients(compiled, arguments)
        for name, expected in results_and_gradients(case.op, arguments).items():
            assert_close(found[name], expected, name=name)


@each(ONE_OF_EACH)
def test_autocast_follows_the_first_input(device, case):
    arguments = converted(case.arguments(6, 2, 8, torch.bfloat16), device)
    first = next(iter(arguments))
    with torch.autocast(device, torch.bfloat16):
        found = case.op(**converted(arguments, torch.float32) | {first: arguments[first]})
    for actual, expected in zip(as_list(found), as_list(case.op(**arguments)), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@each(ONE_OF_EACH)
def test_a_device_without_kernels_uses_the_reference(case):
    arguments = case.arguments(5, 3, 4)
    with NativeCalls() as seen:
        found = results_and_gradients(case.op, converted(arguments, "meta"))
    assert not seen.calls
    for name, expected in results_and_gradients(case.op, arguments).items():
        assert (found[name].shape, found[name].is_meta) == (expected.shape, True)
