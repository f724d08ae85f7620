"""Each rank sums with its right neighbour and then with its left one. On plain calls that deadlocks.

torchrun --standalone --nproc-per-node 3 benchmarks/collectives/ring.py
"""

import argparse
import os
from datetime import timedelta

import torch
import torch.distributed as dist

import outlast

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--timeout", type=float, default=10, help="how long plain calls may stand still")
options = parser.parse_args()

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
pairs = [dist.new_group([left, (left + 1) % size]) for left in range(size)]
mine = [pairs[rank], pairs[rank - 1]]


def show(text: str) -> None:
    os.write(1, f"rank {rank}, {text}\n".encode())


sums = [torch.tensor(rank + 1.0) for _ in mine]
with outlast.parallel.Collectives() as c:
    for tensor, pair in zip(sums, mine, strict=True):
        c.all_reduce("sum", tensor, group=pair)
show(f"named: {[tensor.item() for tensor in sums]}")

try:
    for tensor, pair in zip(sums, mine, strict=True):
        pair.set_timeout(timedelta(seconds=options.timeout))
        dist.all_reduce(tensor, group=pair)
    show("plain: finished")
except RuntimeError:
    show("plain: deadlocked")
