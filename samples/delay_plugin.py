"""The TensorRT plugin for the Delay node of custom_module.py.

It only copies memory, so it needs no kernel.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import runtime

# The name and namespace are those given to register_module. The version is always "1".
NAME, VERSION, NAMESPACE = "Delay", "1", "com.example"


def copy(target: int, source: int, size: int, stream: int) -> None:
    kind = runtime.cudaMemcpyKind.cudaMemcpyDeviceToDevice
    [status] = runtime.cudaMemcpyAsync(target, source, size, kind, stream)
    if status != runtime.cudaError_t.cudaSuccess:
        raise RuntimeError(f"Delay: {status}")


def delay(shape: Sequence[int], steps: int, x: int, fill: int, y: int, stream: int) -> None:
    """Write the delayed float32 sequence to `y`. `x`, `fill` and `y` are addresses on the GPU."""
    time, batch, size = shape
    row, filled = 4 * size, min(steps, time) * batch
    for i in range(filled):
        copy(y + i * row, fill, row, stream)
    copy(y + filled * row, x, (time * batch - filled) * row, stream)


def get_creators(trt: Any) -> list[Any]:
    """Return the plugin creators. trtrnn passes the module in use, tensorrt or tensorrt_rtx."""
    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)
    # The bindings free a plugin twice unless something else refers to it.
    plugins = []
    # A PluginFieldCollection only points to its fields' values, so the fields must outlive it.
    kept_fields = []

    def fields(steps: int) -> Any:
        field = trt.PluginField("steps", np.array([steps], np.int64), trt.PluginFieldType.INT64)
        kept_fields.append(field)
        return trt.PluginFieldCollection([field])

    class Plugin(*bases):  # type: ignore[misc]
        def __init__(self, steps: int) -> None:
            for base in bases:
                base.__init__(self)
            self.plugin_name, self.plugin_version, self.plugin_namespace = NAME, VERSION, NAMESPACE
            self.num_outputs, self.steps, self.fields = 1, steps, fields(steps)
            plugins.append(self)

        def get_capability_interface(self, kind: Any) -> Any:
            return self

        def clone(self) -> Any:
            return Plugin(self.steps)

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return self.fields

        def get_output_data_types(self, inputs: Any) -> list[Any]:
            return [inputs[0]]

        def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> list[Any]:
            return [trt.DimsExprs(inputs[0])]

        def supports_format_combination(self, position: int, ports: Any, inputs: int) -> bool:
            port = ports[position].desc
            return bool(port.type == trt.float32 and port.format == trt.TensorFormat.LINEAR)

        def configure_plugin(self, inputs: Any, outputs: Any) -> None: ...

        def on_shape_change(self, inputs: Any, outputs: Any) -> None: ...

        def set_tactic(self, tactic: int) -> None: ...

        def enqueue(
            self, ports: Any, _: Any, inputs: Any, outputs: Any, workspace: int, stream: int
        ) -> None:
            # The node's inputs are the tensors of the call, followed by the module's parameters.
            x, fill = inputs
            delay(tuple(ports[0].dims), self.steps, x, fill, outputs[0], stream)

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def create_plugin(self, name: str, given: Any, phase: Any) -> Any:
            return Plugin(next(int(field.data[0]) for field in given if field.name == "steps"))

    creator = Creator()
    creator.name, creator.plugin_version, creator.plugin_namespace = NAME, VERSION, NAMESPACE
    creator.field_names = fields(0)
    return [creator]
