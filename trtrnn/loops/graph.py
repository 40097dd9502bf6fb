"""One step of a loop as a list of PyTorch's calls. Equal steps have equal graphs."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

# An argument is (Tensor, a value's number), (a container's type, its items), (type, constant), or
# (Operand or Extent, an index among the step's Python numbers).
Argument = tuple[type, Any]


class Operand:
    """Marks a Python number in arithmetic. It is kept beside the graph, since it may vary."""


class Extent:
    """Marks a Python number in a shape, which is kept there too."""


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Argument
    """This is (args, kwargs)."""
    operands: tuple[int, ...]
    results: tuple[int, ...]
    changed: tuple[int, ...] = ()
    """The values that it changes in place, views included."""
    drops_gradient: bool = False

    @property
    def name(self) -> str:
        return name_of(self.function)


class Graph(NamedTuple):
    """Tensors are numbered. One that is no result, frame or state is a constant."""

    calls: tuple[Call, ...]
    frames: tuple[int, ...]
    """The values that are a step of a sequence."""
    states: tuple[tuple[int, int], ...]
    """Each state's value before the step and after it."""
    outputs: tuple[int, ...]
    """The values of which all steps are needed."""
    leftovers: tuple[int, ...]
    """The values of which the last step is needed."""
    ranks: tuple[int, ...]


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def encoded(tree: Any, leaf: Callable[[Any], Argument]) -> Argument:
    kind = type(tree)
    if isinstance(tree, tuple | list):
        return kind, tuple([encoded(item, leaf) for item in tree])
    if kind is dict:
        return dict, tuple([encoded(pair, leaf) for pair in tree.items()])
    if kind is slice:
        return slice, tuple([encoded(item, leaf) for item in (tree.start, tree.stop, tree.step)])
    if dataclasses.is_dataclass(kind):
        return kind, tuple([encoded(getattr(tree, f.name), leaf) for f in dataclasses.fields(kind)])
    return leaf(tree)


def is_container(kind: type) -> bool:
    return issubclass(kind, tuple | list | slice) or kind is dict or dataclasses.is_dataclass(kind)


def decoded(argument: Argument, value: Callable[[int], Any], numbers: Sequence[Any]) -> Any:
    kind, content = argument
    if kind is Tensor:
        return value(content)
    if kind in (Operand, Extent):
        return numbers[content]
    if not is_container(kind):
        return content
    items = [decoded(item, value, numbers) for item in content]
    if dataclasses.is_dataclass(kind):
        record = object.__new__(kind)
        for field, item in zip(dataclasses.fields(kind), items, strict=True):
            object.__setattr__(record, field.name, item)
        return record
    return kind(*items) if kind is slice or hasattr(kind, "_fields") else kind(items)


def leaves_of(argument: Argument) -> Iterator[Argument]:
    kind, content = argument
    if is_container(kind):
        yield from (leaf for item in content for leaf in leaves_of(item))
    else:
        yield argument


def tensors_of(result: Any) -> Sequence[Tensor]:
    """Return the tensors that a call returned."""
    items = result if isinstance(result, tuple | list) else [result]
    return [item for item in items if isinstance(item, Tensor)]
