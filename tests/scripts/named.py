"""A loop that takes a named sum over its ranks after each step, inside one block around the whole loop."""

import faults
import torch

import outlast

run = outlast.init()
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
run.track(model=model, optimizer=optimizer)

with outlast.parallel.Collectives() as c:
    for step in run.steps(torch.randn(60, 2), 6, 1, steps=faults.PLAN["steps"]):
        for x in step:
            faults.strike("forward", step.index, run.rank)
            step.backward(model(x).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        faults.strike("outer", step.index, run.rank)
        shape = 2 if list(faults.due("shape", step.index, run.rank)) else 1
        with outlast.parallel.Collectives() as inner:
            names = "ab" if run.rank % 2 else "ba"
            sums = {name: inner.all_reduce(name, torch.full((shape,), ord(name))) for name in names}
        assert [sums[name].wait().item() for name in "ab"] == [97 * run.world_size, 98 * run.world_size]
        faults.trace("step", step=step.index, rank=run.rank, world=run.world_size)
        faults.dawdle(step.index)
