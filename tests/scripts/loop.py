"""All that makes recovery hard: dropout, BatchNorm, clipping, a scheduler, a short batch."""

import time

import torch
import torch.distributed as dist
from faults import OUT, PLAN, dawdle, due, strike, trace
from torch import nn

import outlast
from outlast.training.channel import Channel

DTYPE = getattr(torch, PLAN.get("dtype", "float64"))


class Noisy(torch.utils.data.Dataset):
    def __init__(self, length):
        generator = torch.Generator().manual_seed(length)
        self.inputs = torch.randn(length, 8, generator=generator, dtype=DTYPE)
        self.labels = (self.inputs[:, 0] > self.inputs[:, 1]).long()

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + 0.1 * torch.randn(8, dtype=DTYPE), self.labels[index], index


def striking_around(wait):
    def striking(channel, operation, what):
        strike(operation, index, run.rank if run else None)
        result = wait(channel, operation, what)
        strike(f"after {operation}", index, run.rank if run else None)
        return result

    return striking


def flip_a_bit(tensor):
    tensor.detach().view(torch.uint8).view(-1)[0] ^= 1


def be_busy():
    with run.busy():
        time.sleep(5)


def raise_infrastructure():
    raise outlast.InfrastructureError("the data server is away")


run, index = None, None
Channel.finish, Channel.call = striking_around(Channel.finish), striking_around(Channel.call)
run = outlast.init(seed=7, exact=PLAN.get("exact", False))
trace("start", rank=run.rank)
strike("start", None, run.rank)
norm = nn.Identity() if PLAN.get("sharded") else nn.BatchNorm1d(32)
model = nn.Sequential(nn.Linear(8, 32), norm, nn.Tanh(), nn.Dropout(0.2), nn.Linear(32, 2)).to(DTYPE)
if PLAN.get("sharded"):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = None
    if replicas := PLAN.get("replicas"):
        mesh = init_device_mesh(
            "cpu", (replicas, run.world_size // replicas), mesh_dim_names=("replica", "shard")
        )
    for module in (model[0], model[4], model):
        fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
counters = {"bodies": 0}
run.track(model=model, optimizer=optimizer)
run.track(scheduler=scheduler, counters=counters)
if PLAN.get("leader_hook"):
    run.on_leader(lambda: trace("leader"))
if PLAN.get("barrier_first"):
    dist.barrier()


def validate(batch):
    strike("evaluate", index, run.rank)
    return {"loss": nn.functional.cross_entropy(model(batch[0]), batch[1])}


# 6 steps an epoch, and the last has a batch of 14 in micro-batches of 4, 4, 4 and 2.
data = Noisy(134)
steps = run.steps(
    data,
    24,
    PLAN.get("micro_batch", 4),
    steps=PLAN.get("steps", 18),
    shuffle=PLAN.get("shuffle", True),
    num_workers=PLAN.get("loaders", 0),
)
for step in steps:
    index = step.index
    counters["bodies"] += 1
    if PLAN.get("evaluate_first"):
        counters["validation"] = run.evaluate(Noisy(21), validate, 4)["loss"]
    for inputs, labels, indices in step:
        strike("forward", index, run.rank, infrastructure=raise_infrastructure, barrier=dist.barrier)
        with torch.autocast("cpu", enabled=PLAN.get("autocast", False)):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        if any(due("loss", index, run.rank)) or PLAN.get("poison", -1) in indices:
            loss = loss * torch.nan
        step.backward(loss)
        step.metric("world", run.world_size)
        for sample in indices.tolist():
            step.metric(f"sample {sample}", 1, "sum")
        dawdle(index)
    strike("optimizer", index, run.rank)
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    strike(
        "updated",
        index,
        run.rank,
        busy=be_busy,
        flip_weight=lambda: flip_a_bit(model[0].weight),
        flip_moment=lambda: optimizer.state[model[0].weight]["exp_avg"].mul_(2),
    )
    if PLAN.get("own_collective"):
        dist.all_reduce(ranks := torch.ones(1))
        assert int(ranks) == run.world_size
    validation = run.evaluate(Noisy(21), validate, 4)["loss"] if step.ends_epoch else None
    samples = sorted(
        int(name.split()[1])
        for name, times in step.metrics.items()
        if name != "world"
        for _ in range(int(times))
    )
    trace(
        "step",
        step=index,
        rank=run.rank,
        world=round(step.metrics["world"]),
        loss=step.loss,
        samples=samples,
        validation=validation,
    )
    if index == PLAN.get("break_at"):
        break

strike("end", None, run.rank)
weights = {name: getattr(each, "full_tensor", each.clone)() for name, each in model.state_dict().items()}
if run.rank == 0:
    torch.save({**weights, "bodies": torch.tensor(counters["bodies"])}, OUT / "final.pt")
