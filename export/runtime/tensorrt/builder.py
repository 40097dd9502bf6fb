"""Building a TensorRT engine from an ONNX file."""

import contextlib
import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from trtrnn.export.base.files import PathLike, existing_file, output_file, replacing, writing
from trtrnn.export.base.specs import Arrays, Profile, TensorSpec
from trtrnn.export.base.temporary import temporary_folder
from trtrnn.export.graph.declarations import input_specs
from trtrnn.export.graph.example_sizes import example_sizes
from trtrnn.export.graph.node_checks import check_nodes
from trtrnn.export.graph.storage import read_outline, refuse_overwriting_weights
from trtrnn.export.graph.stream_clues import guess_clues, read_clues
from trtrnn.export.graph.stream_plan import without_inputs
from trtrnn.export.graph.stream_record import read_stream_record
from trtrnn.export.runtime.tensorrt.attempts import Attempts, Candidate
from trtrnn.export.runtime.tensorrt.backend import errors, is_rtx, require_gpu, tensorrt
from trtrnn.export.runtime.tensorrt.constants import checked_constants, constant_entries
from trtrnn.export.runtime.tensorrt.failure import Refusal
from trtrnn.export.runtime.tensorrt.network import Network, refuse_float64
from trtrnn.export.runtime.tensorrt.plugin import collecting_faults
from trtrnn.export.runtime.tensorrt.progress import deferred_interrupt, monitoring
from trtrnn.export.runtime.tensorrt.range_advice import RangeAdvisor
from trtrnn.export.runtime.tensorrt.ranges import (
    MissingRange,
    Ranges,
    fixed_axes,
    fixed_shapes,
    make_profiles,
)
from trtrnn.export.runtime.tensorrt.record import (
    PluginUse,
    Record,
    as_name,
    profile_entries,
    report,
    tensor_entries,
)
from trtrnn.export.runtime.tensorrt.registry import Key, Registry, registry
from trtrnn.export.runtime.tensorrt.settings import Settings
from trtrnn.export.runtime.tensorrt.stream_file import BESIDE, stream_file, write_stream_file
from trtrnn.native import DOMAIN


@dataclass(frozen=True)
class EngineSummary:
    """What `build_engine` wrote."""

    path: Path
    backend: str
    """The module that built the engine and must load it: "tensorrt" or "tensorrt_rtx"."""
    plugin_layers: tuple[str, ...]
    """The nodes that became plugin layers."""
    function_layers: tuple[str, ...]
    """The nodes that TensorRT built from their functions of standard operators."""
    report: dict[str, Any] = field(repr=False, compare=False)
    """Everything that `trtrnn build --json` prints."""


