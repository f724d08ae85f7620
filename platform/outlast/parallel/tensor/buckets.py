"""Summing gradients over replicas that hold them in different pieces.

Each gradient is cut wherever any replica cuts it. Every piece then has one holder in each replica, and those
all-reduce it directly: nothing moves inside a replica, and no rank sends more than its own part.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from outlast.parallel.tensor.cuts import Cut, common_runs, units_of
from outlast.training.buckets import ALIGNMENT, Bucket, divide, round_up
from outlast.training.channel import Channel, Pending
from outlast.training.layout import Layout
from outlast_checkpoint.parts import whole_shape

Holders = tuple[int, ...]
"""A rank of each replica."""


class WholeBucket(Bucket):
    """Of parameters that every rank has whole. All ranks of a replica compute the same, so one speaks."""

    def __init__(self, parameters: Sequence[torch.Tensor], channel: Channel, layout: Layout) -> None:
        super().__init__(parameters, channel)
        self._speaks = layout.place_of(channel.rank) == 0
        self._is_compared = layout.degrees[layout.replica_of(channel.rank)] > 1
        self.norms: list[torch.Tensor] = []
        """Of this rank's own gradients, to show whether they really are the same."""

    def send(self) -> list[Pending]:
        if self._is_compared:
            self.norms = list(torch._foreach_norm(self.views))
        if not self._speaks:
            self.total.zero_()
        return super().send()


class Piece(NamedTuple):
    owner: int
    """The index of its parameter in the bucket."""
    dim: int
    span: range
    """In this rank's part."""


class ShardBucket(Bucket):
    """Gradients lie in the order of their holders while they are summed, and by parameter afterwards."""

    def __init__(self, parameters: Sequence[torch.Tensor], pieces: Mapping[Holders, list[Piece]]) -> None:
        self.parameters = parameters
        self._written = [False] * len(parameters)
        self._pieces = {holders: pieces[holders] for holders in sorted(pieces)}
        listed = [piece for each in self._pieces.values() for piece in each]
        self.length = max(_room([self._slice(piece) for piece in listed]), _room(parameters))
        self.is_resharded = any(
            len(piece.span) != parameters[piece.owner].shape[piece.dim] for piece in listed
        )

    def _slice(self, piece: Piece, tensor: torch.Tensor | None = None) -> torch.Tensor:
        tensor = self.parameters[piece.owner].detach() if tensor is None else tensor
        return tensor.narrow(piece.dim, piece.span.start, len(piece.span))

    def settle(self, wire: torch.Tensor, home: torch.Tensor, channels: Mapping[Holders, Channel]) -> None:
        """`wire` is where it is summed, and `home` where it is put together again if it must be."""
        self.total, self.views = wire, _carve(home, self.parameters)
        self._messages: list[tuple[Channel, torch.Tensor]] = []
        self._wired: list[list[tuple[Piece, torch.Tensor]]] = [[] for _ in self.parameters]
        for holders, pieces in self._pieces.items():
            slices = [self._slice(piece) for piece in pieces]
            message, wire = wire[: _room(slices)], wire[_room(slices) :]
            self._messages.append((channels[holders], message))
            for piece, view in zip(pieces, _carve(message, slices), strict=True):
                self._wired[piece.owner].append((piece, view))
                if not self.is_resharded:
                    self.views[piece.owner] = view

    def take(self, index: int, gradient: torch.Tensor) -> None:
        write = torch.Tensor.add_ if self._written[index] else torch.Tensor.copy_
        for piece, view in self._wired[index]:
            write(view, self._slice(piece, gradient))
        self._written[index] = True

    def local_sums(self) -> list[torch.Tensor]:
        for wired, written in zip(self._wired, self._written, strict=True):
            for _, view in () if written else wired:
                view.zero_()
        # Not the whole buffer: the gaps between pieces may hold what another bucket's gradients left there.
        return [view for wired in self._wired for _, view in wired] if self.is_resharded else [self.total]

    def send(self) -> list[Pending]:
        return [each for channel, message in self._messages for each in channel.all_reduce(message)]

    def gradients(self, factor: float) -> list[torch.Tensor]:
        if not self.is_resharded:
            return super().gradients(factor)
        for gradient, wired in zip(self.views, self._wired, strict=True):
            for piece, view in wired:
                torch.mul(view, factor, out=self._slice(piece, gradient))
        return self.views


