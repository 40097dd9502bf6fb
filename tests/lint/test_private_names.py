"""The contract that `make lint` uses to keep private names inside their package."""

import pytest

from tests.lint.private_names import private_imports


@pytest.mark.parametrize(
    ("source", "is_refused"),
    [
        ("from trtrnn.ops._lstm import reference", True),
        ("from trtrnn.ops import _lstm", True),
        ("import trtrnn.ops._lstm", True),
        ("def f():\n    from trtrnn.ops.launcher import (\n        _plan,\n    )", True),
        ("from trtrnn.nn._sru import SRU", False),
        ("from trtrnn.ops import lstm", False),
        ("from torch.utils import _pytree", False),
    ],
)
def test_only_another_packages_private_names_are_refused(source, is_refused):
    assert any(private_imports(source, "trtrnn.nn")) == is_refused
