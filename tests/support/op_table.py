"""Values for an op's attributes, from the ranges that the op table gives."""

from tests.support.programs import lstm
from trtrnn.cell.encoding import encode

EXAMPLE_LIST = (2, 1, 3)
EXAMPLE_PROGRAM = encode(lstm(5, 7))


def is_size(spec):
    """Tell an attribute that holds a size from one that chooses among a few options."""
    return not spec.is_list and spec.max - spec.min > 100


def usual_value(spec):
    if spec.name == "program":
        return EXAMPLE_PROGRAM
    # A size that must be positive starts at 7, which leaves room for smaller ones.
    return EXAMPLE_LIST if spec.is_list else 7 if is_size(spec) and spec.min else spec.min


def other_values(spec):
    if spec.is_list:
        return []
    return [usual_value(spec) + 3] if is_size(spec) else range(spec.min + 1, spec.max + 1)


def configurations(op):
    """Yield the usual attributes, then each change to one of them, with words for the change."""
    usual = tuple(map(usual_value, op.attributes))
    yield None, usual
    for index, spec in enumerate(op.attributes):
        for value in other_values(spec):
            condition = f"`{spec.name}` {'> 0' if is_size(spec) else f'= {value}'}"
            yield condition, (*usual[:index], value, *usual[index + 1 :])
