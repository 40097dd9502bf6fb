"""The record that the builder stores inside an engine, and reading it back without a GPU.

A plan, which is TensorRT's word for a serialized engine, keeps no axis names and does not say where
its plugins came from. Nor can TensorRT open one without a GPU. But a plan holds the network's name
verbatim, so the builder puts compressed JSON there, and a reader searches the file's bytes for it.

Users keep their engines, so fields may be added to the record, but never changed or removed.
"""

import base64
import json
import mmap
import re
import struct
import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from trtrnn.export.base.specs import Profile, TensorSpec
from trtrnn.export.graph.stream_plan import record_report
from trtrnn.export.runtime.tensorrt.stream_file import BESIDE, stream_file, stream_record_of
from trtrnn.native import DOMAIN

_PREFIX = "trtrnn-record:"
# This is TensorRT's limit on the length of a network's name.
_LONGEST_NAME = 4095

# An engine of TensorRT-RTX 1 starts with these bytes, followed by its size as a 64-bit integer.
_RTX_HEADER = b"vtrt\0\0\0\0\2\0\0\0\0\0\0\0"


class PluginUse(TypedDict):
    name: str
    version: str
    namespace: str
    source: str | None
    """The name of its library or module, or None if the caller had registered it already."""
    embedded: bool


class Record(TypedDict):
    backend: str
    version: str
    compute_capabilities: list[str]
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    profiles: list[dict[str, dict[str, list[int]]]]
    plugins: list[PluginUse]
    plugin_layers: list[str] | None
    """The nodes that became plugin layers. Any list of nodes is None if it is unknown."""
    function_layers: list[str] | None
    """The nodes that were built from their fallback functions."""
    # Engines from the first release lack the fields below.
    constants: NotRequired[dict[str, Any]]
    hoisted_layers: NotRequired[list[str] | None]
    """The plugin layers that were moved out of a branch."""
    standard_nodes: NotRequired[dict[str, str] | None]
    """The reason why each of these recurrent nodes did not become a plugin layer."""
    fixed_axes: NotRequired[dict[str, int]]
    """The axes that are dynamic in the ONNX file, and that have only this size in the engine."""
    successors: NotRequired[dict[str, list[list[str]]] | None]
    """For each input that is a state by the data flow, the outputs that may be its next value."""
    stream: NotRequired[dict[str, str] | str | None]
    """The metadata that is a streaming file's record, or `BESIDE` if another file holds it."""
    stream_clues: NotRequired[dict[str, Any] | None]
    """What else the graph showed about streaming, if the file had no such record."""


def tensor_entries(specs: Sequence[TensorSpec]) -> list[dict[str, Any]]:
    return [{"name": s.name, "dtype": s.dtype.name, "shape": list(s.shape or ())} for s in specs]


def profile_entries(profiles: Sequence[Profile]) -> list[dict[str, dict[str, list[int]]]]:
    return [
        {
            name: dict(zip(("min", "opt", "max"), map(list, bounds), strict=True))
            for name, bounds in profile.items()
        }
        for profile in profiles
    ]


def as_name(record: Record) -> str | None:
    """Encode the record as a network's name, or return None if it is too long.

    The lists of nodes, and then the states, are left out if the record fits only without them.
    """
    layers = ("plugin_layers", "function_layers", "hoisted_layers", "standard_nodes")
    shorter = {**record, **dict.fromkeys(layers)}
    shortest = {**shorter, "stream_clues": None}
    for entries in (record, shorter, shortest, {**shortest, "successors": None}):
        packed = zlib.compress(json.dumps(entries, separators=(",", ":")).encode(), 9)
        name = f"{_PREFIX}{base64.b64encode(packed).decode()};"
        if len(name) <= _LONGEST_NAME:
            return name
    return None


def is_plan(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4)[1:] == b"trt"


def backend_of(path: Path) -> str | None:
    """Return the backend's module name if the engine's header reveals it, and otherwise None."""
    with path.open("rb") as file:
        return "tensorrt_rtx" if file.read(len(_RTX_HEADER)) == _RTX_HEADER else None


def read_record(path: Path) -> Record | None:
    """Return the engine's record, or None if another tool built the engine.

    A file that is no engine, or that is found to be truncated or damaged, raises ValueError.
    """
    size = path.stat().st_size
    with path.open("rb") as file:
        header = file.read(len(_RTX_HEADER) + 8)
        if not is_plan(path) or size <= len(header):
            raise ValueError(f"{path} is not a TensorRT engine, or is cut short")
        if header.startswith(_RTX_HEADER):
            [expected] = struct.unpack("<Q", header[len(_RTX_HEADER) :])
            if size < expected:
                raise ValueError(
                    f"{path} is cut short: it must have {expected} bytes, got {size}. "
                    "Copy or build it again."
                )
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as plan:
            start = plan.find(_PREFIX.encode())
            name = plan[start : start + _LONGEST_NAME] if start >= 0 else None
    if name is None:
        return None
    found = re.match(rb"[^:]*:([^;]*);", name)
    try:
        record: Record = json.loads(zlib.decompress(base64.b64decode(found[1] if found else b"")))
    except (ValueError, zlib.error) as error:
        raise ValueError(f"{path} is damaged. Copy or build it again.") from error
    return record


def needs(record: Record) -> list[str]:
    """List what a process must have in order to load the engine."""
    lines = [f"{record['backend']} {record['version']}"]
    if targets := record["compute_capabilities"]:
        lines.append(f"a GPU of compute capability {' or '.join(targets)}")
    for plugin in record["plugins"]:
        if plugin["embedded"]:
            lines.append(f"engine_host_code_allowed, for the embedded {plugin['source']}")
        elif plugin["namespace"] == DOMAIN:
            lines.append(
                "trtrnn's plugins: trtrnn.export.load or register_plugins in Python, "
                "libtrtrnn_tensorrt.so elsewhere"
            )
        else:
            lines.append(plugin_text(plugin))
    return list(dict.fromkeys(lines))


def plugin_text(plugin: PluginUse) -> str:
    name = "::".join(filter(None, (plugin["namespace"], plugin["name"])))
    return f"the plugin {name}" + (f", from {plugin['source']}" if plugin["source"] else "")


def report(path: Path, record: Record) -> dict[str, Any]:
    """Return the record as `--json` prints it, with defaults for what an older engine lacks."""
    defaults: dict[str, Any] = {"constants": {}, "hoisted_layers": []}
    defaults |= dict.fromkeys(("standard_nodes", "successors"))
    entries = {**record, **{key: value for key, value in defaults.items() if key not in record}}
    entries.pop("stream_clues", None)
    entries["stream"], required = None, needs(record)
    try:
        entries["stream"] = record_report(stream_record_of(path, record))
    except (FileNotFoundError, ValueError) as error:  # The engine still runs, if not as a stream.
        warnings.warn(str(error), stacklevel=2)
    if record.get("stream") == BESIDE:
        required.append(f"for a stream, {stream_file(path).name} beside it")
    return {"path": str(path), "size": path.stat().st_size, **entries, "needs": required}
