"""Mending two faults of PyTorch's exporter that no rewriting of the model can avoid."""

import contextlib
from collections.abc import Iterator
from unittest import mock

from onnxscript.rewriter.pattern import Constant
from onnxscript.rewriter.rules.common import _no_op
from torch.fx.experimental.symbolic_shapes import DimConstraints


@contextlib.contextmanager
def keeping_epsilons() -> Iterator[None]:
    """Keep the small numbers that guard a division or a logarithm, or silence would give NaN.

    The optimizer removes `x + 0` and `x * 1`, and takes 1e-8 for 0.
    """
    nodes = (node for rule in _no_op.rules for node in rule._target_pattern)
    with contextlib.ExitStack() as patches:
        for number in (v for node in nodes for v in node.inputs if isinstance(v, Constant)):
            patches.enter_context(mock.patch.multiple(number, _rel_tol=0, _abs_tol=0))
        yield


@contextlib.contextmanager
def allowing_unsolved_sizes() -> Iterator[None]:
    """Go on if SymPy cannot solve for a size, as when a skip connection spans two strides.

    The solution serves only to suggest `dynamic_shapes` in an error.
    """
    solve = DimConstraints.solve

    def solve_if_possible(constraints: DimConstraints) -> None:
        with contextlib.suppress(NotImplementedError):
            solve(constraints)

    with mock.patch.object(DimConstraints, "solve", solve_if_possible):
        yield
