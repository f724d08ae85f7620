"""Random numbers that depend on where in the run they are drawn, never on who draws them."""

import random

import numpy as np
import torch
import xxhash


def reseed(device: torch.device, seed: int, *place: object) -> None:
    number = xxhash.xxh3_64_intdigest(repr((seed, *place)).encode())
    # Not torch.manual_seed: it queues a formatted traceback for each kind of device that is not in use.
    torch.default_generator.manual_seed(number)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(number)
    random.seed(number)
    np.random.seed(number >> 32)
