"""Ordinary tensors that are one rank's part of a larger one, in replicas that may each cut it differently."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NoReturn

import torch

from outlast_checkpoint.boxes import Box
from outlast_checkpoint.errors import CheckpointError

_MARK = "_outlast_part"


@dataclass(frozen=True)
class Part:
    shape: tuple[int, ...]
    """Of the whole."""
    dim: int
    spans: tuple[range, ...]
    """The slices of the whole along `dim` that lie side by side in the part."""
    replicas: Callable[[], Sequence[int]]
    """How many ranks each replica has now. A replica's ranks are consecutive, and hold the whole once."""

    def boxes(self) -> list[tuple[Box, tuple[slice, ...]]]:
        """Each box of the whole that is here, and its index in the part."""
        whole, origins = Box.whole(self.shape), accumulate(map(len, self.spans), initial=0)
        return [
            (
                whole.along(self.dim, span.start, len(span)),
                (*[slice(None)] * self.dim, slice(at, at + len(span))),
            )
            for span, at in zip(self.spans, origins, strict=False)
            if span
        ]

    def __deepcopy__(self, memo: Any) -> "Part":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "This tensor is only one rank's part of a tensor-parallel one, so a pickle would lose the rest. "
            "Save run.full_state_dict(model), or use `platform checkpoint export`"
        )


def mark(tensor: torch.Tensor, part: Part | None) -> torch.Tensor:
    if part:
        setattr(tensor, _MARK, part)
    return tensor


def part_of(tensor: torch.Tensor) -> Part | None:
    return getattr(tensor, _MARK, None)


def whole_shape(tensor: torch.Tensor) -> Sequence[int]:
    part = part_of(tensor)
    return part.shape if part else tensor.shape


def mark_state(optimizer: torch.optim.Optimizer) -> None:
    """State in the shape of its parameter is cut as that is."""
    for parameter, slots in optimizer.state.items():
        if part := part_of(parameter):
            for value in slots.values():
                if isinstance(value, torch.Tensor) and value.shape == parameter.shape:
                    mark(value, part)


def written_by(rank: int, world_size: int, sizes: Mapping[str, int], replicas: Sequence[int]) -> set[str]:
    """The tensors of these `sizes` that this rank's replica saves. Larger replicas take more."""
    if sum(replicas) != world_size:
        raise CheckpointError(
            f"This state is split over {sum(replicas)} ranks, and all of them must save it, not {world_size}"
        )
    mine = next(index for index, end in enumerate(accumulate(replicas)) if rank < end)
    loads, names = [0] * len(replicas), set()
    for name, size in sorted(sizes.items(), key=lambda item: (-item[1], item[0])):
        writer = min(range(len(replicas)), key=lambda index: (loads[index] + size) / replicas[index])
        loads[writer] += size
        if writer == mine:
            names.add(name)
    return names