def build_engine(
    onnx_path: PathLike,
    engine_path: PathLike,
    *,
    shapes: Ranges | Sequence[Ranges] = (),
    constants: Mapping[str, ArrayLike] | None = None,
    backend: str | None = None,
    plugins: Sequence[PathLike] = (),
    native: bool = True,
    embed_plugins: bool = False,
    rewrite: bool = False,
    workspace: int | None = None,
    timing_cache: PathLike | None = None,
    optimization_level: int | None = None,
    compute_capabilities: Sequence[str] = (),
    progress: bool = False,
) -> EngineSummary:
    """Build an engine in which each of trtrnn's nodes is a plugin layer.

    Where TensorRT refuses a plugin in a branch or a loop, or one that `rewrite` made, the node is
    built from standard operators. A warning and the report's "standard_nodes" then say why.
    A failure, or Ctrl-C, leaves `engine_path` as it was.

    Args:
        shapes: a range for each dynamic axis: `{"time": (min, opt, max)}` by the axis's name, or
            three whole shapes by an input's name. A list of such dicts gives several profiles.
            An axis that is neither time nor batch needs none if `to_onnx` recorded its size, or
            if a weight decides it. The error for a missing range gives ones that the model accepts.
        constants: values for inputs, as in `{"sr": 16000}`. The engine has neither those inputs nor
            the branches that they rule out.
        backend: "tensorrt", or "rtx", which needs no GPU to build. By default, the first of these
            that is installed.
        plugins: your own plugins, as shared libraries, Python files or names of modules.
        native: False builds trtrnn's nodes from their fallback functions, as loops.
        embed_plugins: put the C++ libraries of the plugin layers inside the engine.
        rewrite: first replace standard recurrent nodes and loops with trtrnn's.
        workspace: the most scratch memory that a layer may ask for, in bytes.
        timing_cache: a file that is read if it exists, and written after the build.
        optimization_level: from 0 to 5. A higher level takes longer to build.
        compute_capabilities: the GPUs that "rtx" builds for, as in ["8.9", "12.0"].
        progress: show progress bars, if standard error is a terminal.
    """
    source, target = existing_file(onnx_path), output_file(engine_path)
    cache = None if timing_cache is None else output_file(timing_cache)
    _refuse_overwriting(source, target, cache)
    settings = Settings(workspace, cache, optimization_level, compute_capabilities)
    check_nodes(outline := read_outline(source))
    inputs = input_specs(outline)
    values = checked_constants(inputs, constants)
    refuse_float64(outline, values)
    advisor = RangeAdvisor(source, inputs, values)
    profiles = _profiles(inputs, shapes, values, example_sizes(outline), advisor)
    stream, clues = None, None
    if recorded := read_stream_record(outline.metadata_props):
        stream = without_inputs(recorded, list(values)).entries()
    elif len(inputs) == 1:  # A stream needs a second input for its data.
        clues = guess_clues(inputs)
    else:
        with contextlib.suppress(ValueError):  # TensorRT takes some files that onnx_ir does not.
            clues = read_clues(source)
    sizes = fixed_shapes(inputs, profiles)
    with contextlib.ExitStack() as cleanup:
        trt = tensorrt(backend)
        if not is_rtx(trt):
            require_gpu(trt, "Building with the tensorrt package")
        file = cleanup.enter_context(replacing(target))
        cache_file = cleanup.enter_context(replacing(cache)) if cache else None
        log, known = errors(trt), registry(trt)
        builder = trt.Builder(log.logger)
        known.add(plugins)
        known.add_own()
        config = settings.create(trt, builder, profiles)

        def build(candidate: Candidate) -> tuple[Any, Record]:
            log.take()
            with collecting_faults() as faults:
                with deferred_interrupt():
                    network = Network(
                        trt,
                        builder,
                        candidate.path,
                        shapes=sizes,
                        native=native,
                        fallbacks=candidate.fallbacks,
                    )

                creators = [key for key in network.creators if key in known.creators()]
                creators = [key for key in creators if native or key[2] != DOMAIN]
                if embed_plugins:
                    config.plugins_to_serialize = _embeddable_libraries(known, creators)
                record = Record(
                    backend=trt.__name__,
                    version=trt.__version__,
                    compute_capabilities=list(map(str, compute_capabilities)),
                    inputs=tensor_entries(network.inputs()),
                    outputs=tensor_entries(network.outputs()),
                    profiles=profile_entries(profiles),
                    plugins=[_plugin_use(known, key, embed_plugins) for key in creators],
                    plugin_layers=network.plugin_layers,
                    function_layers=network.function_layers,
                    constants=constant_entries(values),
                    hoisted_layers=list(candidate.hoisted),
                    fixed_axes=fixed_axes(inputs, sizes),
                    standard_nodes={**candidate.kept, **candidate.fallbacks},
                    successors=clues.successors if clues else None,
                    stream=stream,
                    stream_clues=clues.entries() if clues else None,
                )
                if stream and as_name(record) is None:
                    record["stream"] = BESIDE
                network.definition.name = as_name(record) or source.stem
                with monitoring(trt, show=progress) as config.progress_monitor:
                    plan = builder.build_serialized_network(network.definition, config)
            if faults:
                raise ValueError(f"{source} cannot be built for these ranges: {faults[0]}")
            if plan is None:
                raise Refusal(log.take())
            return plan, record

        folder = cleanup.enter_context(temporary_folder())
        advise = functools.partial(advisor.for_refused, profiles)
        attempts = Attempts(source, values, sizes, native, workspace, folder, build, advise)
        plan, record = attempts.run(rewrite=rewrite)
        for node, reason in (record["standard_nodes"] or {}).items():
            warnings.warn(f"node {node!r} stays a standard node: {reason}", stacklevel=2)
        if record["stream"] == BESIDE:
            warnings.warn(
                f"the stream's record is too large for the engine. Keep {stream_file(target)} "
                "beside it.",
                stacklevel=2,
            )
        with writing(target):  # Otherwise the error would be taken for the cache's.
            file.write(plan)
            if stream and record["stream"] == BESIDE:
                write_stream_file(Path(file.name), plan, stream)
        if cache_file:
            cache_file.write(config.get_timing_cache().serialize())
    layers = tuple(record["plugin_layers"] or ()), tuple(record["function_layers"] or ())
    return EngineSummary(target, trt.__name__, *layers, report(target, record))


def _profiles(
    inputs: Sequence[TensorSpec],
    shapes: Ranges | Sequence[Ranges],
    constants: Arrays,
    recorded: Mapping[str, int],
    advisor: RangeAdvisor,
) -> list[Profile]:
    """Make the profiles. Only if a range is missing is the graph asked which sizes it requires."""
    constant_shapes = {name: value.shape for name, value in constants.items()}
    with contextlib.suppress(MissingRange):
        return make_profiles(inputs, shapes, constant_shapes, recorded)
    try:
        return make_profiles(
            inputs, shapes, constant_shapes, {**advisor.hints.axes.sizes, **recorded}
        )
    except MissingRange as error:
        raise ValueError(f"{error} {advisor.for_missing(error.given)}") from None


def _refuse_overwriting(source: Path, target: Path, cache: Path | None) -> None:
    if target.resolve() == source.resolve():
        raise ValueError(f"the engine's path must differ from the model's, got {source} for both")
    if cache and cache.resolve() in (source.resolve(), target.resolve()):
        raise ValueError(f"the timing cache must be a file of its own, got {cache}")
    refuse_overwriting_weights(source, target, cache)


def _plugin_use(known: Registry, key: Key, embedded: bool) -> PluginUse:
    name, version, namespace = key
    source = Path(known.sources[key]).name if key in known.sources else None
    return PluginUse(
        name=name, version=version, namespace=namespace, source=source, embedded=embedded
    )


def _embeddable_libraries(known: Registry, creators: Sequence[Key]) -> list[str]:
    for key in creators:
        if known.sources.get(key) not in known.embeddable:
            remedy = (
                "Reinstall trtrnn with TENSORRT_ROOT naming the SDK of this TensorRT."
                if key[2] == DOMAIN
                else "Give such a library with --plugin."
            )
            raise ValueError(
                f"only a C++ library that exports getCreators can be embedded, and the plugin "
                f"{key[0]} comes from {known.sources.get(key, 'Python')}. {remedy}"
            )
    return sorted({known.sources[key] for key in creators})
