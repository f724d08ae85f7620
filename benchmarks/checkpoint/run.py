"""Checkpointer beside torch.distributed.checkpoint (DCP), torch.save and a raw write, in one process each.

    python benchmarks/checkpoint/run.py --sizes 10MB,1GiB --tensors 100,50000
    python benchmarks/checkpoint/run.py --place s3://bucket/benchmark    # AWS_* variables name the server
    python benchmarks/checkpoint/run.py --minio                          # starts a MinIO of its own

stall     how long the save call keeps the training loop waiting
durable   from that call until the checkpoint is complete in storage, synced if that is a disk
load      into existing tensors, from storage with a warm cache. Only outlast verifies what it reads
Each figure is the median of the repeats, after two saves to warm up. `first` is the stall of the very first.
"""

import argparse
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack
from pathlib import Path

from pydantic import ByteSize, TypeAdapter

WARM_UPS = 2
FIGURES = ("first", "stall", "durable", "load")


def outlast(place, state):
    from outlast_checkpoint import Checkpointer

    # The others delete nothing either.
    checkpoints = Checkpointer(place, keep=None)
    reader = Checkpointer(place)  # has no snapshot in memory
    return lambda step: checkpoints.save(step, {"state": state}).result, lambda step: reader.restore(
        {"state": state}
    )


def dcp_default(place, state, **settings):
    import torch.distributed.checkpoint as dcp

    def save(step):
        started = dcp.async_save(state, checkpoint_id=f"{place}/{step}", **settings)
        return getattr(started, "upload_completion", started).result

    return save, lambda step: dcp.load(state, checkpoint_id=f"{place}/{step}")


def dcp_tuned(place, state):
    import torch
    import torch.distributed as dist
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    on_gpu = torch.cuda.is_available()
    options = StagingOptions(
        on_gpu, use_shared_memory=True, use_async_staging=False, use_non_blocking_copy=on_gpu
    )
    return dcp_default(
        place,
        state,
        async_stager=DefaultStager(options),
        async_checkpointer_type=AsyncCheckpointerType.PROCESS,
    )


def torch_save(place, state):
    import fsspec
    import torch

    def save(step):
        with fsspec.open(f"{place}/{step}.pt", "wb") as file:
            torch.save(state, file)
            sync(file, place)
        return lambda: None

    def load(step):
        with fsspec.open(f"{place}/{step}.pt") as file:
            loaded = torch.load(file, weights_only=True)
        torch._foreach_copy_(list(state.values()), list(loaded.values()))

    return save, load


def raw_write(place, state):
    import fsspec

    data = os.urandom(1 << 20) * (sum(tensor.nbytes for tensor in state.values()) >> 20)

    def save(step):
        with fsspec.open(f"{place}/{step}.bin", "wb") as file:
            file.write(data)
            sync(file, place)
        return lambda: None

    return save, None


def sync(file, place):
    if "://" not in place:
        file.flush()
        os.fsync(file.fileno())


METHODS = {method.__name__: method for method in (outlast, dcp_default, dcp_tuned, torch_save, raw_write)}


def measure(method, place, size, tensors, repeats, device):
    import fsspec
    import torch

    def make():
        generator = torch.Generator().manual_seed(0)
        return (
            (f"layer{n}", torch.rand(max(1, size // tensors // 4), generator=generator))
            for n in range(tensors)
        )

    def clock():
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    warnings.simplefilter("ignore")
    state = {name: tensor.to(device) for name, tensor in make()}
    save, load = METHODS[method](place, state)
    fs, root = fsspec.url_to_fs(place, use_listings_cache=False)
    stalls, durables, loads = [], [], []
    for step in range(WARM_UPS + repeats):
        if step:
            fs.rm(root, recursive=True)
        os.sync()
        start = clock()
        wait = save(step)
        stalls.append(clock() - start)
        wait()
        durables.append(clock() - start)
    for _ in range(1 + repeats if load else 0):
        torch._foreach_zero_(list(state.values()))
        start = clock()
        load(step)
        loads.append(clock() - start)
        assert all(state[name].cpu().equal(tensor) for name, tensor in make()), "the load gave other values"
    fs.rm(root, recursive=True)
    return {
        "first": stalls[0],
        "stall": statistics.median(stalls[WARM_UPS:]),
        "durable": statistics.median(durables[WARM_UPS:]),
        "load": statistics.median(loads[1:]) if load else None,
    }


def start_minio(stack, folder):
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    from support import s3

    if not s3.find_minio():
        sys.exit(
            "No minio on PATH or in .tools/bin. Try: micromamba create -p .tools -c conda-forge minio-server"
        )
    port = stack.enter_context(s3.s3_server(folder))
    os.environ.update(s3.CREDENTIALS, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}")
    return f"s3://{s3.BUCKET}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sizes", default="10MB,1GiB")
    parser.add_argument("--tensors", default="100")
    parser.add_argument("--methods", default=",".join(METHODS))
    parser.add_argument("--place", help="a folder or URL; by default a temporary folder")
    parser.add_argument("--minio", action="store_true")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--timeout", type=float, default=900, help="seconds for one row")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(*json.loads(arguments.measure))))
        return

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        place = start_minio(stack, folder) if arguments.minio else arguments.place or str(folder)
        print(f"| size | tensors | method | {' | '.join(f'{name} (s)' for name in FIGURES)} |\n{'|---' * 7}|")
        for size in arguments.sizes.split(","):
            for tensors in map(int, arguments.tensors.split(",")):
                for method in arguments.methods.split(","):
                    case = [
                        method,
                        f"{place}/{secrets.token_hex(4)}",
                        TypeAdapter(ByteSize).validate_python(size),
                    ]
                    cells = run_row([*case, tensors, arguments.repeats, arguments.device], arguments.timeout)
                    print(f"| {size} | {tensors:,} | {method} | {' | '.join(cells)} |", flush=True)


def run_row(case, timeout):
    command = [sys.executable, __file__, "--measure", json.dumps(case)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=timeout)
    except subprocess.TimeoutExpired:
        return ["timed out"] * len(FIGURES)
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        return ["failed"] * len(FIGURES)
    figures = json.loads(done.stdout.splitlines()[-1])
    return ["" if figures[name] is None else f"{figures[name]:.4f}" for name in FIGURES]


if __name__ == "__main__":
    main()
