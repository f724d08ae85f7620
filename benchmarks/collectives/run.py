"""Named collectives against well-ordered plain calls, in the same processes and turn by turn.

torchrun --standalone --nproc-per-node 2 benchmarks/collectives/run.py
"""

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from outlast.parallel import Collectives

OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all")
IN_FLIGHT = 8

Submit = Callable[[], Any]


def calls(operation: str, name: str, size: int, c: Collectives, device: str) -> tuple[Submit, Submit]:
    """The plain call and the named one, on the same tensors. `size` is the larger tensor's, in bytes."""
    ranks = dist.get_world_size()
    part = torch.zeros(max(1, size // 4 // ranks), device=device)
    whole, other = part.repeat(ranks), part.repeat(ranks)
    plain, arguments = {
        "all_reduce": (dist.all_reduce, (whole,)),
        "all_gather": (dist.all_gather_into_tensor, (whole, part)),
        "reduce_scatter": (dist.reduce_scatter_tensor, (part, whole)),
        "broadcast": (dist.broadcast, (whole, 0)),
        "all_to_all": (dist.all_to_all_single, (whole, other)),
    }[operation]
    named = getattr(c, operation)
    return lambda: plain(*arguments, async_op=True), lambda: named(name, *arguments)


def seconds_each(submits: list[Submit], repeats: int) -> float:
    """The slowest rank's time for one collective, with all of `submits` in flight at once."""
    dist.barrier()
    began = time.perf_counter()
    for _ in range(repeats):
        for handle in [submit() for submit in submits]:
            handle.wait()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    elapsed = torch.tensor((time.perf_counter() - began) / repeats / len(submits))
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item()


def compare(sides: list[list[Submit]], seconds: float) -> tuple[float, float, float]:
    """Each side's median, and the median ratio of neighbouring turns, which drift moves least."""
    slowest = max(seconds_each(side, 1) for _ in range(2) for side in sides[::-1])
    slowest = min(slowest, *(seconds_each(side, 1) for side in sides)) * len(sides[0])
    repeats = max(1, round(0.03 / slowest))
    turns = []
    for turn in range(max(5, round(seconds / (2 * repeats * slowest)))):
        order = 1 if turn % 2 else -1
        turns.append([seconds_each(side, repeats) for side in sides[::order]][::order])
    plain, named = map(statistics.median, zip(*turns, strict=True))
    return plain, named, statistics.median(ours / theirs for theirs, ours in turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", nargs="+", default=OPERATIONS, choices=OPERATIONS)
    parser.add_argument("--bytes", nargs="+", type=int, default=[8, 4 << 20, 16 << 20, 64 << 20])
    parser.add_argument("--seconds", type=float, default=1.5, help="for each figure")
    options = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)  # The newer names are not in every supported torch.
    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    if device != "cpu":
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl")
    show = print if dist.get_rank() == 0 else lambda _: None
    show("| Operation | Bytes | In flight | Plain (ms) | Named (ms) | Change |\n|---|---|---|---|---|---|")
    with Collectives() as c:
        for operation in options.operations:
            for size in options.bytes:
                for in_flight in (1, IN_FLIGHT):
                    pairs = [calls(operation, str(index), size, c, device) for index in range(in_flight)]
                    plain, named, ratio = compare(list(map(list, zip(*pairs, strict=True))), options.seconds)
                    times = f"{plain * 1e3:.3f} | {named * 1e3:.3f} | {ratio - 1:+.0%}"
                    show(f"| {operation} | {size:,} | {in_flight} | {times} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
