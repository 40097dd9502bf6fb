"""Finding the line of the user's code that is running, or that an error came from."""

import functools
import inspect
import itertools
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple, Self

import torch

import trtrnn

_LIBRARIES = {"torch", "trtrnn", "onnxscript", "onnx_ir", "onnx", "sympy", "numpy"}
_LIBRARIES |= sys.stdlib_module_names
_LIBRARY_FOLDERS = [Path(inspect.getfile(package)).parent for package in (torch, trtrnn)]
_STANDARD_FOLDER = Path(inspect.getfile(functools)).parent


class Site(NamedTuple):
    """One expression of the user's code."""

    file: str
    span: tuple[int | None, int | None, int | None, int | None]
    """Its first and last lines and columns. The offset of a call changes as Python warms up."""

    @classmethod
    def of(cls, code: CodeType, offset: int) -> Self:
        return cls(code.co_filename, next(itertools.islice(code.co_positions(), offset // 2, None)))

    @property
    def line(self) -> str:
        return f"{self.file}:{self.span[0]}"


class ValueReadError(ValueError):
    """The model's Python code depends on a tensor's values."""

    def __init__(self, line: str) -> None:
        super().__init__(
            f"the model branches on a tensor's values, or needs them as Python numbers{at(line)}. "
            "A graph cannot follow that. Use torch.where or torch.cond for a branch, and keep a "
            "number as a tensor, or take it with .item() and only compute with it."
        )
        self.line = line


def current_site() -> Site | None:
    """Return the innermost expression of the user's code on this thread's stack."""
    for frame, _ in _users(traceback.walk_stack(inspect.currentframe())):
        return Site.of(frame.f_code, frame.f_lasti)
    return None


def running_code(outermost: FrameType) -> list[CodeType]:
    """Return the code of the user's functions that are running beneath this frame."""
    stack = traceback.walk_stack(inspect.currentframe())
    inner = itertools.takewhile(lambda entry: entry[0] is not outermost, stack)
    return [frame.f_code for frame, _ in _users(inner)]


def is_users_own_test() -> bool:
    """Return whether a symbolic size is being tested by the user's code, and not by an operator."""
    stack = itertools.pairwise(traceback.walk_stack(inspect.currentframe()))
    return any(_users(caller for (frame, _), caller in stack if frame.f_code.co_name == "__bool__"))


def current_line() -> str:
    return site.line if (site := current_site()) else ""


def causes(error: BaseException) -> list[BaseException]:
    """Return the error, then its cause, and so on."""
    return [error, *(causes(error.__cause__) if error.__cause__ else ())]


def line_of(error: BaseException) -> str:
    """Return the "file:line" of the user's code that led to the error, or "" if none did."""
    for cause in reversed(causes(error)):
        frames = list(traceback.walk_tb(cause.__traceback__))[::-1]
        for frame, line in _users(frames):
            return f"{frame.f_code.co_filename}:{line}"
        # After tracing the model no longer runs, but a node remembers the stack that made it.
        nodes = (frame.f_locals.get("node") for frame, _ in frames)
        stacks = [node.stack_trace or "" for node in nodes if isinstance(node, torch.fx.Node)]
        for stack in (*stacks, str(cause)):
            if found := line_in(stack):
                return found
    return ""


def line_in(stack: str) -> str:
    """Return the innermost "file:line" of the user's code in a printed stack, or ""."""
    for file, line in reversed(re.findall(r'File "([^"]+)", line (\d+)', stack)):
        if not _is_library(file):
            return f"{file}:{line}"
    return ""


@functools.cache
def _is_library(file: str) -> bool:
    # For the nodes that it adds itself, PyTorch makes up a stack with a relative path.
    path = _LIBRARY_FOLDERS[0].parent / file if file.startswith("torch/") else Path(file)
    is_generated = file.startswith("<eval_with_key>")
    return (
        is_generated
        or path.parent == _STANDARD_FOLDER
        or any(map(path.is_relative_to, _LIBRARY_FOLDERS))
    )


def at(line: str) -> str:
    """Return " at file:line" for a message, or nothing if the line is unknown."""
    return f" at {line}" if line else ""


def _users(frames: Iterable[tuple[FrameType, int]]) -> Iterator[tuple[FrameType, int]]:
    # The code that torch.fx generates has no module name.
    for frame, line in frames:
        if frame.f_globals.get("__name__", "torch").partition(".")[0] not in _LIBRARIES:
            yield frame, line
