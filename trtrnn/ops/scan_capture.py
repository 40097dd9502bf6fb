"""Letting torch.compile keep a `scan` inside its graph.

Dynamo cannot follow our tracer. So it traces one call of the step itself, between two marks, into a
graph whose inputs are all that the step reads. Its backend then meets that graph, and scans it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch.utils import _pytree as pytree

Leaves = list[Tensor | None]


def captured_scan(step: Any, init: Any, xs: Any, options: dict[str, Any]) -> Any:
    """Return what `scan` does with these arguments. Only Dynamo calls this."""
    _allow_marks()
    return dynamo_bypassing_wrapper(_over_time, _one_step, step, init, xs, options)


def _allow_marks() -> None:
    # Doing this at import would load the compiler.
    torch.compiler.allow_in_graph([_begin, _end])


# Dynamo must call this function instead of tracing it. See the same mark in `shape_rules`.
_allow_marks._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _one_step(step: Any, init: Any, xs: Any, options: dict[str, Any]) -> Any:
    (states, state_nesting), (sequences, x_nesting) = map(pytree.tree_flatten, (init, xs))
    states, frames = _begin(states, sequences, **options)
    new, y = step(state_nesting.unflatten(states), x_nesting.unflatten(frames))
    outputs, y_nesting = pytree.tree_flatten(y)
    finals, ys = _end(state_nesting.flatten_up_to(new), outputs, sequences)
    return state_nesting.unflatten(finals), y_nesting.unflatten(ys)


def _begin(states: Leaves, sequences: Leaves, **options: Any) -> Any:
    """Mark the start of a step. This and `_end` run only on fake tensors, for their shapes."""
    frames = pytree.tree_map_only(Tensor, lambda x: x.sum(0, dtype=x.dtype), sequences)
    return pytree.tree_map_only(Tensor, torch.clone, states), frames


def _end(states: Leaves, outputs: Leaves, sequences: Leaves) -> Any:
    steps = next(x.shape[0] for x in sequences if x is not None)
    ys = pytree.tree_map_only(Tensor, lambda y: y.expand(steps, *y.shape), outputs)
    fresh = functools.partial(torch.clone, memory_format=torch.contiguous_format)
    return pytree.tree_map_only(Tensor, fresh, (states, ys))


def _over_time(traced: Any) -> Callable[..., Any]:
    """Return the function that runs in place of `_one_step`, or of the graph made from it."""
    from trtrnn.ops._scan import scan

    if not isinstance(traced, fx.GraphModule):  # The step broke the graph.
        return lambda step, init, xs, options: scan(step, init, xs, **options)
    if "scanning" not in traced.meta:
        traced.meta["scanning"] = _with_scan(traced, scan)
    scanning: Callable[..., Any] = traced.meta["scanning"]
    return scanning


def _with_scan(traced: fx.GraphModule, scan: Callable[..., Any]) -> Callable[..., Any]:
    """Return the graph as a function in which a scan replaces the marks and all between them."""
    *nodes, output = traced.graph.nodes
    first, last = ([node.target for node in nodes].index(mark) for mark in (_begin, _end))
    before, begin, between, end = nodes[:first], nodes[first], nodes[first + 1 : last], nodes[last]
    inputs = traced.graph.find_nodes(op="placeholder")
    read = [n for n in before if n.users.keys() & between or n in pytree.tree_leaves(end.args[:2])]
    arguments = _part_of(traced, inputs, before, (read, begin.args, begin.kwargs))
    step = _part_of(traced, [*read, begin], between, end.args[:2])
    results = _part_of(traced, [*inputs, end], nodes[last:], output.args[0])

    def run(*values: Any) -> Any:
        closed_over, (init, xs), options = arguments(*values)
        return results(*values, scan(lambda *pair: step(*closed_over, pair), init, xs, **options))

    return run


def _part_of(
    traced: fx.GraphModule, inputs: Sequence[fx.Node], body: Sequence[fx.Node], outputs: Any
) -> Callable[..., Any]:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in body:
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(outputs, copies.__getitem__))
    return fx.GraphModule(traced, graph).forward
