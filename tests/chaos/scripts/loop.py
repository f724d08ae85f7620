"""A loop job. With `forgetful` it does not track its scheduler."""

import sys
import time

import torch

import outlast

run = outlast.init(seed=0)
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
steps = int(sys.argv[1])
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
run.track(model=model, optimizer=optimizer)
if "forgetful" not in sys.argv:
    run.track(scheduler=scheduler)

for step in run.steps(torch.randn(240, 4), batch_size=24, micro_batch_size=4, steps=steps):
    for x in step:
        step.backward((model(x)[:, 0] - x.prod(1)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    time.sleep(0.02)
