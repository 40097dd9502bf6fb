"""Train an SRU on several processes, to repeat what it read three steps earlier.

torchrun --master-addr 127.0.0.1 --nproc-per-node 2 samples/distributed_training.py [--shard]
"""

import argparse
import os
import sys

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import trtrnn

SYMBOLS, HIDDEN, DELAY, STEPS, BATCH = 8, 64, 3, 24, 32


class Echo(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(SYMBOLS, HIDDEN)
        self.sru = trtrnn.nn.SRU(HIDDEN, HIDDEN, num_layers=2)
        self.head = nn.Linear(HIDDEN, SYMBOLS)

    def forward(self, symbols: Tensor) -> Tensor:
        """Return a row of scores for each sequence at each step from DELAY on."""
        hidden, _ = self.sru(self.embedding(symbols))
        scores: Tensor = self.head(hidden[DELAY:].flatten(0, 1))
        return scores


def train(model: nn.Module, steps: int) -> float:
    """Return the share of the symbols that the last step got right, over all processes."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    right = torch.zeros(())
    for _ in range(steps):
        symbols = torch.randint(SYMBOLS, (STEPS, BATCH))
        scores, wanted = model(symbols), symbols[:-DELAY].flatten()
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores, wanted).backward()
        optimizer.step()
        right = (scores.argmax(1) == wanted).float().mean()
    distributed.all_reduce(right)
    return right.item() / distributed.get_world_size()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=200, help="training steps (default: 200)")
    parser.add_argument("--shard", action="store_true", help="split the parameters too")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        sys.exit(f"Start this with torchrun:\n\n{__doc__.splitlines()[-1]}")

    distributed.init_process_group("gloo")
    rank, processes = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)
    model: nn.Module = Echo()
    if options.shard:
        fully_shard(model, mesh=init_device_mesh("cpu", (processes,)))
    else:
        model = DistributedDataParallel(model)

    torch.manual_seed(1 + rank)  # Each process draws batches of its own.
    accuracy = train(model, options.steps)
    if rank == 0:
        print(f"Trained on {processes} processes: accuracy {accuracy:.3f}")
    del model  # DistributedDataParallel can hang if it outlives its group.
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
