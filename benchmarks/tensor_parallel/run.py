"""Nonuniform tensor parallelism, with real ranks on gloo and the transformer of jobs/nonuniform.

    python benchmarks/tensor_parallel/run.py [loss] [resharding] [torch]

loss        throughput after one of 8 workers is lost: 4+3, beside dropping the damaged replica
resharding  what 4+3 adds to a step, beside 4+4
torch       a step at degree 2, beside torch's parallelize_module

In the first two, A SLEEP STANDS IN FOR GPU TIME: a third of it in each block's forward pass and the rest in
its backward pass, in proportion to the rank's part of the weights. Collectives and copies are real.
Each figure is the median over the steps after the first, of the slowest rank.
"""

import argparse
import multiprocessing
import os
import socket
import statistics
import sys
import time
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
sys.path.insert(0, str(Path(__file__).parents[2] / "jobs" / "nonuniform"))

import torch
import torch.distributed as dist
from model import Transformer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import outlast
from outlast.parallel.tensor.buckets import ShardBucket

SYMBOLS = 16
COLUMNS = ("attention.query", "attention.key", "attention.value", "mlp.gate", "mlp.up")
PLAN = {f"blocks.*.{name}": ColwiseParallel() for name in COLUMNS}
PLAN |= {f"blocks.*.{name}": RowwiseParallel() for name in ("attention.out", "mlp.down")}


def on_ranks(degrees, function, **options):
    """Each rank's figures for each step, reduced as the module's docstring says."""
    size, forks = sum(map(int, degrees.split("+"))), multiprocessing.get_context("fork")
    results = forks.SimpleQueue()

    def rank_main(rank, port):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), OUTLAST_TENSOR_PARALLEL=degrees)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
        results.put(function(**options)[1:])
        dist.barrier()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        ranks = [forks.Process(target=rank_main, args=(rank, port)) for rank in range(size)]
        for rank in ranks:
            rank.start()
        _store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=os.dup(listener.fileno()))
        for rank in ranks:
            rank.join()
    if any(rank.exitcode for rank in ranks):
        sys.exit(f"A rank of {degrees} failed.")
    by_step = list(zip(*(results.get() for _ in ranks), strict=True))
    slowest = [{name: max(rank[name] for rank in step) for name in step[0]} for step in by_step]
    for step in slowest:
        step["tail"] = step.get("reduced", 0) - step.get("computed", 0)
    return {name: statistics.median(step[name] for step in slowest) for name in slowest[0]}


def count(module):
    return sum(each.numel() for each in module.parameters() if each.dim() > 1)


def stand_in_for_a_gpu(model, whole, seconds):
    for block in model.blocks:
        mine = seconds * count(block) / whole
        block.register_forward_pre_hook(lambda *_, mine=mine: time.sleep(mine / 3))
        block.register_full_backward_pre_hook(lambda *_, mine=mine: time.sleep(2 * mine / 3))


def timed(method, seconds):
    def timing(*arguments):
        began = time.thread_time()
        result = method(*arguments)
        seconds.append(time.thread_time() - began)
        return result

    return timing


def with_outlast(shape, tokens, micro_batches, steps, gpu_seconds=0.0):
    """`gpu_seconds` is what one GPU alone would take for a micro-batch."""
    run = outlast.init()
    model = Transformer(SYMBOLS, tokens, **shape)
    whole = count(model.blocks)
    run.parallelize(model, PLAN)
    if gpu_seconds:
        stand_in_for_a_gpu(model, whole, gpu_seconds)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    run.track(model=model, optimizer=optimizer)
    handling = []
    for name in ("take", "local_sums", "send", "gradients"):
        setattr(ShardBucket, name, timed(getattr(ShardBucket, name), handling))
    figures, began = [], time.perf_counter()
    for step in run.steps(lambda *_: torch.randint(SYMBOLS, (1, tokens)), micro_batches, 1, steps=steps):
        for symbols in step:
            step.backward(model(symbols).square().mean())
            computed = time.perf_counter()
        reduced = time.perf_counter()
        optimizer.step()
        optimizer.zero_grad()
        figures.append(
            {
                "step": time.perf_counter() - began,
                "handling": sum(handling),
                "computed": computed,
                "reduced": reduced,
            }
        )
        handling.clear()
        began = time.perf_counter()
    return figures


def with_torch(shape, tokens, micro_batches, steps):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = parallelize_module(Transformer(SYMBOLS, tokens, **shape), init_device_mesh("cpu", (2,)), PLAN)
    optimizer, figures = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(steps):
        began = time.perf_counter()
        for _ in range(micro_batches):
            (model(torch.randint(SYMBOLS, (1, tokens))).square().mean() / micro_batches).backward()
        optimizer.step()
        optimizer.zero_grad()
        figures.append({"step": time.perf_counter() - began})
    return figures


def loss():
    options = {
        "shape": {"width": 96, "heads": 24, "kv_heads": 12},
        "tokens": 4,
        "micro_batches": 14,
        "steps": 4,
    }
    seconds = {
        each: on_ranks(each, with_outlast, gpu_seconds=1.0, **options)["step"] for each in ("4", "4+3", "4+4")
    }
    print("After one loss (a sleep stands in for GPU time; 14 micro-batches of 1 GPU-second)")
    for degrees, each in seconds.items():
        print(f"  {degrees:4} {each:6.3f} s a step, {seconds['4'] / each:.2f}x the throughput of dropping it")


def resharding():
    # Every rank sleeps for 4 s a step in both: 4 micro-batches at degree 4, and 3 at degree 3.
    shape = {"width": 384, "layers": 4, "heads": 24, "kv_heads": 12}
    options = {"shape": shape, "tokens": 2, "steps": 6, "gpu_seconds": 4.0}
    even = on_ranks("4+4", with_outlast, micro_batches=8, **options)
    uneven = on_ranks("4+3", with_outlast, micro_batches=7, **options)
    megabytes = 4 * count(Transformer(SYMBOLS, 2, **shape).blocks) / 1e6
    print(f"Resharding {megabytes:.0f} MB of gradients (a sleep of 4 s a step stands in for GPU time)")
    figures = {
        "step": "a step",
        "tail": "from the last backward pass to summed gradients",
        "handling": "processor time spent copying and sending them",
    }
    for name, label in figures.items():
        added = (uneven[name] - even[name]) / uneven["step"]
        both = f"4+4 {even[name] * 1e3:7.1f} ms, 4+3 {uneven[name] * 1e3:7.1f} ms"
        print(f"  {label:48} {both}, {added:+.2%} of a step")


def beside_torch():
    print("Degree 2, real arithmetic, 4 micro-batches a step")
    for width, tokens, steps in ((64, 16, 40), (512, 256, 6)):
        options = {
            "shape": {"width": width, "layers": 4},
            "tokens": tokens,
            "micro_batches": 4,
            "steps": steps,
        }
        ours, theirs = (on_ranks("2", each, **options)["step"] for each in (with_outlast, with_torch))
        print(f"  width {width:4}: outlast {ours * 1e3:7.1f} ms, parallelize_module {theirs * 1e3:7.1f} ms")


if __name__ == "__main__":
    parts = {"loss": loss, "resharding": resharding, "torch": beside_torch}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    if unknown := set(chosen := parser.parse_args().parts) - parts.keys():
        parser.error(f"there is no part called {', '.join(unknown)}")
    import torch._dynamo  # Every optimizer does, and here it is done once for all ranks.

    for name in chosen:
        parts[name]()
