"""Run the engine of tensorrt_runner.py with plain TensorRT and PyCUDA, with the state on the GPU.

It uses trtrnn only to register the plugins.
"""

import argparse
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import trtrnn.export

CHUNK, BATCH = 16, 4


def stream_through(trt: Any, cuda: Any, plan: bytes) -> NDArray[np.float32]:
    trtrnn.export.register_plugins(trt)
    runtime = trt.Runtime(trt.Logger(trt.Logger.WARNING))
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        sys.exit("TensorRT cannot load the engine, for the reason above.")
    context, stream = engine.create_execution_context(), cuda.Stream()

    layers, _, hidden = engine.get_tensor_shape("h")
    shape = (10, CHUNK, BATCH, engine.get_tensor_shape("x")[2])
    chunks = np.random.default_rng(0).standard_normal(shape, np.float32)
    zeros = np.zeros((layers, BATCH, hidden), np.float32)
    context.set_input_shape("x", chunks[0].shape)
    context.set_input_shape("h", zeros.shape)
    results = np.empty((len(chunks), *context.get_tensor_shape("y")), np.float32)

    sizes = {
        "x": chunks[0].nbytes,
        "y": results[0].nbytes,
        "h": zeros.nbytes,
        "next_h": zeros.nbytes,
    }
    memory = {name: cuda.mem_alloc(size) for name, size in sizes.items()}
    cuda.memcpy_htod_async(memory["h"], zeros, stream)
    for chunk, result in zip(chunks, results, strict=True):
        for name, block in memory.items():
            context.set_tensor_address(name, int(block))
        cuda.memcpy_htod_async(memory["x"], chunk, stream)
        if not context.execute_async_v3(stream.handle):
            sys.exit("The engine failed, for the reason above.")
        cuda.memcpy_dtoh_async(result, memory["y"], stream)
        memory["h"], memory["next_h"] = memory["next_h"], memory["h"]
    stream.synchronize()
    return np.concatenate(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path, nargs="?", default=Path("build/tensorrt/gru.engine"))
    path = parser.parse_args().engine
    if not path.is_file():
        sys.exit(f"{path} does not exist. Run samples/tensorrt_runner.py first.")
    try:
        # Unlike pycuda.autoinit's, the primary context is shared with torch and CuPy.
        importlib.import_module("pycuda.autoprimaryctx")
    except Exception as error:  # PyCUDA's own errors cannot be named before it is imported.
        sys.exit(f"This needs PyCUDA (pip install '.[pycuda]'), a GPU and its driver: {error}")
    trt = importlib.import_module(
        "tensorrt" if importlib.util.find_spec("tensorrt") else "tensorrt_rtx"
    )
    y = stream_through(trt, importlib.import_module("pycuda.driver"), path.read_bytes())
    print(f"Streamed {len(y)} steps. The last output begins {y[-1, 0, :4].round(4).tolist()}")


if __name__ == "__main__":
    main()
