"""What each of Triton's backends needs in order to serve a file."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import onnx_ir as ir

from trtrnn.export.base.specs import TensorSpec
from trtrnn.export.graph.declarations import input_specs, output_specs
from trtrnn.export.graph.example_sizes import example_sizes
from trtrnn.export.graph.layers import layer_nodes
from trtrnn.export.graph.node_checks import check_nodes
from trtrnn.export.graph.queries import custom_nodes
from trtrnn.export.graph.state_pairs import is_timeless
from trtrnn.export.graph.storage import read_model, read_outline, save, weight_files
from trtrnn.export.graph.stream_clues import StreamClues, guess_clues, read_clues
from trtrnn.export.graph.stream_record import read_stream_record
from trtrnn.export.runtime.tensorrt.engine import describe_engine
from trtrnn.export.runtime.tensorrt.record import plugin_text, read_record
from trtrnn.export.runtime.tensorrt.registry import cpp_library_for, is_library, plugin_file
from trtrnn.export.runtime.tensorrt.stream_file import engine_clues, stream_record_of
from trtrnn.export.tools.triton.batching import (
    batch_first,
    batch_first_order,
    leads_with_batch,
    move_batch_first,
)
from trtrnn.export.tools.triton.config import Interface, Message, Symbol
from trtrnn.export.tools.triton.state_aliases import add_aliases, input_aliases, sorts_into_pairs
from trtrnn.export.tools.triton.states import (
    add_extra_axes,
    choose_states,
    update_record,
    with_extra_axis,
)
from trtrnn.native import DOMAIN, library_path

# This is the max_batch_size for an ONNX file, which unlike an engine has no limit of its own.
_DEFAULT_BATCH = 32


@dataclass(frozen=True)
class Request:
    """The file to serve, and the options that the user gave."""

    file: Path
    folder: PurePath
    """The model's folder, as the server will see it."""
    states: Mapping[str, str] | None
    max_batch_size: int | None
    plugins: Sequence[str]


@dataclass(frozen=True)
class Deployment:
    """The contents of a model's folder in the repository, and what the server needs for it."""

    interface: Interface
    config: Message
    files: Mapping[str, Callable[[Path], object]]
    """For each file of the version's folder, the function that writes it."""
    libraries: Sequence[Path]
    needs: Sequence[str]
    flags: Sequence[str] = field(default=())


def for_onnx(request: Request) -> Deployment:
    """Plan to serve an ONNX file with Triton's onnxruntime backend."""
    model = read_outline(request.file)
    check_nodes(model)
    inputs, outputs = input_specs(model), output_specs(model)
    recorded = example_sizes(model)
    ins, outs = ([spec.with_sizes(recorded) for spec in side] for side in (inputs, outputs))
    carried = choose_states(ins, outs, _clues(request, model), request.states)
    states = carried.pairs
    # The server makes a stream's first state, so it needs the sizes that a state keeps.
    kept = {(name, s.shape) for name, out in states.items() for s in outputs if s.name == out}
    inputs = [s.with_sizes(recorded) if (s.name, s.shape) in kept else s for s in inputs]

    specs, size = [*inputs, *outputs], request.max_batch_size
    batch_is_first = all(map(leads_with_batch, specs))
    if size is None:
        size = _DEFAULT_BATCH if batch_is_first else 0
    if size:
        inputs, outputs = list(map(batch_first, inputs)), list(map(batch_first, outputs))
    moved = specs if size and not batch_is_first else []
    scalars = [s.name for s in inputs if s.name in states and len(s.shape or ()) == bool(size)]
    scalars += [states[name] for name in scalars]
    inputs, outputs = (
        [with_extra_axis(s) if s.name in scalars and s.shape is not None else s for s in side]
        for side in (inputs, outputs)
    )
    orders = {spec.name: batch_first_order(spec) for spec in moved}
    shapes = {
        name: (*(shape[i] for i in orders.get(name, range(len(shape)))), *[1] * (name in scalars))
        for name, shape in carried.shapes.items()
    }
    aliases = input_aliases(states)
    data_name = "model.onnx.data" if weight_files(model) else None

    def write(target: Path) -> None:
        if moved or scalars or aliases or data_name:
            loaded = read_model(request.file)
            move_batch_first(loaded, moved)
            add_extra_axes(loaded, scalars)
            add_aliases(loaded, aliases)
            update_record(loaded, orders, aliases)
            save(loaded, target, data_name=data_name)
        else:
            shutil.copyfile(request.file, target)

    registered = [_onnx_library(plugin) for plugin in request.plugins]
    linked, needs = [], ["Triton's onnxruntime backend"]
    if custom_nodes(model):
        registered.insert(0, library_path("trtrnn_onnxruntime"))
        linked, needs = [library_path("trtrnn")], [f"{needs[0]}, with ONNX Runtime 1.18 or later"]
    if layer_nodes(model):
        needs.append("without a GPU, TRTRNN_DEVICE=cpu in its environment for the fastest kernels")
    interface = Interface(inputs, outputs, carried._replace(shapes=shapes), size, aliases)
    config = {"backend": "onnxruntime", **interface.message()}
    if registered:
        paths = [str(request.folder / library.name) for library in registered]
        config["model_operations"] = {"op_library_filename": paths}
    return Deployment(interface, config, {"model.onnx": write}, [*registered, *linked], needs)


