"""An import-linter contract: a name with a leading underscore stays inside its own package."""

import ast
from importlib.util import find_spec
from pathlib import Path

from importlinter import Contract, ContractCheck, output


def private_imports(source, package):
    """Yield the line and the name of each private import from outside `package`."""
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        module = [node.module] if isinstance(node, ast.ImportFrom) else []
        for name in (".".join([*module, alias.name]) for alias in node.names):
            is_ours = name.startswith("trtrnn.")
            if is_ours and "._" in name and not name.startswith(f"{package}._"):
                yield node.lineno, name


class PrivateNames(Contract):
    def check(self, graph, verbose):
        root = Path(find_spec("trtrnn").origin).parent
        found = []
        for module in sorted(graph.find_descendants("trtrnn") | {"trtrnn"}):
            path = root.joinpath(*module.split(".")[1:])
            file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
            package = module if path.is_dir() else module.rpartition(".")[0]
            for line, name in private_imports(file.read_text(), package):
                found.append(f"{module} imports {name} (l.{line})")
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for text in check.metadata["found"]:
            output.print_error(text)
