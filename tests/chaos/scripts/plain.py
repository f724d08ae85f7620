"""An ordinary DDP script. `forgetful` leaves its scheduler out, and `amnesiac` saves but never loads."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
steps, data = int(sys.argv[1]), torch.randn(10, 24, 4)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
parts = {"model": model, "optimizer": optimizer} | (
    {} if "forgetful" in sys.argv else {"scheduler": scheduler}
)

done, path = 0, Path(os.environ["OUTLAST_CHECKPOINT_PATH"], "latest.pt")
if path.exists() and "amnesiac" not in sys.argv:
    saved = torch.load(path)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    done = saved["step"]
replicated = torch.nn.parallel.DistributedDataParallel(model)

for step in range(done, steps):
    x = data[step % 10, dist.get_rank() :: dist.get_world_size()]
    (replicated(x)[:, 0] - x.prod(1)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    time.sleep(0.02)
    if dist.get_rank() == 0 and step % 10 == 9:
        state = {name: part.state_dict() for name, part in parts.items()} | {"step": step + 1}
        torch.save(state, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
dist.barrier()
dist.destroy_process_group()
