"""The model, data and step log that every system under test shares."""

import argparse
import os
import time
from itertools import pairwise

import torch
from torch import nn

RANKS = 3
BATCH_SIZE = 192
WIDTHS = {"small": [256, 1024, 1024, 16], "100M": [256, 7000, 7000, 7000, 16]}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", help="for the step log and checkpoints")
    parser.add_argument("--model", choices=WIDTHS, default="small")
    parser.add_argument("--pad", type=float, default=0.0, help="seconds of sleep that stand in for compute")
    parser.add_argument(
        "--save-every", type=int, default=0, help="steps between the script's own checkpoints"
    )
    parser.add_argument("--timeout", type=float, help="seconds after which a collective fails")
    parser.add_argument("--exact", action="store_true")
    parser.add_argument("--bug-at", type=int, help="the step in which rank 1 raises")
    return parser.parse_args()


def build(size: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    layers = [layer for pair in pairwise(WIDTHS[size]) for layer in (nn.Linear(*pair), nn.ReLU())]
    model = nn.Sequential(*layers[:-1])
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4)


def batch(step: int, part: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(size, 256, generator=torch.Generator().manual_seed(step * BATCH_SIZE + part))
    return inputs, inputs[:, :16].argmax(dim=1)


def log_step(arguments: argparse.Namespace, step: int, rank: int, world_size: int) -> None:
    """`step` steps are complete. The monotonic clock is the same in every process of a machine."""
    with open(os.path.join(arguments.folder, "steps"), "a") as log:
        log.write(f"{time.monotonic()} {step} {rank} {world_size} {os.getpid()}\n")
    if step == arguments.bug_at and rank == 1:
        raise ValueError("A bug, on purpose")
