"""Which variables a function may still read, at the start of a loop's body and after the loop."""

import ast
from collections.abc import Iterable, Iterator, Sequence

Names = frozenset[str]
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Liveness:
    """Where the flow of control is hard to follow, every variable counts as live."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self._all = loaded(function)
        nodes = [*ast.walk(function)][1:]
        self.shared = loaded(*(n for n in nodes if isinstance(n, Function | ast.GeneratorExp))) | {
            name for node in nodes if isinstance(node, ast.Nonlocal) for name in node.names
        }
        """The variables that other functions can read at any time."""
        self._after: dict[ast.stmt, Names] = {}
        self._before(function.body, frozenset())

    def carried(self, loop: ast.For) -> Names:
        """Return the variables that the body may read before it assigns them."""
        after, self._after = self._after, {}
        names = self._before(loop.body, frozenset()) & loaded(*loop.body)
        self._after = after
        return names - stored(loop.target)

    def kept(self, loop: ast.For) -> Names:
        """Return the variables that the loop assigns, and that later code may read."""
        return stored(loop) & (self._after.get(loop, self._all) | self.shared)

    def _before(self, block: Sequence[ast.stmt], live: Names) -> Names:
        for statement in reversed(block):
            live = self._before_one(statement, live)
        return live

    def _before_one(self, node: ast.stmt, live: Names) -> Names:
        match node:
            case ast.If():
                taken, other = self._before(node.body, live), self._before(node.orelse, live)
                return loaded(node.test) | taken | other
            case ast.For():
                self._after[node] = live = live | self._before(node.orelse, live)
                again = self._before(node.body, live) - stored(node.target)
                self._before(node.body, live | again)
                return live | again | loaded(node.iter, node.target)
            case ast.With():
                return loaded(*node.items) | self._before(node.body, live)
            case ast.Assign(targets=targets):
                return live - stored(*targets) | loaded(node)
            case ast.AnnAssign(target=target, value=ast.expr()):
                return live - stored(target) | loaded(node)
            case ast.Return():
                return loaded(node)
        jumps = any(isinstance(inner, ast.Break | ast.Continue) for inner in ast.walk(node))
        return self._all if jumps else live | loaded(node)


def walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (inner for node in nodes for inner in ast.walk(node))


def loaded(*nodes: ast.AST) -> Names:
    updated = {node.target for node in walk(nodes) if isinstance(node, ast.AugAssign)}
    names = (node for node in walk(nodes) if isinstance(node, ast.Name))
    return frozenset(n.id for n in names if not isinstance(n.ctx, ast.Store) or n in updated)


def stored(*nodes: ast.AST) -> Names:
    names = (node for node in walk(nodes) if isinstance(node, ast.Name))
    return frozenset(name.id for name in names if isinstance(name.ctx, ast.Store))
