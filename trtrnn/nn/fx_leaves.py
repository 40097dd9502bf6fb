"""Making `torch.fx.symbolic_trace` record a call of one of our layers as a single node."""

import functools

from torch import fx, nn


def register_leaves() -> None:
    """Extend the rule by which the tracer leaves torch.nn's layers whole to ours.

    It has no registry for this. A layer cannot add its own node either, since by then the tracer
    has run the layer's hooks on proxies.
    """
    torch_rule = fx.Tracer.is_leaf_module

    @functools.wraps(torch_rule)
    def is_leaf_module(self: fx.Tracer, m: nn.Module, module_qualified_name: str) -> bool:
        # The class of a converted subclass belongs to the user, but its `forward` is ours.
        home = str(getattr(m.forward, "__module__", ""))
        return home.startswith("trtrnn.nn.") or torch_rule(self, m, module_qualified_name)

    fx.Tracer.is_leaf_module = is_leaf_module  # type: ignore[method-assign]
