"""Capturing work as a CUDA graph, and replaying it."""

from collections.abc import Callable

from trtrnn.export.runtime.gpu.cuda import call, release_with, runtime


class Graph:
    def __init__(self, enqueue: Callable[[int], None], stream: int) -> None:
        """Nothing runs here. `stream` is one of our own, since the default one cannot capture."""
        mode = runtime().cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        call("cudaStreamBeginCapture", stream, mode)
        try:
            enqueue(stream)
        finally:
            status, graph = runtime().cudaStreamEndCapture(stream)
            if status == 0:
                release_with(self, "cudaGraphDestroy", graph)
        if status != 0:
            raise RuntimeError(
                f"the engine cannot be captured as a CUDA graph ({status.name}). "
                "Load it without cuda_graph."
            )
        self._executable = call("cudaGraphInstantiate", graph, 0)
        release_with(self, "cudaGraphExecDestroy", self._executable)

    def launch(self, stream: int) -> None:
        call("cudaGraphLaunch", self._executable, stream)
