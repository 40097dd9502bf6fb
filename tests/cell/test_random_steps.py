"""Steps that are put together at random have the results and gradients of autograd, in float64."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.cell.loops import assert_same_as_loop, random
from tests.cell.test_operators import OPERATORS, WIDTH
from tests.ops.test_properties import examples

COMBINATIONS = torch.add, torch.sub, torch.mul, lambda a, b: torch.cat([a[:, 5:], b[:, :5]], 1)
PRODUCTS = lambda v, w: v @ w, lambda v, w: v @ w.T
# Where these jump, the last bit of their operand would decide the result.
JUMPS = {"sign", "floor", "ceil", "round", "trunc", "frac", "hardshrink"}

# A line combines two earlier values, counted from the latest, and applies an operator to that.
earlier = st.integers(0, 5)
operators = st.sampled_from([f for name, f in OPERATORS.items() if name not in JUMPS])
lines = st.tuples(
    earlier, earlier, st.sampled_from(COMBINATIONS), st.sampled_from(PRODUCTS) | operators
)


@examples
@given(
    st.lists(lines, min_size=2, max_size=7),
    st.lists(earlier, min_size=4, max_size=4),
    st.integers(1, 5),
    st.booleans(),
    st.booleans(),
)
def test_a_random_step_matches_autograd(program, results, batch, reverse, has_masks):
    torch.manual_seed(0)
    weights = [random(WIDTH, WIDTH, scale=0.3) for _ in range(2)]

    def step(states, xs):
        values = [*states, *xs]
        for number, (a, b, combine, operator) in enumerate(program):
            pair = (values[-1 - each % len(values)] for each in (a, b))
            # The offset keeps the operand off 0, where operators have no single derivative.
            values.append(operator(combine(*pair) + 0.01, weights[number % 2]).tanh())
        chosen = [values[-1 - each % len(values)] for each in results]
        return chosen[:2], chosen[2:]

    masks = {"lengths": torch.randint(5, (batch,)), "resets": torch.rand(4, batch) < 0.3}
    init, xs = [random(batch, WIDTH) for _ in "hc"], [random(4, batch, WIDTH) for _ in "xz"]
    assert_same_as_loop(
        step, init, xs, weights, 1e-8, reverse=reverse, **masks if has_masks else {}
    )
