"""Stand-ins for the graphs, streams and events of `torch.cuda`, which work on CPU tensors."""

import contextlib
import time
from types import SimpleNamespace

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def storage_of(tensor):
    return StorageWeakRef(tensor.untyped_storage())


class Address:
    """The location of a tensor. Like a pointer in a CUDA graph, it does not keep it alive."""

    def __init__(self, tensor):
        self.storage, self.dtype = storage_of(tensor), tensor.dtype
        self.view = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        storage = torch.UntypedStorage._new_with_weak_ptr(self.storage.cdata)
        if storage is None:
            raise RuntimeError("the graph uses memory that has been freed")
        return torch.tensor([], dtype=self.dtype).set_(storage, *self.view)


class CUDAGraph(TorchDispatchMode):
    """A graph that records operators, and replays them on the same memory.

    Like a CUDA graph, it owns only the tensors that were allocated while it recorded.
    """

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        results = operator(*arguments, **options or {})
        given = {storage_of(t) for t in tree_leaves((arguments, options)) if torch.is_tensor(t)}
        made = {
            i: t
            for i, t in enumerate(tree_leaves(results))
            if torch.is_tensor(t) and storage_of(t) not in given
        }
        if made or operator._schema.is_mutable:
            inputs = tree_map_only(torch.Tensor, Address, (arguments, options or {}))
            self.calls.append((operator, inputs, made))
        return results

    @torch.no_grad()
    def replay(self):
        for operator, inputs, made in self.calls:
            arguments, options = tree_map_only(Address, Address.tensor, inputs)
            results = tree_leaves(operator(*arguments, **options))
            for i, tensor in made.items():
                tensor.copy_(results[i])


class Event:
    def __init__(self, enable_timing=False):
        self.time = None

    def record(self):
        self.time = time.perf_counter()

    def synchronize(self):
        """Do nothing, since the emulator finishes each launch before it returns."""

    def elapsed_time(self, end):
        return 1e3 * (end.time - self.time)


def install(patch):
    stand_ins = {
        "CUDAGraph": CUDAGraph,
        "Event": Event,
        "Stream": lambda device=None: SimpleNamespace(cuda_stream=0x57EA),
        "device": lambda device: contextlib.nullcontext(),
        "device_count": lambda: 1,
        "get_device_properties": lambda: SimpleNamespace(L2_cache_size=1024),
        "graph": lambda graph, stream=None: graph,
    }
    for name, stand_in in stand_ins.items():
        patch.setattr(torch.cuda, name, stand_in)
