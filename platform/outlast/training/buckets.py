"""Gradients gathered into flat buffers, and the two ways of summing those across ranks."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch

from outlast.training.channel import Channel, Pending
from outlast.training.tree_sum import TreeSum, subtrees_of

Shares = tuple[range, ...]
"""The micro-batches of each replica."""

BUCKET_BYTES = 25 << 20
ALIGNMENT = 16
"""In elements. Vectorised and fused optimizer kernels want aligned gradients."""


class Bucket:
    """Adds each gradient as it comes, and all-reduces."""

    def __init__(self, parameters: Sequence[torch.Tensor], channel: Channel) -> None:
        self.parameters = parameters
        self._channel = channel
        self._offsets = [0]
        for parameter in parameters:
            self._offsets.append(self._offsets[-1] + round_up(parameter.numel(), ALIGNMENT))
        self._slice_length = round_up(-(-self._offsets[-1] // channel.size), ALIGNMENT)
        self.total = self._allocate()
        self.views = self._views_of(self.total)
        self._written = [False] * len(parameters)

    def begin(self, shares: Shares) -> None:
        self._written = [False] * len(self.parameters)

    def take(self, index: int, gradient: torch.Tensor) -> None:
        self._write(self.views, index, gradient)

    def end_micro_batch(self, micro_index: int) -> None:
        """Nothing more will be taken for it."""

    def local_sums(self) -> list[torch.Tensor]:
        """This rank's contribution, complete. Call once, before `send`."""
        self._zero_unwritten(self.views)
        return [self.total]

    def send(self) -> list[Pending]:
        return self._channel.all_reduce(self.total)

    def send_again(self) -> list[Pending]:
        """The second round, for a sum that needs one."""
        return []

    def gradients(self, factor: float) -> list[torch.Tensor]:
        """Each parameter's, once the sum is finished."""
        if factor != 1:
            self.total.mul_(factor)
        return self.views

    def _write(self, views: list[torch.Tensor], index: int, gradient: torch.Tensor) -> None:
        if self._written[index]:
            views[index].add_(gradient)
        elif gradient.is_sparse:
            views[index].zero_().add_(gradient)
        else:
            views[index].copy_(gradient)
        self._written[index] = True

    def _zero_unwritten(self, views: list[torch.Tensor]) -> None:
        for view, written in zip(views, self._written, strict=True):
            if not written:
                view.zero_()

    def _allocate(self) -> torch.Tensor:
        return self.parameters[0].new_zeros(self._slice_length * self._channel.size)

    def _views_of(self, flat: torch.Tensor) -> list[torch.Tensor]:
        # Laid out as the parameters are (channels_last), which autograd and fused optimizers expect.
        return [
            flat.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride(), offset)
            for parameter, offset in zip(self.parameters, self._offsets, strict=False)
        ]


class ExactBucket(Bucket):
    """Sums in a fixed tree: each rank adds the subtrees it holds, then finishes one slice for everyone."""

    def __init__(self, parameters: Sequence[torch.Tensor], channel: Channel) -> None:
        super().__init__(parameters, channel)
        self._buffers: list[tuple[torch.Tensor, list[torch.Tensor]]] = []
        self._inboxes: list[torch.Tensor] = []

    def begin(self, shares: Shares) -> None:
        super().begin(shares)
        self._leaves = sum(map(len, shares))
        self._subtrees = _subtrees_by_rank(shares)
        self._sum = TreeSum(self._leaves, torch.Tensor.add_)

    def take(self, index: int, gradient: torch.Tensor) -> None:
        self._write(self._leaf()[1], index, gradient)

    def end_micro_batch(self, micro_index: int) -> None:
        flat, views = self._leaf()
        self._zero_unwritten(views)
        self._sum.push(micro_index, 1, flat)
        self._written = [False] * len(self.parameters)

    def _leaf(self) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Siblings are added into the left one, so the sum's n-th subtree is always in the n-th buffer."""
        depth = len(self._sum.subtrees)
        if depth == len(self._buffers):
            flat = self._allocate()
            self._buffers.append((flat, self._views_of(flat)))
        return self._buffers[depth]

    def local_sums(self) -> list[torch.Tensor]:
        return [subtree.value for subtree in self._sum.subtrees]

    def send(self) -> list[Pending]:
        mine, size, length = self.local_sums(), self._channel.size, self._slice_length
        pending = []
        for turn in range(max(map(len, self._subtrees))):
            if turn == len(self._inboxes):
                self._inboxes.append(self._allocate())
            receive_sizes = [length * (turn < len(subtrees)) for subtrees in self._subtrees]
            sent = mine[turn] if turn < len(mine) else self.total[:0]
            inbox = self._inboxes[turn][: sum(receive_sizes)]
            pending += self._channel.all_to_all(inbox, sent, receive_sizes, [len(sent) // size] * size)
        return pending

    def send_again(self) -> list[Pending]:
        slices = [iter(inbox.split(self._slice_length)) for inbox in self._inboxes]
        parts = {place: next(slices[turn]) for places in self._subtrees for turn, place in enumerate(places)}
        whole = TreeSum(self._leaves, torch.Tensor.add_)
        for start, span in sorted(parts):
            whole.push(start, span, parts[start, span])
        (root,) = whole.subtrees
        return self._channel.all_gather(self.total, root.value)


def divide(
    parameters: Sequence[torch.Tensor], weigh: Callable[[torch.Tensor], int] = lambda each: each.nbytes
) -> list[list[torch.Tensor]]:
    """The parameters of each bucket."""
    groups: list[list[torch.Tensor]] = []
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[torch.Tensor], int]] = {}
    for parameter in parameters:
        kind = (parameter.dtype, parameter.device)
        group, size = filling.get(kind, ([], 0))
        if not group or size >= BUCKET_BYTES:
            group, size = [], 0
            groups.append(group)
        group.append(parameter)
        filling[kind] = (group, size + weigh(parameter))
    return groups


def replicated_buckets(parameters: Sequence[torch.Tensor], channel: Channel, exact: bool) -> list[Bucket]:
    return [(ExactBucket if exact else Bucket)(group, channel) for group in divide(parameters)]


@lru_cache(maxsize=8)
def _subtrees_by_rank(shares: Shares) -> list[list[tuple[int, int]]]:
    return [subtrees_of(share, sum(map(len, shares))) for share in shares]


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
