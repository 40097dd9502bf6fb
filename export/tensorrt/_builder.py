"""From an ONNX file to a TensorRT engine."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from trtrnn.export._files import PathLike, existing_file, replacing
from trtrnn.export._runner import InputSpec, fits, is_named, shape_text
from trtrnn.export.onnx._model import check_nodes, custom_nodes, input_specs, read_graph
from trtrnn.export.tensorrt._backend import errors, is_rtx, tensorrt
from trtrnn.export.tensorrt._gpu import require_gpu
from trtrnn.export.tensorrt._plugin import register_plugins

Ranges = Mapping[str, Sequence[Sequence[int]]]


@dataclass(frozen=True)
class EngineSummary:
    """What `build_engine` wrote."""

    path: Path
    backend: str
    """The module that built the engine and must load it: "tensorrt" or "tensorrt_rtx"."""
    plugin_layers: tuple[str, ...]


def build_engine(onnx_path: PathLike, engine_path: PathLike, *, shapes: Ranges) -> EngineSummary:
    """Build an engine in which each of trtrnn's nodes is a plugin layer, or fail.

    It uses `tensorrt` if that is installed, and otherwise `tensorrt-rtx`, which needs no GPU to
    build. A failure leaves `engine_path` as it was.

    Args:
        shapes: the (min, opt, max) shapes of each input that has a dynamic axis, by its name.
    """
    source = existing_file(onnx_path)
    if Path(engine_path).resolve() == source.resolve():
        raise ValueError(f"engine_path must differ from onnx_path, got {source} for both")
    model = read_graph(source)
    check_nodes(model)
    _refuse_float64(model)
    ranges = _checked_ranges(input_specs(model), shapes)
    nodes = [node.name for node in custom_nodes(model)]
    del model  # its weights, before TensorRT loads its own

    trt = tensorrt()
    if not is_rtx(trt):
        require_gpu(trt, "Building with the tensorrt package")
    register_plugins(trt)
    log = errors(trt)
    log.take()
    with replacing(engine_path) as file:
        builder = trt.Builder(log.logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, log.logger)  # owns the weights until the build ends
        if not parser.parse_from_file(str(source)):
            raise ValueError(f"TensorRT cannot parse {source}: {_parser_errors(parser, trt)}")
        plugin_layers = _plugin_layers(trt, network, nodes)

        config = builder.create_builder_config()
        if ranges:
            profile = builder.create_optimization_profile()
            for name, bounds in ranges.items():
                profile.set_shape(name, *bounds)
            config.add_optimization_profile(profile)
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise RuntimeError(f"TensorRT cannot build {source}: {log.take()}")
        file.write(plan)
    return EngineSummary(Path(engine_path), trt.__name__, plugin_layers)


def _refuse_float64(model: onnx.ModelProto) -> None:
    for value in (*model.graph.input, *model.graph.output):
        if value.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
            raise TypeError(
                f"{value.name!r} is float64, which TensorRT lacks. Export the model in float32."
            )


def _checked_ranges(inputs: Sequence[InputSpec], shapes: Ranges) -> Ranges:
    names = [spec.name for spec in inputs]
    if not isinstance(shapes, Mapping):
        raise TypeError(f"shapes must be a dict by input name, got {type(shapes).__name__}")
    for name in shapes:
        if name not in names:
            raise ValueError(f"the keys of shapes must be among the inputs {names}, got {name!r}")
    ranges = {}
    shared: dict[str, tuple[str, tuple[int, ...]]] = {}
    for spec in inputs:
        dynamic = [axis for axis in spec.shape or () if isinstance(axis, str)]
        if spec.name not in shapes:
            if dynamic:
                raise ValueError(
                    f"input {spec.name!r} has a dynamic axis {dynamic[0]!r} with no range. "
                    f"Add shapes[{spec.name!r}] = (min shape, opt shape, max shape)."
                )
            continue
        bounds = _checked_bounds(spec, shapes[spec.name])
        for axis, sizes in zip(spec.shape or (), zip(*bounds, strict=True), strict=False):
            if is_named(axis):
                other, expected = shared.setdefault(axis, (spec.name, sizes))
                if sizes != expected:
                    raise ValueError(
                        f"shapes[{spec.name!r}] must give axis {axis!r} the range {expected}, "
                        f"as shapes[{other!r}] does, got {sizes}"
                    )
        if dynamic:
            ranges[spec.name] = bounds
    return ranges


def _checked_bounds(spec: InputSpec, given: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    where = f"shapes[{spec.name!r}]"
    try:
        low, best, high = bounds = [tuple(map(operator.index, shape)) for shape in given]
    except (TypeError, ValueError):
        raise ValueError(f"{where} must be three shapes (min, opt, max), got {given!r}") from None
    for shape in bounds:
        if spec.shape is not None and not fits(shape, spec.shape):
            raise ValueError(f"{where} must hold shapes {shape_text(spec.shape)}, got {shape}")
    if not all(0 <= a <= b <= c < 2**31 for a, b, c in zip(low, best, high, strict=True)):
        raise ValueError(f"{where} must have 0 <= min <= opt <= max < 2**31, got {tuple(bounds)}")
    return bounds


def _parser_errors(parser: Any, trt: Any) -> str:
    found = (parser.get_error(i) for i in range(parser.num_errors))
    located = [f"node {e.node_name()!r} ({e.node_operator()}): {e.desc()}" for e in found]
    logged = errors(trt).take()
    return "; ".join(located) or logged


def _plugin_layers(trt: Any, network: Any, nodes: Sequence[str]) -> tuple[str, ...]:
    """TensorRT builds a node's fallback function as a loop, silently, if it misses the plugin."""
    layers = map(network.get_layer, range(network.num_layers))
    found = tuple(layer.name for layer in layers if layer.type == trt.LayerType.PLUGIN_V3)
    missed = [name for name in nodes if name and name not in found]
    if missed or len(found) < len(nodes):
        raise RuntimeError(
            f"the nodes {missed or nodes} did not all become plugin layers. Each needs the "
            "attribute plugin_namespace that trtrnn.export.to_onnx writes."
        )
    return found
