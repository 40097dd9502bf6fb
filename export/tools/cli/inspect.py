"""The `trtrnn inspect` command, which describes an ONNX file or an engine."""

from trtrnn.export.base.files import existing_file
from trtrnn.export.runtime.loading import is_engine
from trtrnn.export.runtime.tensorrt.engine import describe_engine
from trtrnn.export.tools.cli.onnx_report import describe_onnx, print_onnx
from trtrnn.export.tools.cli.options import JsonFlag, ModelFile, PluginOption
from trtrnn.export.tools.cli.output import print_engine, print_json


def inspect(file: ModelFile, plugins: PluginOption = None, as_json: JsonFlag = False) -> None:
    """Show a model's inputs, outputs, dynamic axes and custom nodes."""
    if is_engine(existing_file(file)):
        (print_json if as_json else print_engine)(describe_engine(file, plugins or ()))
    else:
        (print_json if as_json else print_onnx)(describe_onnx(file))
