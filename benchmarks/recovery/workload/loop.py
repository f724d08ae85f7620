"""The same training, written with Outlast's loop."""

import time

import torch.nn.functional as F
from common import BATCH_SIZE, RANKS, batch, build, log_step, parse_arguments

import outlast

arguments = parse_arguments()
# Six divide evenly among two ranks as well as three. Unpadded, each rank does exactly what it does under DDP.
micro_batches = 2 * RANKS if arguments.pad else RANKS
size = BATCH_SIZE // micro_batches

run = outlast.init(seed=0, exact=arguments.exact)
model, optimizer = build(arguments.model)
run.track(model=model, optimizer=optimizer)

for step in run.steps(lambda step, part: batch(step, part, size), BATCH_SIZE, size, steps=10**9):
    for inputs, targets in step:
        # Inside the step, so that work which is redone is slept again, as it is in the other systems.
        time.sleep(arguments.pad * run.world_size / micro_batches)
        step.backward(F.cross_entropy(model(inputs), targets))
    optimizer.step()
    optimizer.zero_grad()
    log_step(arguments, step.index + 1, run.rank, run.world_size)
