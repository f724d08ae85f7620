"""A tensor-parallel run with dropout, clipping, a scheduler and evaluation, for faults to strike."""

import torch
from faults import OUT, PLAN, dawdle, due, strike, trace
from split_models import MODELS, documents, loss_of

import outlast
from outlast.training.channel import Channel


def striking(channel, operation, pending, finish=Channel.finish):
    strike(operation, index, run and run.rank)
    finish(channel, operation, pending)
    strike(f"after {operation}", index, run and run.rank)


def validate(tokens):
    strike("evaluate", index, run.rank)
    return loss_of(model, tokens)


run, index = None, None
Channel.finish = striking
run = outlast.init(seed=7)
model, plan = MODELS["fused"]()
model.double()
if PLAN.get("split"):
    run.parallelize(model, plan)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003, eps=1e-4)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
counters = {"bodies": 0}
run.track(model=model, optimizer=optimizer, scheduler=scheduler, counters=counters)

for step in run.steps(documents(34), 6, 2, steps=PLAN.get("steps", 18)):
    index, share = step.index, 0
    counters["bodies"] += 1
    for tokens in step:
        strike("forward", index, run.rank)
        if run.degree < PLAN.get("fits_from", 1):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        loss = loss_of(model, tokens)
        step.backward(loss * torch.nan if any(due("loss", index, run.rank)) else loss)
        step.metric("rows", len(tokens), "sum")
        share += 1
    strike("optimizer", index, run.rank)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    dawdle(index)
    trace(
        "step",
        step=index,
        rank=run.rank,
        world=run.world_size,
        replicas=run.replicas,
        degree=run.degree,
        share=share,
        loss=step.loss,
        samples=step.metrics["rows"],
        validation=run.evaluate(documents(7), validate, 2) if step.ends_epoch else None,
    )

weights = run.full_state_dict(model)
if run.rank == 0:
    torch.save({**weights, "bodies": torch.tensor(counters["bodies"])}, OUT / "final.pt")
