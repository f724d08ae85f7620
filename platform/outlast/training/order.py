"""Which samples make up each micro-batch: a pure function of the seed, the step and its index."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

_ROUNDS = 8
_BLOCK = 4096


@dataclass(frozen=True)
class Schedule:
    samples: int | None
    """None for a stream."""
    batch_size: int
    micro_batch_size: int
    seed: int
    shuffle: bool = True
    drop_last: bool = False

    @property
    def steps_per_epoch(self) -> int | None:
        if self.samples is None:
            return None
        return self.samples // self.batch_size if self.drop_last else -(-self.samples // self.batch_size)

    def epoch(self, step: int) -> int:
        return step // self.steps_per_epoch if self.steps_per_epoch else 0

    def ends_epoch(self, step: int) -> bool:
        return self.epoch(step + 1) != self.epoch(step)

    def batch_length(self, step: int) -> int:
        if self.samples is None:
            return self.batch_size
        return min(self.batch_size, self.samples - self._start(step))

    def micro_batches(self, step: int) -> int:
        return -(-self.batch_length(step) // self.micro_batch_size)

    def micro_batch_length(self, step: int, micro_index: int) -> int:
        return min(self.micro_batch_size, self.batch_length(step) - micro_index * self.micro_batch_size)

    def indices(self, step: int, micro_index: int) -> list[int]:
        assert self.samples is not None, "A stream has no indices"
        start = self._start(step) + micro_index * self.micro_batch_size
        stop = start + self.micro_batch_length(step, micro_index)
        if not self.shuffle:
            return list(range(start, stop))
        indices: list[int] = []
        for offset in range(start - start % _BLOCK, stop, _BLOCK):
            block = _shuffled_block(self.samples, self.seed, self.epoch(step), offset)
            indices += block[max(0, start - offset) : stop - offset].tolist()
        return indices

    def _start(self, step: int) -> int:
        return (step % self.steps_per_epoch if self.steps_per_epoch else step) * self.batch_size


@lru_cache(maxsize=4)
def _shuffled_block(samples: int, seed: int, epoch: int, offset: int) -> np.ndarray:
    """Part of a permutation of range(samples) that never exists whole.

    A Feistel network permutes the next even power of two. Feeding back any value that lands past the
    end restricts it to the range.
    """
    half_bits = np.uint64(max(4, ((samples - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    keys = np.random.SeedSequence([seed % 2**64, epoch]).generate_state(_ROUNDS, np.uint64)
    values = np.arange(offset, min(offset + _BLOCK, samples), dtype=np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        left, right = values[outside] >> half_bits, values[outside] & mask
        for key in keys:
            left, right = right, (left + _mix(right ^ key)) & mask
        values[outside] = (left << half_bits) | right
        outside = outside[values[outside] >= samples]
    return values


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: each input bit reaches each output bit."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
