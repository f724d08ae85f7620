"""States, damage and groups of ranks for the checkpoint library's tests."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from outlast_checkpoint import Checkpointer, Group, list_checkpoints, tree

MIB = 1 << 20


def state_of(step, mebibytes=3):
    """A state that can be made again from its step, with one tensor large enough to be divided."""
    generator = torch.Generator().manual_seed(step)
    return {
        "weights": {
            "large": torch.rand(mebibytes * 64, MIB // 256, generator=generator),
            "small": torch.rand(5, 7, generator=generator),
        },
        "progress": {"step": step},
    }


def assert_same(actual, expected):
    """Bit for bit."""
    (skeleton, tensors), (expected_skeleton, expected_tensors) = tree.flatten(actual), tree.flatten(expected)
    assert skeleton == expected_skeleton
    for name, tensor in tensors.items():
        other = expected_tensors[name]
        assert (tensor.dtype, tensor.shape) == (other.dtype, other.shape), name
        assert torch.equal(tree.objects.bytes_of_tensor(tensor), tree.objects.bytes_of_tensor(other)), name


def assert_restores(checkpoints, step, /, mebibytes=3, **arguments):
    state = state_of(10**6, mebibytes)
    assert checkpoints.restore(state, **arguments) == step
    assert_same(state, state_of(step, mebibytes))


def assert_stored(url, step, mebibytes=3):
    """A new Checkpointer, with nothing in memory, finds `step`."""
    with Checkpointer(url) as checkpoints:
        assert_restores(checkpoints, step, mebibytes)


def store(url, *steps, **settings):
    with Checkpointer(url, **settings) as checkpoints:
        for step in steps:
            checkpoints.save(step, state_of(step)).result()


def steps_in(url):
    return [checkpoint.step for checkpoint in list_checkpoints(url)]


def folder_of(url, step):
    (checkpoint,) = (checkpoint for checkpoint in list_checkpoints(url) if checkpoint.step == step)
    return Path(checkpoint.url)


def flip_bit(path, offset=-1):
    with open(path, "r+b") as file:
        file.seek(offset, 2 if offset < 0 else 0)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))


def snapshots_in(pid):
    """One path for each piece of shared memory that a process holds."""
    found = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        try:
            if "outlast-snapshot" in str(path.readlink()):
                found[path.stat().st_ino] = path
        except FileNotFoundError:
            continue
    return list(found.values())


def groups_of(keepers, generation, others=()):
    """A Group for each of `keepers`, for ranks that are threads."""
    barrier, values = threading.Barrier(len(keepers), timeout=60), [None] * len(keepers)

    def exchange_for(rank):
        def exchange(value):
            values[rank] = json.dumps(value)
            barrier.wait()
            gathered = [json.loads(value) for value in values]
            barrier.wait()
            return gathered

        return exchange

    addresses, spare = [keeper.address for keeper in keepers], [keeper.address for keeper in others]
    return [
        Group(rank, len(keepers), (1, generation), addresses, spare, exchange_for(rank))
        for rank in range(len(keepers))
    ]


def on_each(ranks, action):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(action, ranks))


def save_on(ranks, step, mebibytes=3, **arguments):
    state = state_of(step, mebibytes)
    for future in [rank.save(step, state, **arguments) for rank in ranks]:
        future.result(60)
