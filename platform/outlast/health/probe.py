"""`python -m outlast.health.probe`: the child process in which checks run, as `prober` asks."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from outlast.health import collectives, inspection, loads
from outlast.health.machine import Machine
from outlast.health.numa import bind_to_gpus
from outlast.health.prober import MARK, REQUEST_VARIABLE


def _run(name: str, work: Callable[[], Any]) -> None:
    """Its name goes first, so that a hang or a crash can be laid at its door."""
    print(f"\n{MARK}{json.dumps({'begin': name})}", flush=True)
    if (result := work()) is not None:
        print(f"\n{MARK}{json.dumps({'result': asdict(result)})}", flush=True)


def _join(request: dict[str, Any], device: torch.device) -> None:
    torch.cuda.empty_cache()  # NCCL allocates for itself, and the memory test has left it little.
    patience = timedelta(seconds=request["patience"])
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=dist.TCPStore(request["host"], request["port"], timeout=patience),
        rank=request["rank"],
        world_size=request["world_size"],
        timeout=patience,
    )


def main() -> None:
    request = json.loads(os.environ[REQUEST_VARIABLE])
    gpus, index = request.get("gpus", []), request.get("index", 0)
    device = torch.device("cuda", index) if gpus else torch.device("cpu")

    def use_gpu() -> None:
        bind_to_gpus([gpus[index]])
        torch.cuda.set_device(device)

    steps: dict[str, Callable[[], Any]] = {
        "inspection": lambda: inspection.inspect(Machine(Path(request["root"])), request["declared"]),
        "dcgm": inspection.dcgm_diagnostic,
        "cuda": use_gpu,
        "memory": partial(loads.memory, device),
        "matmul": lambda: loads.matmul(device, request["gpu_seconds"]),
        "transfer": partial(loads.transfer, device),
        "rendezvous": partial(_join, request, device),
        "all_reduce": partial(collectives.all_reduce, device),
        "all_gather": partial(collectives.all_gather, device),
        "all_to_all": partial(collectives.all_to_all, device),
        "training": partial(collectives.training, device),
        "farewell": lambda: dist.barrier() and None,  # Nobody leaves while another still reads from it.
    }
    for name in request["steps"]:
        _run(name, steps[name])
    os._exit(0)  # Taking a process group apart can block.


if __name__ == "__main__":
    main()
