"""An ordinary DistributedDataParallel script that resumes from its own checkpoints."""

import argparse
import itertools
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import BATCH_SIZE, batch, build, log_step, parse_arguments
from torch.nn.parallel import DistributedDataParallel


def train(arguments: argparse.Namespace) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    model, optimizer = build(arguments.model)
    done, checkpoint = 0, os.path.join(arguments.folder, "checkpoint.pt")
    if os.path.exists(checkpoint):
        state = torch.load(checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    replicated = DistributedDataParallel(model)

    for step in itertools.count(done + 1):
        time.sleep(arguments.pad)
        inputs, targets = batch(step, rank, BATCH_SIZE // world_size)
        F.cross_entropy(replicated(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        if arguments.save_every and step % arguments.save_every == 0 and rank == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, f"{checkpoint}.partial")
            os.replace(f"{checkpoint}.partial", checkpoint)
        log_step(arguments, step, rank, world_size)
        if arguments.timeout and step == done + 1:
            # Only now, because ranks take longer than this to find each other.
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=arguments.timeout))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(parse_arguments())
