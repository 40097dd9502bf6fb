"""Compiling a variant of a user's function, whose loops can be watched and cut short.

    for t in range(n):          with hooks.loop(site, hooks.call("range", ...), variables) as steps:
        h = cell(xs[t], h)          for t in steps:
                                        h = cell(hooks.indexed(xs)[t], h)

`variables` is a lambda that names the loop's variables. Through its closure they can be read and
assigned. Unless a hook steps in, the variant does exactly what the function does.
"""

import ast
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from trtrnn.loops.desugaring import HOOKS, PREFIX, Desugarer, expression, template
from trtrnn.loops.liveness import loaded, stored, walk
from trtrnn.loops.report import Unliftable
from trtrnn.loops.sites import Site, SiteReader

_BUILTINS = frozenset({"range", "reversed", "enumerate", "zip", "len", "list", "tuple"})
_SPLITS = ("unbind", "split", "chunk")


class Variant(NamedTuple):
    code: CodeType
    sites: list[Site]


def variant_of(function: FunctionType, hooks: object) -> Variant:
    """Return the variant, or raise `Unliftable`. It calls the functions of `hooks`."""
    code = function.__code__
    # The whole file is compiled, so that closures, `super()` and private names stay as they were.
    try:
        module = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except SyntaxError:
        raise Unliftable("is in a function whose source does not parse") from None
    definitions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    definition = next((node for node in definitions if _defines(node, code)), None)
    if definition is None:
        raise Unliftable("is in a function whose source cannot be found")
    if not _words_in(_compiled(module, code)) <= _words_in(code):
        raise Unliftable("is in a function whose source has changed since it was imported")

    (desugarer := Desugarer()).visit(definition)
    hooked = _BUILTINS - function.__globals__.keys() - {*code.co_freevars} - _bound_in(definition)
    rewriter = _Rewriter(code.co_filename, hooked, desugarer.counted)
    rewriter.visit(definition)
    objects = {HOOKS: hooks} | {f"{PREFIX}{i}": site for i, site in enumerate(rewriter.sites)}
    changed = _compiled(ast.fix_missing_locations(module), code)
    if changed.co_freevars != code.co_freevars:
        raise Unliftable("is in a function whose source has changed since it was imported")
    return Variant(_with_constants(changed, objects), rewriter.sites)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, file: str, builtins: frozenset[str], counted: set[ast.While]) -> None:
        self.sites: list[Site] = []
        self._file, self._builtins, self._counted = file, builtins, counted
        self._numbers: dict[ast.For, int] = {}
        self._step_names: frozenset[str] = frozenset()
        """The variables that may hold the number of a step, inside the loops being visited."""
        self._splits: set[ast.AST] = set()
        """The places in which a tensor may be split into the frames of a loop."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        reader, sequences = SiteReader(node, self._file), frozenset[str]()
        for loop in _own_loops(node):
            if isinstance(loop, ast.While):
                if loop not in self._counted and (site := reader.while_site(loop)):
                    self.sites.append(site)
                continue
            self._numbers[loop] = len(self.sites)
            self.sites.append(reader.site(loop))
            indexed = (n.value for n in walk(loop.body) if isinstance(n, ast.Subscript))
            sequences |= loaded(loop.iter, *indexed)
            self._splits.update(ast.walk(loop.iter))
        for statement in ast.walk(node):
            if isinstance(statement, ast.Assign) and stored(*statement.targets) & sequences:
                self._splits.update(ast.walk(statement.value))
        node.body = [self.visit(statement) for statement in node.body]
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        return node

    visit_AsyncFunctionDef = visit_ClassDef  # type: ignore[assignment]

    def visit_For(self, node: ast.For) -> Any:
        outer, self._step_names = self._step_names, self._step_names | stored(node)
        self.generic_visit(node)
        self._step_names, number = outer, self._numbers[node]
        site, steps = self.sites[number], f"{PREFIX}steps"
        variables = "".join(f"{name}, " for name in sorted(site.carried | site.kept))
        hook = f"{HOOKS!r}.loop('{PREFIX}{number}', SOURCE, lambda: ({variables}))"
        [block] = template(
            f"with {hook} as {steps}: LOOP", node.iter, SOURCE=node.iter, LOOP=[node]
        )
        node.iter = expression(steps, node.iter)
        return block

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        may_be_step = isinstance(node.slice, ast.Name | ast.BinOp | ast.UnaryOp)
        may_be_step &= bool(loaded(node.slice) & self._step_names)
        self.generic_visit(node)
        if may_be_step:
            node.value = expression(f"{HOOKS!r}.indexed(X)", node, X=node.value)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        self.generic_visit(node)
        if (
            node in self._splits
            and isinstance(node.op, ast.Mult)
            and ast.unparse(node.left) == "[None]"
        ):
            code = f"{HOOKS!r}.builtin('blanks', lambda count: [None] * count)(COUNT)"
            return expression(code, node, COUNT=node.right)
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        match node.func:
            case ast.Name(id=name) if name in self._builtins:
                # The builtin is still called by name, since the exporter replaces such calls.
                usual = f"lambda *args, **kwargs: {name}(*args, **kwargs)"
                node.func = expression(f"{HOOKS!r}.builtin({name!r}, {usual})", node.func)
            case ast.Attribute(value=owner, attr=name) if (
                name in _SPLITS and node in self._splits
            ) or (name == "select" and self._step_names):
                node.func = expression(f"{HOOKS!r}.method(X, {name!r})", node.func, X=owner)
        return node


def _own_loops(node: ast.AST) -> Iterator[ast.For | ast.While]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.For | ast.While):
            yield child
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _own_loops(child)


def _bound_in(function: ast.FunctionDef) -> frozenset[str]:
    return stored(function) | {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}


def _defines(node: ast.FunctionDef, code: CodeType) -> bool:
    first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
    return (node.name, first_line) == (code.co_name, code.co_firstlineno)


def _compiled(module: ast.Module, old: CodeType) -> CodeType:
    """Compile a file, and return the new code of one of its functions."""
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT  # A notebook's cell may have one.
    codes = codes_in(compile(module, old.co_filename, "exec", flags, dont_inherit=True))
    place = old.co_name, old.co_firstlineno
    return next(code for code in codes if (code.co_name, code.co_firstlineno) == place)


def _words_in(code: CodeType) -> set[object]:
    """Return the names and numbers in code. Its instructions would differ under pytest."""
    return {
        word
        for each in codes_in(code)
        for word in (*each.co_names, *each.co_consts)
        if word in each.co_names or isinstance(word, int | float)
    }


def _with_constants(code: CodeType, objects: dict[str, object]) -> CodeType:
    """Put objects in the place of the strings that stand for them."""
    constants = [
        _with_constants(c, objects) if isinstance(c, CodeType) else c for c in code.co_consts
    ]
    return code.replace(
        co_consts=tuple(objects.get(c, c) if type(c) is str else c for c in constants)
    )
