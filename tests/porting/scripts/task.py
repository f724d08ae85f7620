"""The model and data of the examples in docs/porting.md: a small ResNet, and noisy pictures of four kinds.

The examples run as they are printed, so this module also brings the faults and records each rank's result.
"""

import atexit
import os

import torch
import torch.distributed as dist
from faults import OUT, PLAN, strike, trace
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook


def _convolution(inputs):
    return nn.Conv2d(inputs, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(*_convolution(3), nn.ReLU())
        self.block = nn.Sequential(*_convolution(8), nn.ReLU(), *_convolution(8))
        self.head = nn.Linear(8, 4)
        atexit.register(lambda: torch.save(self.state_dict(), OUT / f"final-{os.environ.get('RANK')}.pt"))

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.block(x)).relu().mean((2, 3)))


class Pictures(torch.utils.data.Dataset):
    def __init__(self, count, seed):
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.randint(4, (count,), generator=generator)
        self.pictures = torch.randn(count, 3, 6, 6, generator=generator) + self.labels.view(-1, 1, 1, 1)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        is_flipped = PLAN.get("augments") and torch.rand(()) < 0.5
        return self.pictures[index].flip(2) if is_flipped else self.pictures[index], self.labels[index]


def _after_step(optimizer, *_):
    step = int(next(iter(optimizer.state.values()))["step"])
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    trace("step", step=step, rank=rank, world=world)
    strike("update", step, rank)


register_optimizer_step_post_hook(_after_step)
train_set, validation_set = Pictures(128, seed=1), Pictures(100, seed=2)
