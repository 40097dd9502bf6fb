"""Compile the C++ that stands in for a GPU host, so the real adapters run on an emulated core."""

import ctypes
import importlib.metadata
import os
import subprocess
from pathlib import Path

import pytest

from tests.simt.build import built
from tests.support.plugin import STREAM
from trtrnn.native import abi

HERE = Path(__file__).parent
PLUGINS = HERE.parents[3] / "plugins"
# "core" is the part of the C++ plugin that needs no TensorRT header, and "IPluginV3" is all of it.
PLUGIN_VARIANTS = ["core", "IPluginV3"]


def compile_harness(name, folder, sources, *flags, build="plain"):
    library, core = folder / f"lib{name}.so", built(f"lib{build}.so")
    files = [HERE / f"{name}.cpp", *(PLUGINS / source for source in sources), core]
    options = ["-std=c++20", "-shared", "-fPIC", f"-I{PLUGINS}", f"-DSTREAM={STREAM}", *flags]
    link = ["-Wl,--no-undefined,-Bsymbolic", f"-Wl,-rpath,{core.parent}", "-o", library]
    subprocess.run(["c++", *options, *files, *link], check=True)
    return library


def load_plugin_life(variant, folder, build="plain"):
    """Compile plugin_life.cpp, and return a function that runs a node through the C++ plugin.

    That function returns the name, type and values of each field that the plugin serialized.
    """
    sources, flags = ["core/plugin.cpp"], []
    if variant == "IPluginV3":
        if not (sdk := os.environ.get("TENSORRT_ROOT")):
            pytest.skip("TENSORRT_ROOT is not set")
        cuda = importlib.metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13")
        sources.append("tensorrt/plugin.cpp")
        flags = ["-DWITH_TENSORRT", f"-isystem{sdk}/include", f"-isystem{cuda}/include"]
    library = ctypes.CDLL(compile_harness("plugin_life", folder, sources, *flags, build=build))
    library.plugin_life.restype = ctypes.c_char_p

    def run(op, attributes, inputs, addresses):
        text = library.plugin_life(
            op.pointer,
            (abi.AttributeView * len(attributes))(*map(abi.AttributeView.of, attributes)),
            len(attributes),
            (abi.Tensor * len(inputs))(*((kind, len(shape), shape) for kind, shape in inputs)),
            (ctypes.c_void_p * len(addresses))(*addresses),
        ).decode()
        assert not text.startswith("error:"), text
        lines = map(str.split, text.splitlines())
        return [(name, int(kind), list(map(int, values))) for name, kind, *values in lines]

    return run
