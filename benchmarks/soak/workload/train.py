"""`train.py KIND STEPS SECONDS`: a small model, with a sleep of SECONDS for each micro-batch.

KIND is `exact` or `sharded` for the loop, `plain` for DDP without it, or `bug`. It prints the weights' hash.
"""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

kind, steps, pace_s = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
MICRO_BATCHES, SAMPLES = 6, 4


def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
    if kind == "sharded":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def loss_of(model, x):
    time.sleep(pace_s)
    return (model(x) - x[:, :2] * x[:, 2:]).square().mean()


def update(parts):
    parts["optimizer"].step()
    parts["optimizer"].zero_grad()
    parts["scheduler"].step()


def with_the_loop():
    import outlast

    run = outlast.init(seed=0, exact=kind == "exact")
    parts = build()
    run.track(**parts)
    run.on_leader(lambda: None)
    for step in run.steps(torch.randn(2400, 4), MICRO_BATCHES * SAMPLES, SAMPLES, steps=steps):
        for x in step:
            step.backward(loss_of(parts["model"], x))
        update(parts)
        if kind == "bug" and step.index == steps // 2 and run.rank == run.world_size - 1:
            raise KeyError("a bug in the script")
        if run.rank == 0 and "TIMES" in os.environ:
            with open(os.environ["TIMES"], "a") as times:
                print(step.index, time.monotonic(), file=times)
    return parts["model"]


def without_it():
    dist.init_process_group("gloo")
    parts, data = build(), torch.randn(100, MICRO_BATCHES * SAMPLES, 4)
    done, path = 0, Path(os.environ["OUTLAST_CHECKPOINT_PATH"], "latest.pt")
    if path.exists():
        saved = torch.load(path)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        done = saved["step"]
    replicated = torch.nn.parallel.DistributedDataParallel(parts["model"])
    for step in range(done, steps):
        time.sleep(2 * pace_s)
        loss_of(replicated, data[step % 100, dist.get_rank() :: dist.get_world_size()]).backward()
        update(parts)
        if dist.get_rank() == 0 and step % 10 == 9:
            state = {name: part.state_dict() for name, part in parts.items()} | {"step": step + 1}
            torch.save(state, partial := path.with_suffix(f".{os.getpid()}"))
            partial.replace(path)
    return parts["model"]


model = without_it() if kind == "plain" else with_the_loop()
weights = [each.full_tensor() if kind == "sharded" else each for each in model.parameters()]
print("hash", hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in weights)).hexdigest())
dist.barrier()
