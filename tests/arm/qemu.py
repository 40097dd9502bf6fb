"""Running trtrnn's PyTorch ops on the aarch64 kernels, through server.cpp under qemu-user."""

import functools
import struct
import subprocess
from pathlib import Path

import numpy as np
import torch

from trtrnn.ops import launcher

BUILD = Path(__file__).parents[2] / "build" / "arm"
# This is where Debian's cross-compiler keeps the target's C library.
SYSTEM_ROOT = "/usr/aarch64-linux-gnu"


def _integers(*values):
    return struct.pack(f"{len(values)}q", *values)


def _input_lists(op, port, tensor):
    if tensor is None:
        return _integers(0, 0), b""
    tensor = tensor.detach().contiguous()
    dtype = launcher.core_type(op, port, tensor.dtype)
    data = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().tobytes()
    return _integers(dtype, tensor.data_ptr() % 64, *tensor.shape), data


class Machine:
    """An emulated CPU. `served` holds the name of each op that it has run, with its first type."""

    def __init__(self, cpu, *qemu_options):
        command = ["qemu-aarch64", "-L", SYSTEM_ROOT, "-cpu", cpu, *qemu_options, BUILD / "server"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.served = set()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.communicate()

    def install(self, monkeypatch, *, packs=False):
        """Send the ops here. With `packs`, weights are packed first, as ONNX Runtime's are."""
        monkeypatch.setitem(launcher.LAUNCHERS, "cpu", functools.partial(self._launch, packs))

    def _launch(self, packs, op, inputs, attributes, device, given):
        lists = [op.name.encode(), _integers(torch.get_num_threads(), packs, len(attributes))]
        lists += [_integers(*a) if isinstance(a, tuple) else _integers(a) for a in attributes]
        for port, tensor in enumerate(inputs):
            lists += _input_lists(op, port, tensor)
        self.process.stdin.write(b"".join(_integers(len(data)) + data for data in lists))
        self.process.stdin.flush()
        if message := self._read_list():
            raise RuntimeError(message.decode())
        self.served.add((op.name, next(t.dtype for t in inputs if t is not None)))
        outputs = [self._read_tensor() for _ in op.outputs]
        for index, tensor in given.items():
            tensor.data.copy_(outputs[index].view(tensor.shape))
        return [given.get(index, tensor) for index, tensor in enumerate(outputs)]

    def _read_list(self):
        if not (count := self.process.stdout.read(8)):
            raise RuntimeError(f"the server ended with status {self.process.wait()}")
        return self.process.stdout.read(*struct.unpack("q", count))

    def _read_tensor(self):
        dtype, _, *shape = np.frombuffer(self._read_list(), np.int64).tolist()
        tensor = torch.empty(shape, dtype=launcher.TORCH_TYPES[dtype])
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(self._read_list(), np.uint8)
        return tensor
