"""Add plugins to TensorRT's registry: trtrnn's own, in C++ or Python, and the user's."""

import ctypes
import functools
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from trtrnn.export.base.files import PathLike, existing_file
from trtrnn.export.runtime.tensorrt.backend import BACKENDS, errors, is_rtx, tensorrt
from trtrnn.export.runtime.tensorrt.plugin import make_creator
from trtrnn.native import DOMAIN, DOMAIN_VERSION, core, library_path

# A key is a creator's name, version and namespace.
Key = tuple[str, str, str]


def register_plugins(trt: ModuleType) -> None:
    """Register trtrnn's plugins, so that TensorRT can parse its nodes and load its engines.

    `trt` is the imported module `tensorrt` or `tensorrt_rtx`.
    """
    if getattr(trt, "__name__", None) not in BACKENDS:
        raise TypeError(f"trt must be the module tensorrt or tensorrt_rtx, got {trt!r}")
    registry(tensorrt(trt.__name__)).add_own()


def cpp_library() -> tuple[Path, str] | None:
    """Return the C++ plugin library's path and the TensorRT that it was compiled against.

    The second is text such as "tensorrt 10.16". Return None if the library was not built.
    """
    try:
        path = library_path("trtrnn_tensorrt")
    except ImportError:
        return None
    headers = ctypes.CDLL(str(path)).trtrnn_tensorrt_headers
    headers.restype = ctypes.c_char_p
    return path, headers().decode()


def cpp_library_for(backend: str, version: str) -> Path | None:
    """Return the C++ plugin library's path if it suits this TensorRT, and None otherwise.

    TensorRT's C++ interfaces are compatible only within one major version of one product.
    """
    found = cpp_library()
    return (
        found[0] if found and found[1].startswith(f"{backend} {version.split('.')[0]}.") else None
    )


def plugin_file(plugin: str) -> Path | None:
    """Return the file that `plugin` names, which must exist, or None if it names a module."""
    is_file = os.sep in plugin or {".so", ".py"} & set(Path(plugin).suffixes)
    return existing_file(plugin) if is_file else None


def is_library(plugin: str) -> bool:
    return plugin_file(plugin) is not None and not plugin.endswith(".py")


class Registry:
    """The process's plugin registry, and which file or module each creator came from."""

    def __init__(self, trt: Any) -> None:
        self._trt, self._registry = trt, trt.get_plugin_registry()
        self._lock = threading.RLock()
        # This keeps the creators alive, which TensorRT does not do.
        self._loaded: dict[str, object] = {}
        self.sources: dict[Key, str] = {}
        self.embeddable: set[str] = set()
        if not is_rtx(trt):  # The parser builds some standard operators from NVIDIA's plugins.
            trt.init_libnvinfer_plugins(errors(trt).logger, "")

    def creators(self) -> set[Key]:
        return {(c.name, c.plugin_version, c.plugin_namespace) for c in self._registry.all_creators}

    def add_own(self) -> None:
        """Register trtrnn's plugins, unless they are there already, as from a user's library."""
        with self._lock:
            if self.creators() >= {(name, str(DOMAIN_VERSION), DOMAIN) for name in core().plugins}:
                return
            if library := cpp_library_for(self._trt.__name__, self._trt.__version__):
                self.add([library])
            else:
                creators = [make_creator(self._trt, op) for op in core().plugins.values()]
                self._loaded[DOMAIN] = self._register(creators)

    def add(self, plugins: Sequence[PathLike]) -> None:
        """Load and register plugins, each a shared library, a Python file or a module's name."""
        if isinstance(plugins, str | os.PathLike):
            raise TypeError(f"plugins must be a list, got {plugins!r}. Put it in brackets.")
        for plugin in [os.fspath(given) for given in plugins]:
            source = str(file.resolve()) if (file := plugin_file(plugin)) else plugin
            with self._lock:
                if source not in self._loaded:
                    before = self.creators()
                    load = self._load_library if is_library(plugin) else self._load_module
                    self._loaded[source] = load(source)
                    self.sources |= dict.fromkeys(self.creators() - before, source)

    def _register(self, creators: Sequence[Any]) -> Sequence[Any]:
        for creator in creators:
            if not self._registry.register_creator(creator, creator.plugin_namespace):
                reason = errors(self._trt).take()
                raise RuntimeError(f"TensorRT refused the plugin {creator.name}: {reason}")
        return creators

    def _load_library(self, path: str) -> object:
        before = self.creators()
        try:
            library = ctypes.CDLL(path)
        except OSError as error:
            raise ValueError(f"the plugin library cannot be loaded: {error}") from error
        if self.creators() != before:
            return library  # Loading it has registered its plugins.
        if not (hasattr(library, "getCreators") or hasattr(library, "getPluginCreators")):
            raise ValueError(
                f"{path} must export getCreators or register plugins with {self._trt.__name__} "
                "when it is loaded, and does neither"
            )
        if self._registry.load_library(path) is None:
            raise ValueError(
                f"TensorRT refused the library {path}, as it does if this process has registered "
                f"one of its plugins already: {errors(self._trt).take()}"
            )
        self.embeddable.add(path)
        return library

    def _load_module(self, source: str) -> object:
        before = self.creators()
        try:
            module = _import_file(source) if os.sep in source else importlib.import_module(source)
        except Exception as error:  # The user's code may raise anything.
            raise ImportError(
                f"the plugin module {source} cannot be imported: {type(error).__name__}: {error}"
            ) from error
        if hasattr(module, "get_creators"):
            return self._register(list(module.get_creators(self._trt)))
        if os.sep in source and self.creators() == before:
            raise ValueError(
                f"{source} must define get_creators(trt) or register plugins with "
                f"{self._trt.__name__} when it is imported, and does neither"
            )
        return module


def _import_file(path: str) -> ModuleType:
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == path:
            return module
    spec = importlib.util.spec_from_file_location(f"trtrnn_plugin:{path}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module


@functools.cache
def registry(trt: Any) -> Registry:
    return Registry(trt)
