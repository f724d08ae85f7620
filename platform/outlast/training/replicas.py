"""Making replicas equal, and telling when they are not."""

import platform
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from outlast.training.channel import Channel
from outlast.training.tracked import Tracked
from outlast_checkpoint import tree
from outlast_checkpoint.tree.objects import dtype_name, dtype_named

_IN_FLIGHT_BYTES = 64 << 20
"""Bounds the scratch memory of ranks that only relay the state."""


class Disagreement(NamedTuple):
    kind: Literal["corrupt", "diverged"]
    ranks: list[int]
    evidence: str


def arithmetic_of(device: torch.device) -> str:
    """Replicas round alike, and so must stay identical, only where this is equal."""
    if device.type == "cuda":
        return f"{torch.__version__} {torch.cuda.get_device_name(device)}"
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{torch.__version__} {platform.machine()} {instructions} {torch.get_num_threads()}"


def compare(digests: Sequence[float | None], arithmetic: Sequence[str], what: str) -> Disagreement | None:
    """Outvote the odd replicas. A digest of None takes no part."""
    for kind in dict.fromkeys(arithmetic):
        alike = {
            rank: each for rank, each in enumerate(digests) if each is not None and arithmetic[rank] == kind
        }
        counts = Counter(alike.values())
        if len(counts) < 2:
            continue
        usual, votes = counts.most_common(1)[0]
        if 2 * votes <= len(alike):
            return Disagreement(
                "diverged", list(alike), f"the replicas' {what} differ, and no majority agrees"
            )
        odd = [rank for rank, each in alike.items() if each != usual]
        return Disagreement(
            "corrupt", odd, f"its {what} differ from those of the {votes} replicas that agree"
        )
    return None


def transfer(channel: Channel, tracked: Tracked, donor: int, *, receive: bool, device: torch.device) -> None:
    """Nothing is applied until all of it has arrived."""
    description = None
    tensors: dict[str, torch.Tensor] = {}
    if channel.rank == donor:
        skeleton, tensors = tree.flatten(tracked.state)
        layout = [(name, dtype_name(each.dtype), each.shape, each.is_cuda) for name, each in tensors.items()]
        description = (skeleton, layout)
    skeleton, layout = channel.exchange(description, "state transfer")[donor]
    pending, in_flight = [], 0
    for name, dtype, shape, on_gpu in layout:
        place = device if on_gpu else torch.device("cpu")
        if channel.rank == donor:
            tensor = tensors[name].to(place).contiguous()
        else:
            tensor = torch.empty(shape, dtype=dtype_named(dtype), device=place)
        if tensor.numel():
            pending += channel.broadcast(tensor.view(-1).view(torch.uint8), donor)
        if receive:
            tensors[name] = tensor
        in_flight += tensor.nbytes
        if in_flight > _IN_FLIGHT_BYTES:
            channel.finish("state transfer", pending)
            pending, in_flight = [], 0
    channel.finish("state transfer", pending)
    if receive:
        tree.load(tracked.state, skeleton, tensors)
