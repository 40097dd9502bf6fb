"""Watching the Python code of a step: which line is running, and which names it may have read."""

import contextlib
import contextvars
import dis
import inspect
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch import fx, nn

_LIBRARIES = frozenset({"torch", "trtrnn", "numpy", "sympy", "tqdm", *sys.stdlib_module_names})
# The layers of these packages keep their settings in attributes, as a user's do.
_LAYERS = ("torch.nn.modules.", "torch.nn.utils.", "torch.ao.", "trtrnn.nn.")
_READS_BY_NAME = {"getattr", "attrgetter", "vars", "__dict__"}
_MODULE_BASE = "torch.nn.modules.module"
_REPLAYED_LINE = contextvars.ContextVar("replayed_line", default="")


def is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def current_line() -> str:
    """Return the innermost line of the user's code on this thread's stack, as file:number."""
    if line := _REPLAYED_LINE.get():
        return line
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        if not is_library(frame.f_globals.get("__name__")):
            return f"{frame.f_code.co_filename}:{number}"
        # Under torch.compile the step is a graph, whose nodes remember where they came from.
        if frame.f_code is fx.Interpreter.run_node.__code__:
            places = re.findall(r'File "(.*)", line (\d+)', frame.f_locals["n"].stack_trace or "")
            if places:
                return ":".join(places[-1])
    return "an unknown line"


@contextlib.contextmanager
def standing_for(line: str) -> Iterator[None]:
    """Make `current_line` name the user's line whose call is being replayed."""
    token = _REPLAYED_LINE.set(line)
    try:
        yield
    finally:
        _REPLAYED_LINE.reset(token)


def warn(problem: str) -> None:
    warnings.warn(f"scan: the step of the call at {current_line()} {problem}.", stacklevel=2)


class Calls:
    """What the functions that ran could read, apart from their arguments and closures."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        """The names of attributes and globals in their code, and its strings."""
        self.globals: dict[int, tuple[dict[str, Any], set[str]]] = {}
        """The globals of the user's functions, with the names in their code."""
        self.imports: set[str] = set()
        self.reads_any_attribute = False
        self.modules: dict[int, tuple[nn.Module, dict[str, Any], dict[str, Any]]] = {}
        """Each module whose method ran, with its attributes and buffers from before that."""
        self._seen: set[CodeType] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        previous = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        code, home = frame.f_code, str(frame.f_globals.get("__name__"))
        is_users = not is_library(home)
        if not (is_users or home.startswith(_LAYERS)):
            return
        owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if isinstance(owner, nn.Module) and id(owner) not in self.modules:
            attributes = vars(owner)
            self.modules[id(owner)] = owner, dict(attributes), dict(attributes.get("_buffers", {}))
        if home == _MODULE_BASE:
            return
        if is_users:
            _, names = self.globals.setdefault(id(frame.f_globals), (frame.f_globals, set()))
            names.update(code.co_names, code.co_consts if "globals" in code.co_names else ())
        if code not in self._seen:
            self._seen.add(code)
            steps = dis.get_instructions(code) if is_users else ()
            self.imports.update(step.argval for step in steps if step.opname == "IMPORT_NAME")
            self.names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
            self.reads_any_attribute |= not _READS_BY_NAME.isdisjoint(code.co_names)
