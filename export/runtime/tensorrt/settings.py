"""Checking the user's build options, and applying them to TensorRT's builder config."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtrnn.export.base.specs import Profile
from trtrnn.export.runtime.tensorrt.backend import errors, is_rtx, require_gpu, rtx_capabilities

_HIGHEST_LEVEL = 5
# Every timing cache starts with the same bytes, and this many of them are compared.
_MAGIC_BYTES = 4


@dataclass(frozen=True)
class Settings:
    """The options of `build_engine` that go into TensorRT's `IBuilderConfig`."""

    workspace: int | None
    timing_cache: Path | None
    optimization_level: int | None
    compute_capabilities: Sequence[str]

    def __post_init__(self) -> None:
        size, level = self.workspace, self.optimization_level
        if size is not None and not (isinstance(size, int) and 0 <= size < 2**63):
            raise ValueError(f"workspace must be a number of bytes below 2**63, got {size!r}")
        if level is not None and not (isinstance(level, int) and 0 <= level <= _HIGHEST_LEVEL):
            raise ValueError(
                f"the optimization level must be from 0 to {_HIGHEST_LEVEL}, got {level!r}"
            )
        if not isinstance(self.compute_capabilities, list | tuple):
            raise TypeError(
                "compute_capabilities must be a list such as ['8.9'], "
                f"got {self.compute_capabilities!r}"
            )

    def create(self, trt: Any, builder: Any, profiles: Sequence[Profile]) -> Any:
        """Return a builder config with these settings and optimization profiles."""
        config = builder.create_builder_config()
        for ranges in profiles:
            profile = builder.create_optimization_profile()
            for name, bounds in ranges.items():
                profile.set_shape(name, *bounds)
            if config.add_optimization_profile(profile) < 0:
                raise ValueError(f"TensorRT refuses the ranges {ranges}: {errors(trt).take()}")
        if self.workspace is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, self.workspace)
        if self.optimization_level is not None:
            config.builder_optimization_level = self.optimization_level
        if self.compute_capabilities:
            self._set_targets(trt, config)
        if self.timing_cache:
            self._read_timing_cache(config, self.timing_cache)
            if is_rtx(trt):
                warnings.warn(
                    "TensorRT-RTX times no kernels, so its cache stays empty", stacklevel=3
                )
        return config

    def _set_targets(self, trt: Any, config: Any) -> None:
        if not is_rtx(trt):
            raise ValueError(
                "a compute capability can be chosen only with the rtx backend. "
                "The tensorrt backend builds for the GPU at hand."
            )
        known = rtx_capabilities(trt)
        targets = list(dict.fromkeys(map(str, self.compute_capabilities)))
        if targets == ["current"]:
            require_gpu(trt, "Building for the current GPU")
            known["current"] = trt.ComputeCapability.CURRENT
        config.num_compute_capabilities = len(targets)
        for index, target in enumerate(targets):
            if target not in known or not config.set_compute_capability(known[target], index):
                raise ValueError(
                    f"a compute capability must be among {', '.join(known)}, or current alone, "
                    f"got {target}"
                )

    @staticmethod
    def _read_timing_cache(config: Any, path: Path) -> None:
        stored = path.read_bytes() if path.exists() else b""
        # TensorRT-RTX accepts any bytes as a cache, so an unrelated file would get overwritten.
        magic = bytes(config.create_timing_cache(b"").serialize())[:_MAGIC_BYTES]
        cache = (
            config.create_timing_cache(stored) if not stored or stored.startswith(magic) else None
        )
        if cache is None or not config.set_timing_cache(cache, ignore_mismatch=False):
            raise ValueError(
                f"{path} must be a timing cache of this GPU and TensorRT. Name another file, or "
                "delete it."
            )