def make_buckets(
    parameters: Sequence[torch.Tensor],
    cuts: Mapping[int, Cut],
    layout: Layout,
    channel: Channel,
    connect: Callable[[Holders], Channel],
) -> list[Bucket]:
    """`parameters` are in the order in which their gradients come, and `cuts` is by their id."""
    whole = [each for each in parameters if id(each) not in cuts]
    shards = [each for each in parameters if id(each) in cuts]
    pieces = {cut: _pieces(cut, layout, channel.rank) for cut in {cuts[id(each)] for each in shards}}
    # Every rank connects in one order, or two could each wait for the other.
    everyone = sorted({holders for each in pieces.values() for holders, _ in each})
    channels = {holders: connect(holders) for holders in everyone}
    buckets = []
    # By the size of the whole, so that ranks with unequal parts still make the same buckets.
    for group in divide(
        shards, lambda each: math.prod(whole_shape(each)) * each.itemsize // max(layout.degrees)
    ):
        by_holders = defaultdict(list)
        for index, cut in enumerate(cuts[id(each)] for each in group):
            for holders, span in pieces[cut]:
                by_holders[holders].append(Piece(index, cut.dim, span))
        buckets.append(ShardBucket(group, by_holders))
    _allocate(buckets, channels)
    # Buckets are sent in order, so one that fills late must not stand before one that fills early.
    order = {id(each): position for position, each in enumerate(parameters)}
    return sorted(
        [*buckets, *(WholeBucket(group, channel, layout) for group in divide(whole))],
        key=lambda bucket: order[id(bucket.parameters[-1])],
    )


def _pieces(cut: Cut, layout: Layout, rank: int) -> list[tuple[Holders, range]]:
    held = units_of(cut.units, layout.degrees[layout.replica_of(rank)], layout.place_of(rank))
    found = []
    for run, places in common_runs(cut.units, layout.degrees):
        if run.start in held:
            holders = tuple(ranks[place] for ranks, place in zip(layout.ranks, places, strict=True))
            is_uniform = len(set(layout.degrees)) == 1
            spans = [range(len(held) * cut.unit_width)] if is_uniform else cut.spans(run, within=held)
            found += [(holders, span) for span in spans]
    return found


def _allocate(buckets: Sequence[ShardBucket], channels: Mapping[Holders, Channel]) -> None:
    """Resharding takes one copy and the memory of one more bucket.

    Each bucket is put together that far before where it was summed, in room that those before it have left.
    """
    resharded = defaultdict(list)
    for bucket in buckets:
        first = bucket.parameters[0]
        if bucket.is_resharded:
            resharded[first.dtype, first.device].append(bucket)
        else:
            flat = first.new_zeros(bucket.length)
            bucket.settle(flat, flat, channels)
    for alike in resharded.values():
        lengths = [bucket.length for bucket in alike]
        arena = alike[0].parameters[0].new_zeros(max(lengths) + sum(lengths))
        for bucket, start in zip(alike, accumulate(lengths, initial=0), strict=False):
            wire = arena.narrow(0, start + max(lengths), bucket.length)
            bucket.settle(wire, arena.narrow(0, start, bucket.length), channels)


def _room(tensors: Sequence[torch.Tensor]) -> int:
    return sum(round_up(each.numel(), ALIGNMENT) for each in tensors)


def _carve(flat: torch.Tensor, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    starts = accumulate((_room([each]) for each in like), initial=0)
    return [
        flat.narrow(0, start, each.numel()).view(each.shape)
        for each, start in zip(like, starts, strict=False)
    ]
