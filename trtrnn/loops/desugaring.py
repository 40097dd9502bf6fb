"""Writing list comprehensions and counted `while` loops as the `for` loops that they stand for."""

import ast
import copy
import itertools
from typing import Any

from trtrnn.loops.liveness import loaded, stored, walk

PREFIX = "_trtrnn_"
HOOKS = f"{PREFIX}hooks"


def template(code: str, place: ast.AST, **holes: Any) -> Any:
    """Parse statements that lie at `place`, with nodes for the names in `holes`.

    A list of statements takes the place of a name that stands alone.
    """

    class Filler(ast.NodeTransformer):
        def visit_Expr(self, node: ast.Expr) -> Any:
            block = holes.get(node.value.id) if isinstance(node.value, ast.Name) else None
            return block if isinstance(block, list) else self.generic_visit(node)

        def visit_Name(self, node: ast.Name) -> Any:
            return holes.get(node.id, node)

    tree = ast.parse(code)
    for node in ast.walk(tree):
        ast.copy_location(node, place)
    return Filler().visit(tree).body


def expression(code: str, place: ast.AST, **holes: ast.AST) -> ast.expr:
    found: ast.expr = template(code, place, **holes)[0].value
    return found


class Desugarer(ast.NodeTransformer):
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self.counted: set[ast.While] = set()
        """The loops that now run only if their bounds are no integers."""

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        return node

    def visit_Assign(self, node: ast.Assign | ast.Return) -> Any:
        before: list[ast.stmt] = []
        if node.value:
            node.value = self._without_comprehensions(node.value, before)
        return [*before, node]

    visit_Return = visit_Assign

    def _without_comprehensions(self, node: ast.expr, before: list[ast.stmt]) -> ast.expr:
        """Move comprehensions into loops before the statement, with all that precedes them."""
        if isinstance(node, ast.ListComp) and _is_simple(node):
            [source], result = node.generators, self._new_name()
            own = stored(source.target)
            for name in walk([source.target, node.elt]):
                if isinstance(name, ast.Name) and name.id in own:
                    name.id = f"{result}_{name.id}"
            code = f"{result} = []\nfor TARGET in SOURCE: {result}.append(ITEM)"
            before += template(code, node, TARGET=source.target, SOURCE=source.iter, ITEM=node.elt)
            return expression(result, node)
        parts = _parts_in_order(node)
        while parts and not any(map(_is_simple, ast.walk(parts[-1]))):
            parts.pop()
        for part in parts:
            value, temporary = self._without_comprehensions(part, before), self._new_name()
            if part is not parts[-1]:
                before += template(f"{temporary} = VALUE", part, VALUE=value)
                value = expression(temporary, part)
            _Replacer(part, value).generic_visit(node)
        return node

    def _new_name(self) -> str:
        return f"{PREFIX}{next(self._numbers)}"

    def visit_While(self, node: ast.While) -> Any:
        """Rewrite `while t < end: ...; t += 1`, if nothing else can change t or end."""
        self.generic_visit(node)
        match node.test, node.body[-1]:
            case (
                ast.Compare(left=ast.Name(id=t), ops=[ast.Lt()], comparators=[end]),
                ast.AugAssign(target=ast.Name(id=counter), op=ast.Add(), value=ast.Constant(1)),
            ) if t == counter and _is_size(end) and not node.orelse:
                jumps = any(isinstance(inner, ast.Continue) for inner in walk(node.body))
                changed = stored(*node.body[:-1]) | _resizable(node.body, end)
                if not (jumps or t in loaded(end) or changed & (loaded(end) | {t})):
                    code = f"""
if {HOOKS!r}.are_integers({t}, END):
    for {t} in range({t}, STOP): BODY
else: LOOP"""
                    stop, body = copy.deepcopy((end, node.body))
                    self.counted.add(node)
                    return template(code, node.test, END=end, STOP=stop, BODY=body, LOOP=[node])
        return node


class _Replacer(ast.NodeTransformer):
    def __init__(self, old: ast.expr, new: ast.expr) -> None:
        self._old, self._new = old, new

    def visit(self, node: ast.AST) -> Any:
        return self._new if node is self._old else self.generic_visit(node)


def _parts_in_order(node: ast.expr) -> list[ast.expr]:
    """Return the first parts of an expression that are always computed, in their order."""
    parts: list[ast.expr] = []
    match node:
        case ast.Call(func=function, args=args, keywords=keywords):
            parts = [] if _is_dotted_name(function) else [function]
            parts += [*args, *(keyword.value for keyword in keywords)]
        case ast.Tuple(elts=items) | ast.List(elts=items):
            parts = [*items]
        case ast.Attribute(value=first) | ast.Subscript(value=first):
            parts = [first]
        case ast.BinOp(left=left, right=right):
            parts = [left, right]
    return list(itertools.takewhile(lambda part: not isinstance(part, ast.Starred), parts))


def _is_dotted_name(node: ast.expr) -> bool:
    return (
        _is_dotted_name(node.value) if isinstance(node, ast.Attribute) else type(node) is ast.Name
    )


def _is_size(node: ast.expr) -> bool:
    match node:
        case ast.BinOp(left=left, right=right):
            return _is_size(left) and _is_size(right)
        case ast.Call(func=ast.Attribute(value=ast.Name(), attr="size")):
            return True
        case ast.Subscript(value=ast.Attribute(value=ast.Name(), attr="shape")):
            return True
        case ast.Call(func=ast.Name(id="len"), args=[ast.Name() | ast.Subscript()]):
            return True
    return isinstance(node, ast.Name | ast.Constant)


def _resizable(body: list[ast.stmt], end: ast.expr) -> frozenset[str]:
    """Return the variables that the body does more with than index, if `end` takes a `len`."""
    reads = (n for n in walk(body) if isinstance(n, ast.Subscript) and isinstance(n.ctx, ast.Load))
    indexed = {read.value for read in reads}
    others = (node for node in walk(body) if isinstance(node, ast.Name) and node not in indexed)
    return loaded(*others) & loaded(end) - {"len"} if "len" in loaded(end) else frozenset()


def _is_simple(node: ast.AST) -> bool:
    """Return whether this is a list comprehension with one `for`, no `if` and no inner scope."""
    if not isinstance(node, ast.ListComp) or len(node.generators) > 1 or node.generators[0].ifs:
        return False
    return not any(isinstance(n, ast.Lambda | ast.comprehension) for n in ast.walk(node.elt))