def _clues(request: Request, outline: ir.Model) -> StreamClues:
    if request.states == {}:
        return StreamClues()
    if record := read_stream_record(outline.metadata_props):
        return StreamClues(record)
    try:
        return read_clues(request.file)
    except ValueError:  # With the user's pairs, a file that onnx_ir cannot read is still served.
        if request.states is None:
            raise
        return guess_clues(input_specs(outline))


def _onnx_library(plugin: str) -> Path:
    file = plugin_file(plugin)
    if file is None or not is_library(plugin):
        raise ValueError(f"a plugin of an ONNX file must be a custom-op library, got {plugin}")
    return file


def for_engine(request: Request) -> Deployment:
    """Plan to serve an engine with Triton's tensorrt backend if possible, or else its Python one.

    The tensorrt backend runs only engines that the full TensorRT built, and only C++ plugins.
    """
    engine = describe_engine(request.file, request.plugins)
    inputs, outputs = (
        [TensorSpec(t["name"], np.dtype(t["dtype"]), tuple(t["shape"])) for t in engine[side]]
        for side in ("inputs", "outputs")
    )
    for spec in (*inputs, *outputs):
        if not spec.shape:
            raise ValueError(
                f"{spec.name!r} is a scalar, and Triton needs an axis. Give it one. For a state, "
                "build from the model.onnx that this command writes for the ONNX file."
            )
    clues = StreamClues()
    if request.states != {}:
        stream = stream_record_of(request.file, record := read_record(request.file))
        clues = StreamClues(stream) if stream else engine_clues(record, inputs)
    carried = choose_states(inputs, outputs, clues, request.states)
    states = carried.pairs
    outside = [plugin for plugin in engine["plugins"] if not plugin["embedded"]]
    for plugin in outside:
        given = plugin["source"] in (Path(name).name for name in request.plugins)
        if plugin["namespace"] != DOMAIN and not (
            given or (request.plugins and not plugin["source"])
        ):
            raise ValueError(f"{request.file} needs {plugin_text(plugin)}. Give it with --plugin.")

    # The layers of an engine that another tool built are unknown, so it may use trtrnn's plugins.
    uses_ours = any(plugin["namespace"] == DOMAIN for plugin in outside)
    may_use_ours = uses_ours or engine["plugin_layers"] is None
    ours = cpp_library_for(engine["backend"], engine["version"]) if may_use_ours else None
    in_cpp = (ours or not uses_ours) and all(map(is_library, request.plugins))
    # Triton pairs state inputs with outputs by sorting their names, and an engine's tensors cannot
    # be renamed. If the order is wrong, each state uses one buffer for both, and needs no pairing.
    # That is safe because the backend copies a state into its own memory before the run.
    shares = not sorts_into_pairs(states)
    ends = [spec for spec in inputs if spec.name in states]
    ends += [spec for spec in outputs if spec.name in states.values()]
    if engine["backend"] != "tensorrt":
        why = "tensorrt-rtx built it"
    elif not in_cpp:
        why = "its plugins are at hand only in Python"
    elif shares and not all(map(is_timeless, ends)):
        why = "its states may change shape, and Triton would mix them up by their names"
    else:
        size = _engine_batch(request, engine, [*inputs, *outputs])
        interface = Interface(inputs, outputs, carried, size, shares_buffers=shares)
        return _for_tensorrt(request, engine, interface, ours)
    return _for_python(request, engine, Interface(inputs, outputs, carried, 0), why)


