"""What a loop's source tells about it, before it has run."""

import ast
import enum
from collections.abc import Iterator
from dataclasses import dataclass

from trtrnn.loops.desugaring import PREFIX
from trtrnn.loops.liveness import Function, Liveness, Names, loaded, stored, walk

JOINS = ("cat", "concat", "concatenate")
_NEW_CONTAINERS = ("list", "dict", "defaultdict", "annotate")
_EXITS = {ast.Break: "break", ast.Return: "return", ast.Yield: "yield", ast.YieldFrom: "yield"}


class ListUse(enum.IntEnum):
    """The most that a loop does with the lists in a variable, or with a tensor that grows."""

    FILLS = 0
    PEEKS = 1
    """It reads the last item, tests whether there is one, or adds at the front."""
    READS = 2


@dataclass(frozen=True, eq=False)
class Site:
    """One loop of the user's."""

    file: str
    line: int
    carried: Names
    """The variables that the body may read before it assigns them."""
    kept: Names
    """The variables that the loop assigns, and that later code may read."""
    list_uses: dict[str, ListUse]
    private: Names
    """The variables whose lists nothing else holds, so that other objects may replace those."""
    has_fixed_count: bool
    """Whether the number of steps follows from the model alone, and from no argument."""
    obstacle: str | None
    attributes: Names = frozenset()
    """The names of the attributes that the body mentions."""
    updates: bool = False
    """Whether the body assigns a variable that it may have read first."""
    is_while: bool = False
    """Such a loop is only reported."""


class SiteReader:
    """Reads the loops of one function."""

    def __init__(self, function: ast.FunctionDef, file: str) -> None:
        self._function, self._file, self._liveness = function, file, Liveness(function)
        nodes = [*ast.walk(function)]
        self._parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        self._parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
        self._arguments = self._parameters - {"self"}

    def site(self, loop: ast.For) -> Site:
        carried = self._liveness.carried(loop)
        uses = dict.fromkeys(carried, ListUse.FILLS)
        for node in walk(loop.body):
            if isinstance(node, ast.Name) and node.id in uses:
                uses[node.id] = max(uses[node.id], self._use_of(node))
        return Site(
            self._file,
            loop.lineno,
            carried,
            self._liveness.kept(loop),
            uses,
            frozenset(name for name in carried if self._is_private(name, loop)),
            self._origins(loaded(loop.iter)).isdisjoint(self._arguments),
            next(_exits(loop.body), None),
            frozenset(node.attr for node in walk(loop.body) if isinstance(node, ast.Attribute)),
            bool(carried & stored(loop)),
        )

    def while_site(self, loop: ast.While) -> Site | None:
        """Return a site if the loop indexes something by a counter of its own."""
        nodes, none = [*walk(loop.body)], frozenset[str]()
        counters = stored(*(node.target for node in nodes if isinstance(node, ast.AugAssign)))
        indices = loaded(*(node.slice for node in nodes if isinstance(node, ast.Subscript)))
        if not (counters & indices and self._origins(loaded(loop)) & self._arguments):
            return None
        reason = "is a while loop of another form than `while t < n: ...; t += 1`"
        obstacle = next(_exits(loop.body), reason)
        return Site(self._file, loop.lineno, none, none, {}, none, False, obstacle, is_while=True)

    def _use_of(self, name: ast.Name) -> ListUse:
        node: ast.Name | ast.Subscript = name
        while isinstance(outer := self._parents[node], ast.Subscript) and outer.value is node:
            node = outer
        if isinstance(node.ctx, ast.Store):
            return ListUse.FILLS
        match outer, self._parents.get(outer):
            case ast.Attribute(attr="append" | "extend"), _:
                return ListUse.FILLS
            case ast.Attribute(attr="insert"), _:
                return ListUse.PEEKS
            case ast.BinOp(op=ast.Add()), ast.Assign(targets=[target]) if _same(target, node):
                return ListUse.FILLS if outer.left is node else ListUse.PEEKS
            case ast.List() | ast.Tuple(), ast.Call(func=ast.Attribute(attr=join)) if join in JOINS:
                return ListUse.FILLS
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]), _:
                return ListUse.FILLS
            case ast.If() | ast.IfExp() | ast.UnaryOp(op=ast.Not()), _ if node is name:
                is_test = getattr(outer, "test", node) is node
                return ListUse.PEEKS if is_test else ListUse.READS
        if isinstance(node, ast.Name) or isinstance(node.slice, ast.Slice):
            return ListUse.READS
        is_last = loaded(node.slice) or ast.unparse(node.slice) in ("-1", "0")
        return ListUse.PEEKS if is_last else ListUse.READS

    def _is_private(self, name: str, loop: ast.For) -> bool:
        if name.startswith(PREFIX):
            return True
        if name in self._parameters | self._liveness.shared or name not in stored(self._function):
            return False
        for node in ast.walk(self._function):
            if isinstance(node, ast.Name) and node.id == name and node.lineno <= _end_of(loop):
                is_store = isinstance(node.ctx, ast.Store)
                if not (self._gets_new(node) if is_store else self._use_of(node) < ListUse.READS):
                    return False
        return True

    def _gets_new(self, target: ast.Name) -> bool:
        """Return whether this assignment gives a variable a container that nothing else holds."""
        value: ast.expr | None = None
        match self._parents[target], self._parents.get(self._parents[target]):
            case ast.AugAssign(), _:
                return True
            case ast.Assign(targets=[_], value=value) | ast.AnnAssign(value=value), _:
                pass
            case ast.Tuple(elts=names), ast.Assign(targets=[_], value=ast.Tuple(elts=values)):
                value = dict(zip(names, values, strict=False)).get(target)
        if isinstance(value, ast.Call):
            return ast.unparse(value.func).rpartition(".")[2] in _NEW_CONTAINERS
        return isinstance(value, ast.List | ast.ListComp | ast.Dict | ast.DictComp | ast.BinOp)

    def _origins(self, names: Names) -> Names:
        """Return these variables, and all from which the function computes them."""
        found = names
        for node in ast.walk(self._function):
            if isinstance(node, ast.For) and (stored(node) | _appended_to(node)) & names:
                found |= loaded(node.iter)
            elif isinstance(node, ast.Assign | ast.AnnAssign) and stored(node) & names:
                found |= loaded(node)
        return names if found == names else self._origins(found)


def _appended_to(loop: ast.For) -> Names:
    methods = (node for node in ast.walk(loop) if isinstance(node, ast.Attribute))
    return loaded(*(method.value for method in methods if method.attr in ("append", "insert"))) - {
        "self"
    }


def _exits(nodes: list[ast.stmt] | Iterator[ast.AST], *, is_inner: bool = False) -> Iterator[str]:
    """Yield a reason for each statement that can leave a loop with this body."""
    for node in nodes:
        if (word := _EXITS.get(type(node))) and not (is_inner and word == "break"):
            yield f"has a {word} in line {getattr(node, 'lineno', 0)}"
        elif not isinstance(node, Function):
            is_loop = isinstance(node, ast.For | ast.While)
            yield from _exits(ast.iter_child_nodes(node), is_inner=is_inner or is_loop)


def _same(first: ast.AST, second: ast.AST) -> bool:
    return ast.unparse(first) == ast.unparse(second)


def _end_of(loop: ast.For) -> int:
    return loop.end_lineno or loop.lineno
