"""The part of a step that reads no state and no input, such as `-exp(A)` or a masked weight.

It may use any of PyTorch's operators, since it is recorded as they are and runs once for a call.
"""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from trtrnn.cell.errors import Refusal

aten = torch.ops.aten


def storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def tensors_in(*trees: Any) -> Iterator[Tensor]:
    return (leaf for leaf in pytree.tree_leaves(trees) if isinstance(leaf, Tensor))


def key_of(tensor: Tensor) -> Hashable:
    """Return what is equal for tensors that are the same memory, read in the same way."""
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class Weights:
    """A graph of operators on the tensors that the step closes over.

    A tensor that depends on none of those is a literal, whose value is kept in the graph.
    """

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self._nodes: dict[Hashable, fx.Node] = {}
        self._owners: dict[int, fx.Node] = {}
        self._frozen: set[int] = set()

    def add_input(self, tensor: Tensor, name: str, *, writable: bool = False) -> fx.Node:
        if not writable:
            self.freeze(tensor)
        return self._bind(tensor, self.graph.placeholder(name))

    def is_computed(self, tensor: Tensor) -> bool:
        """Return whether the tensor may have other values in a later call."""
        return storage_of(tensor) in self._owners

    def has_gradient(self, node: fx.Node) -> bool:
        inputs = (each for each in self.needed_for([node]) if each.op == "placeholder")
        return any(each.meta["val"].requires_grad for each in inputs)

    def freeze(self, tensor: Tensor) -> None:
        """Refuse later changes in place, since a program reads only the tensor's last value."""
        self._frozen.add(storage_of(tensor))

    def check_writable(self, tensor: Tensor) -> None:
        if storage_of(tensor) in self._frozen:
            raise Refusal(
                "changes a parameter, a buffer or a tensor from outside the step in place. Pass "
                "what changes from step to step in the state"
            )

    def node_of(self, tensor: Tensor) -> fx.Node:
        if (node := self._nodes.get(key_of(tensor))) and self.is_computed(tensor):
            return node
        if self.is_computed(tensor):
            raise Refusal("reads a tensor's memory in a way that cannot be traced")
        node = self.graph.get_attr("literal")
        node.meta["val"] = tensor.detach().clone()
        return node

    def contiguous_owner(self, tensor: Tensor) -> fx.Node | None:
        """Return the node of which a contiguous tensor is only a reshaped view, if there is one."""
        node = self._owners.get(storage_of(tensor))
        owner = node.meta["val"] if node else None
        if owner is None or not owner.is_contiguous() or owner.numel() != tensor.numel():
            return None
        return node

    def call(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Run an operator, and record it unless all its arguments are literals."""
        if not any(map(self.is_computed, tensors_in(args, kwargs))):
            return func(*args, **kwargs)
        if (
            func._schema.is_mutable
            and isinstance(args[0], Tensor)
            and not self.is_computed(args[0])
        ):
            self._adopt(args[0])
        recorded = pytree.tree_map_only(Tensor, self.node_of, (args, kwargs))
        recorded[1].pop("device", None)  # The graph runs on the device of its inputs.
        node = self.graph.call_function(func, *recorded)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self._bind(result, node)
        else:
            for index, item in enumerate(result or ()):
                if isinstance(item, Tensor):
                    self._bind(item, self.graph.call_function(operator.getitem, (node, index)))
        return result

    def function(
        self, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node | None], device: torch.device
    ) -> Callable[..., Sequence[Any]]:
        """Return a function that computes these nodes from those, and nothing else."""
        graph, literals, needed = fx.Graph(), {}, self.needed_for(outputs)
        copies = {node: graph.placeholder(node.name) for node in inputs}
        for node in self.graph.nodes:
            if node in needed and node.op == "get_attr":
                literals[node.name] = node.meta["val"].to(device)
                # This tells a compiler that the real tensor among its fake ones is a constant.
                literal = graph.get_attr(node.name)
                copies[node] = graph.call_function(aten.lift_fresh.default, (literal,))
            elif node in needed and node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta = {}
        graph.output([node and copies[node] for node in outputs])
        return fx.GraphModule(literals, graph).forward

    def needed_for(self, outputs: Sequence[fx.Node | None]) -> set[fx.Node]:
        """Return the nodes that the outputs read, and those that change any of them in place."""
        needed = set(filter(None, outputs))
        storages = set(map(storage_of_node, needed))
        for node in reversed(self.graph.nodes):
            writes = node.op == "call_function" and node.is_impure()
            if node in needed or (writes and storage_of_node(node) in storages):
                needed.update([node, *node.all_input_nodes])
                storages.update(map(storage_of_node, node.all_input_nodes))
        return needed

    def _adopt(self, tensor: Tensor) -> None:
        """Turn a literal into a copy that the graph makes, so that it can be written to."""
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        whole = tensor.as_strided((count,), (1,), 0)
        self._bind(whole, self.graph.call_function(aten.clone.default, (self.node_of(whole),)))
        for view in (tensor, tensor._base):
            if view is not None:
                layout = view.shape, view.stride(), view.storage_offset()
                self.call(aten.as_strided.default, whole, *layout)

    def _bind(self, tensor: Tensor, node: fx.Node) -> fx.Node:
        node.meta["val"] = tensor
        self._nodes.setdefault(key_of(tensor), node)
        self._owners.setdefault(storage_of(tensor), node)
        return node


def storage_of_node(node: fx.Node) -> int | None:
    return storage_of(node.meta["val"]) if "val" in node.meta else None
