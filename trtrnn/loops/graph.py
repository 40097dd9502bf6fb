"""One step of a loop as a list of PyTorch's calls. Equal steps have equal graphs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

# An argument is (Tensor, a value's number), (a container's type, its items) or (type, constant).
Argument = tuple[type, Any]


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
    return leaf(tree)


def is_container(kind: type) -> bool:
    return issubclass(kind, tuple | list | dict | slice)


def decoded(argument: Argument, value: Callable[[int], Any]) -> Any:
    kind, content = argument
    if kind is Tensor:
        return value(content)
    if not is_container(kind):
        return content
    items = [decoded(item, value) for item in content]
    return kind(*items) if kind is slice or hasattr(kind, "_fields") else kind(items)


def constants_in(argument: Argument) -> Iterator[Any]:
    kind, content = argument
    if is_container(kind):
        yield from (constant for item in content for constant in constants_in(item))
    elif kind is not Tensor:
        yield content


def tensors_of(result: Any) -> Sequence[Tensor]:
    """Return the tensors that a call returned."""
    items = result if isinstance(result, tuple | list) else [result]
    return [item for item in items if isinstance(item, Tensor)]
