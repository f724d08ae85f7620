"""Summing gradients over all micro-batches of all ranks, while the last backward pass is still running."""

import threading
from collections.abc import Callable, Sequence
from functools import partial

import torch

from outlast.training.buckets import Bucket, Shares
from outlast.training.channel import Channel, Pending
from outlast.training.errors import Interrupted, LoopUsageError
from outlast_checkpoint.tree.objects import is_dtensor, local_part

MakeBuckets = Callable[[Sequence[torch.Tensor], Channel], list[Bucket]]


class Reducer:
    """For one group and one set of trainable parameters."""

    def __init__(
        self, trainable: Sequence[torch.Tensor], channel: Channel, make_buckets: MakeBuckets, *, overlap: bool
    ) -> None:
        self.trainable, self.channel, self.overlap = trainable, channel, overlap
        # FSDP reduces its own.
        self._sharded = [parameter for parameter in trainable if is_dtensor(parameter)]
        replicated = [parameter for parameter in reversed(trainable) if not is_dtensor(parameter)]
        self._buckets = make_buckets(replicated, channel)
        self.used = [False] * len(replicated)
        self.missed_gradient = False
        """A gradient came after its bucket had been sent, as with re-entrant activation checkpointing."""
        self._collecting = self._is_open = False
        # Autograd has a thread for each device.
        self._lock = threading.Lock()
        places = [
            (number, index) for number, each in enumerate(self._buckets) for index in range(len(each.views))
        ]
        self._hooks = [
            self._buckets[number]
            .parameters[index]
            .register_post_accumulate_grad_hook(partial(self._take, position, number, index))
            for position, (number, index) in enumerate(places)
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin(self, shares: Shares) -> None:
        for parameter in self.trainable:
            parameter.grad = None
        for bucket in self._buckets:
            bucket.begin(shares)
        self.used = [False] * len(self.used)
        self.missed_gradient = False
        self._is_open, self._sent = True, 0
        self._pending: list[Pending] = []
        self._checksums: list[torch.Tensor] = []
        self._interruption: Interrupted | None = None

    def backward(self, loss: torch.Tensor | None, micro_index: int, last: bool) -> None:
        """`loss` is None for a micro-batch that counts for nothing."""
        self._micro_index = micro_index
        sends_early = last and self.overlap
        self._awaited = [set(range(len(bucket.views))) for bucket in self._buckets] if sends_early else None
        if loss is not None:
            self._collecting = True
            try:
                loss.backward()
            finally:
                self._collecting = False
        for bucket in self._buckets[self._sent :]:
            bucket.end_micro_batch(micro_index)

    def pad(self, loss: torch.Tensor) -> None:
        """Run a backward pass only for the sake of its collectives."""
        self._is_open = False
        (loss * 0).backward()
        self._is_open = True
        for bucket in self._buckets:
            for parameter in bucket.parameters:
                parameter.grad = None

    def _take(self, position: int, number: int, index: int, parameter: torch.Tensor) -> None:
        if self._is_open and not self._collecting:
            raise LoopUsageError("Inside `for ... in step`, add the losses and pass them to step.backward()")
        if not self._collecting or parameter.grad is None:
            return
        with self._lock, torch.no_grad():
            gradient, parameter.grad = parameter.grad, None
            self.used[position] = True
            if number < self._sent:
                self.missed_gradient = True
                return
            self._buckets[number].take(index, gradient)
            if self._awaited is None:
                return
            self._awaited[number].discard(index)
            # Every rank must send the buckets in the same order.
            while self._sent < len(self._buckets) and not self._awaited[self._sent]:
                self._buckets[self._sent].end_micro_batch(self._micro_index)
                self._send_next()

    def _send_next(self) -> None:
        bucket = self._buckets[self._sent]
        self._sent += 1
        self._checksums += map(_checksum, bucket.local_sums())
        try:
            self._pending += bucket.send()
        except Interrupted as interruption:  # It must not escape through the script's call to backward.
            self._interruption = interruption

    def send_rest(self) -> None:
        self._is_open = False
        while self._sent < len(self._buckets):
            self._send_next()

    def check_sent(self) -> bool:
        """Returns whether this rank's own gradients were all finite."""
        if self._interruption:
            raise self._interruption
        self._checksums += [
            _checksum(local_part(each.grad)) for each in self._sharded if each.grad is not None
        ]
        return all(checksum.isfinite() for checksum in self._checksums)

    def finish(self, also: list[Pending]) -> None:
        self.channel.finish("reduce", self._pending + also)
        if second_round := [each for bucket in self._buckets for each in bucket.send_again()]:
            self.channel.finish("reduce", second_round)

    def commit(self, used_anywhere: Sequence[bool], factor: float) -> None:
        used = iter(used_anywhere)
        for bucket in self._buckets:
            for parameter, gradient in zip(bucket.parameters, bucket.gradients(factor), strict=True):
                parameter.grad = gradient if next(used) else None
        for parameter in self._sharded:
            if parameter.grad is not None:
                # FSDP took the mean over ranks, where the weights already make the sum a mean.
                local_part(parameter.grad).mul_(factor * self.channel.size)


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Finite exactly when every element is, short of values so large that they are as good as infinite."""
    return tensor.sum(dtype=torch.float32 if tensor.dtype == torch.float16 else None)
