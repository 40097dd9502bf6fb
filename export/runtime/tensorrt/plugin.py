"""The Python TensorRT plugin. One IPluginV3 class serves every node of the op table."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from trtrnn.export.runtime.tensorrt.backend import errors
from trtrnn.native import (
    DOMAIN,
    DOMAIN_VERSION,
    Attributes,
    AttributeSpec,
    Device,
    DType,
    Executor,
    Op,
    Plan,
    TensorType,
)

_TYPE_NAMES = {
    DType.FLOAT32: "FLOAT",
    DType.FLOAT16: "HALF",
    DType.BFLOAT16: "BF16",
    DType.INT32: "INT32",
}
_CORE_TYPES = {name: dtype for dtype, name in _TYPE_NAMES.items()}

# The bindings free a plugin twice if TensorRT discards it unused, as it does when a build fails,
# unless something else refers to it. They never release one that was used, so this adds no leak.
_KEPT_ALIVE: list["Plugin"] = []

_FAULTS: ContextVar[list[Exception] | None] = ContextVar("faults", default=None)


@contextlib.contextmanager
def collecting_faults() -> Iterator[list[Exception]]:
    """Collect the shape and type errors of the plugins made in this block, and of their clones.

    Other plugins raise those errors into TensorRT, whose bindings print a traceback.
    """
    token = _FAULTS.set(faults := list[Exception]())
    try:
        yield faults
    finally:
        _FAULTS.reset(token)


class Plugin:
    """One node of an engine.

    Its TensorRT base classes depend on whether `tensorrt` or `tensorrt_rtx` is in use, so
    `_plugin_class` adds them at run time.
    """

    trt: Any

    def __init__(self, op: Op, attributes: Attributes, faults: list[Exception] | None) -> None:
        for base in type(self).__bases__[1:]:
            base.__init__(self)  # type: ignore[misc]
        _KEPT_ALIVE.append(self)
        self.plugin_name, self.plugin_namespace = op.name, DOMAIN
        self.plugin_version = str(DOMAIN_VERSION)
        self.num_outputs = len(op.outputs)
        self._op, self._attributes, self._faults = op, attributes, faults
        self._input_rules, self._output_rules = op.rules(attributes)
        # TensorRT reads the fields after get_fields_to_serialize returns, so they are kept here.
        self._fields = _int64_fields(self.trt, op, attributes)
        self._collection = self.trt.PluginFieldCollection(self._fields)

    def get_capability_interface(self, kind: Any) -> "Plugin":
        return self

    def clone(self) -> "Plugin":
        return type(self)(self._op, self._attributes, self._faults)

    def attach_to_context(self, context: Any) -> "Plugin":
        return self.clone()

    def get_fields_to_serialize(self) -> Any:
        return self._collection

    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        return self._port_types(input_types[0])[len(self._op.inputs) :]

    def supports_format_combination(self, position: int, ports: Sequence[Any], inputs: int) -> bool:
        first, port = ports[0].desc, ports[position].desc
        return bool(
            first.type.name in _CORE_TYPES
            and port.format == self.trt.TensorFormat.LINEAR
            and port.type == self._port_types(first.type)[position]
        )

    def get_output_shapes(
        self, inputs: Sequence[Any], shape_inputs: Any, builder: Any
    ) -> list[Any]:
        def size(axis: Any) -> Any:
            factor = builder.constant(axis.factor)
            if axis.input < 0:
                return factor
            source = inputs[axis.input][axis.axis]
            return builder.operation(self.trt.DimensionOperation.PROD, source, factor)

        return [self.trt.DimsExprs([size(a) for a in rule.axes]) for rule in self._output_rules]

    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        with self._collecting():
            self._plan([(port.desc.type, port.opt) for port in inputs])
            # The largest shapes are checked here, because get_workspace_size cannot fail the build.
            self._largest_plan(inputs)

    def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
        with self._collecting():
            return self._largest_plan(inputs).workspace_bytes
        return 0

    def set_tactic(self, tactic: int) -> None:
        """Do nothing. There is only one tactic, since the core picks a schedule from the shapes."""

    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._current = self._plan([(port.type, port.dims) for port in inputs])

    def enqueue(
        self,
        input_descriptions: Sequence[Any],
        output_descriptions: Sequence[Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        with self._reporting():
            self._current.run([*inputs, *outputs], workspace, Executor(stream=stream))

    def _port_types(self, first: Any) -> list[Any]:
        dtype = self._core_type(0, first)
        ports = (*self._op.inputs, *self._op.outputs)
        names = [_TYPE_NAMES[DType(self._op.dtype_of(port, dtype))] for port in ports]
        return [getattr(self.trt.DataType, name) for name in names]

    def _core_type(self, port: int, dtype: Any) -> int:
        with self._reporting():
            if dtype.name not in _CORE_TYPES:
                name = self._op.inputs[port].name
                raise TypeError(
                    f"{self._op.name}: {name} must be one of {list(_CORE_TYPES)}, got {dtype.name}"
                )
        return _CORE_TYPES[dtype.name]

    def _plan(self, inputs: Sequence[tuple[Any, Any]]) -> Plan:
        specs = [
            TensorType(self._core_type(port, dtype), tuple(shape))
            for port, (dtype, shape) in enumerate(inputs)
        ]
        with self._reporting():
            return Plan(self._op, self._attributes, specs, Device.CUDA)

    def _largest_plan(self, inputs: Sequence[Any]) -> Plan:
        # TensorRT bounds each input on its own, so the bounds may disagree. The rules give shapes
        # that agree.
        largest = [tuple(port.max) for port in inputs]
        shapes = [rule.shape(largest) for rule in self._input_rules]
        return self._plan([(p.desc.type, shape) for p, shape in zip(inputs, shapes, strict=True)])

    @contextlib.contextmanager
    def _collecting(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError) as error:
            if self._faults is None:
                raise
            self._faults.append(error)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """Save the message of any exception for the caller, since the bindings only print it."""
        try:
            yield
        except Exception as error:
            errors(self.trt).messages.append(str(error))
            raise


@functools.cache
def _plugin_class(trt: Any) -> type[Plugin]:
    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)
    return type("Plugin", (Plugin, *bases), {"trt": trt})


def _int64_fields(trt: Any, op: Op, attributes: Attributes) -> list[Any]:
    """Return a PluginField for each attribute.

    Keep this list for as long as a PluginFieldCollection that was made from it. The collection only
    points to the values, which are freed with the list.
    """
    return [
        trt.PluginField(spec.name, np.array(value, np.int64, ndmin=1), trt.PluginFieldType.INT64)
        for spec, value in zip(op.attributes, attributes, strict=True)
    ]


def _read_attribute(trt: Any, op: Op, spec: AttributeSpec, field: Any) -> int | tuple[int, ...]:
    """Return an attribute's value from its plugin field, or its default if `field` is None."""
    # The parser passes integers as INT32 or INT64, and `data` reads a field by its own type.
    integers = (trt.PluginFieldType.INT32, trt.PluginFieldType.INT64)
    if field is not None and field.type in integers and len(field.data):
        return tuple(field.data.tolist())
    if spec.default is None:
        return ()  # The core reports it as missing.
    if field is not None:
        kind = "a list of integers" if spec.is_list else "an integer"
        raise ValueError(f"{op.name}: attribute {spec.name} must be {kind}")
    return spec.default


def make_creator(trt: Any, op: Op) -> Any:
    """Return the plugin creator for a node, for the module `tensorrt` or `tensorrt_rtx`."""

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        declared_fields = _int64_fields(trt, op, (0,) * len(op.attributes))

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Plugin:
            given = {field.name: field for field in fields}
            attributes = tuple(
                _read_attribute(trt, op, spec, given.get(spec.name)) for spec in op.attributes
            )
            return _plugin_class(trt)(op, attributes, _FAULTS.get())

    creator = Creator()
    creator.name, creator.plugin_namespace = op.name, DOMAIN
    creator.plugin_version = str(DOMAIN_VERSION)
    creator.field_names = trt.PluginFieldCollection(creator.declared_fields)
    return creator
