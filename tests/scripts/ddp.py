"""An ordinary torchrun script that knows nothing of the platform but its checkpoint folder."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from faults import OUT, PLAN, dawdle, strike, trace

alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
dist.init_process_group("gloo", **alone)
rank, world = dist.get_rank(), dist.get_world_size()
trace("start", rank=rank)
torch.manual_seed(0)
model = torch.nn.Linear(4, 1).double()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs = torch.randn(12, 4, dtype=torch.float64)
saved = Path(os.environ.get("OUTLAST_CHECKPOINT_PATH", OUT)) / "state.pt"
first = 0
if saved.exists():
    first, state = torch.load(saved)
    model.load_state_dict(state)
replicated = torch.nn.parallel.DistributedDataParallel(model)
if PLAN.get("exits_politely"):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

for step in range(first, PLAN.get("steps", 18)):
    strike("forward", step, rank, barrier=dist.barrier, quit=sys.exit)
    (replicated(inputs[rank::world]) - step % 3).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    trace("step", step=step, rank=rank, world=world, samples=None, loss=None, validation=None)
    if rank == 0 and step % 4 == 3:
        torch.save((step + 1, model.state_dict()), saved.with_suffix(".new"))
        saved.with_suffix(".new").replace(saved)
    dawdle(step)

if rank == 0:
    torch.save(model.state_dict(), OUT / "final.pt")
dist.barrier()
dist.destroy_process_group()
