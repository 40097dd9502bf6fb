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


def captured(
    scan: Callable[..., Any], step: Any, init: Any, xs: Any, **options: Any
) -> tuple[Any, Any]:
    """Return what `scan` does with these arguments. Only Dynamo calls this."""
    _allow_marks()
    over_time = functools.partial(_over_time, scan)
    state, ys = dynamo_bypassing_wrapper(over_time, _one_step, step, init, xs, options)
    return state, ys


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


def _over_time(scan: Callable[..., Any], traced: Any) -> Callable[..., Any]:
    """Return the function that runs in place of `_one_step`, or of the graph made from it."""
    if not isinstance(traced, fx.GraphModule):  # The step broke the graph.
        return lambda step, init, xs, options: scan(step, init, xs, **options)
    *nodes, output = traced.graph.nodes
    first, last = ([node.target for node in nodes].index(mark) for mark in (_begin, _end))
    begin, end = nodes[first], nodes[last]
    # Dynamo passes a float that may change in a tensor. It is a number again before the step.
    floats = [n for n in nodes if n.target == "item" and n.all_input_nodes[0].op == "placeholder"]
    between = [node for node in nodes[first + 1 : last] if node not in floats]
    results = end.args[:2]
    read = {*pytree.tree_leaves(results), *(n for node in between for n in node.all_input_nodes)}

    def run(*inputs: Any) -> Any:
        known = dict(zip(nodes, inputs, strict=False))
        before = [*nodes[len(inputs) : first], *floats]
        (init, xs), options = _evaluate(traced, before, known, (begin.args, begin.kwargs))
        closed_over = {node: value for node, value in known.items() if node in read}

        def step(*frame: Any) -> Any:
            return _evaluate(traced, between, {**closed_over, begin: frame}, results)

        known[end] = scan(step, init, xs, **options)
        return _evaluate(traced, nodes[last + 1 :], known, output.args[0])

    return run


def _evaluate(
    traced: fx.GraphModule, nodes: Sequence[fx.Node], known: dict[fx.Node, Any], results: Any
) -> Any:
    interpreter = fx.Interpreter(traced, garbage_collect_values=False)
    interpreter.env = known
    for node in nodes:
        known[node] = interpreter.run_node(node)
    return fx.map_arg(results, known.__getitem__)