def _engine_batch(request: Request, engine: Mapping[str, Any], specs: Sequence[TensorSpec]) -> int:
    """Return the max_batch_size for an engine, which is 0 if Triton cannot batch it."""
    ranges = [bounds for profile in engine["profiles"] for bounds in profile.values()]
    can_batch = all(map(leads_with_batch, specs)) and all(r["min"][0] <= 1 for r in ranges)
    limit: int = min((bounds["max"][0] for bounds in ranges), default=0) if can_batch else 0
    if request.max_batch_size is None:
        return limit
    if request.max_batch_size > limit:
        raise ValueError(
            f"--max-batch-size must be at most {limit} for this engine, got "
            f"{request.max_batch_size}. It needs the batch first in every tensor, and in range "
            "from 1: build it from the model.onnx that this option writes for the ONNX file."
        )
    return request.max_batch_size


def _for_tensorrt(
    request: Request, engine: Mapping[str, Any], interface: Interface, ours: Path | None
) -> Deployment:
    opened = [file for plugin in request.plugins if (file := plugin_file(plugin))]
    if ours:
        opened.insert(0, library_path("trtrnn_tensorrt_register"))
    paths = ";".join(str(request.folder / library.name) for library in opened)
    flags = [f"--backend-config=tensorrt,plugins={paths}"] if opened else []
    if any(plugin["embedded"] for plugin in engine["plugins"]):
        # This flag is Triton's only way to allow the host code that such an engine contains.
        flags.append("--backend-config=tensorrt,version-compatible=true")
    profiles = [str(index) for index in range(len(engine["profiles"]))]
    instances = {"kind": Symbol("KIND_GPU"), "profile": profiles}
    return Deployment(
        interface,
        {"backend": "tensorrt", **interface.message(), "instance_group": instances},
        {"model.plan": partial(shutil.copyfile, request.file)},
        [*opened, ours] if ours else opened,
        [f"Triton's tensorrt backend, with TensorRT {engine['version']}"],
        flags,
    )


def _for_python(
    request: Request, engine: Mapping[str, Any], interface: Interface, why: str
) -> Deployment:
    cause = f"{request.file} must run in Triton's Python backend, since {why}"
    if request.max_batch_size:
        raise ValueError(f"{cause}, and is not batched there. Leave out --max-batch-size.")
    for spec in (*interface.requested, *interface.returned):
        if spec.dtype.name == "bfloat16":
            raise TypeError(f"{cause}, and {spec.name!r} cannot be bfloat16 there. Cast it.")
    files = {plugin: plugin_file(plugin) for plugin in request.plugins}
    settings = {
        "states": dict(interface.states),
        "shapes": dict(interface.carried.shapes),
        "initial": interface.initial_files,
        "files": [file.name for file in files.values() if file],
        "modules": [plugin for plugin, file in files.items() if not file],
    }
    config = {
        "backend": "python",
        **interface.message(implicit_state=False),
        "instance_group": {"kind": Symbol("KIND_GPU")},
        "parameters": {"key": "trtrnn", "value": {"string_value": json.dumps(settings)}},
    }
    writers = {
        "model.plan": partial(shutil.copyfile, request.file),
        "model.py": partial(shutil.copyfile, Path(__file__).with_name("python_model.py")),
    }
    needs = [
        f"Triton's python backend, since {why}",
        f"trtrnn and {engine['backend']} {engine['version']} in that backend's Python",
    ]
    return Deployment(interface, config, writers, list(filter(None, files.values())), needs)
