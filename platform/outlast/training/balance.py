"""Who computes which micro-batches. Every rank sees the same timings, so all reach the same answer."""

import heapq
import statistics
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from outlast.training.buckets import Shares

WINDOW_STEPS = 12
SLOW_RATIO = 1.5
"""Against the typical rank, in every step of the window."""
RECOVERED_RATIO = 1.2
NOTICEABLE_S = 0.02
"""A smaller delay is within what an operating system's scheduler does to any process."""
PATIENCE_STEPS = 50
WORTH_REPLACING_RATIO = 1.2
"""The step time that a slow rank must still cause after its share has been cut."""


class Pace(NamedTuple):
    per_micro_batch_s: float
    per_step_s: float

    def seconds(self, micro_batches: float) -> float:
        return self.per_step_s + micro_batches * self.per_micro_batch_s


class Change(NamedTuple):
    kind: Literal["slow", "too_slow", "a_drag", "not_slow"]
    """A rank is too slow when replacing it pays, and a drag when the others would be faster without it."""
    rank: int
    ratio: float


class Balancer:
    """A tensor-parallel replica counts as one rank, and `costs` are those of a micro-batch to each."""

    def __init__(self, size: int, costs: Sequence[float] = ()) -> None:
        self._size = size
        self._costs = costs if len(set(costs)) > 1 else ()
        self._paces: list[deque[Pace]] = [deque(maxlen=WINDOW_STEPS) for _ in range(size)]
        self._streaks = [0] * size
        self._slow: dict[int, Pace] = {}
        self._typical = Pace(1.0, 0.0)
        self._shares: dict[int, Shares] = {}

    def shares(self, micro_batches: int) -> Shares:
        if micro_batches not in self._shares:
            self._shares[micro_batches] = _consecutive(self._counts(micro_batches))
        return self._shares[micro_batches]

    def _counts(self, micro_batches: int) -> list[int]:
        """One each, and every further one to the rank that would be done with it soonest."""
        paces = [self._slow.get(rank, self._typical) for rank in range(self._size)]
        counts = [int(rank < micro_batches) for rank in range(self._size)]
        if self._costs:  # Nothing is timed then, so none needs a micro-batch to show its pace.
            paces, counts = [Pace(cost, 0.0) for cost in self._costs], [0] * self._size
        soonest = sorted((pace.seconds(counts[rank] + 1), rank) for rank, pace in enumerate(paces))
        for _ in range(micro_batches - sum(counts)):
            rank = soonest[0][1]
            counts[rank] += 1
            heapq.heapreplace(soonest, (paces[rank].seconds(counts[rank] + 1), rank))
        return counts

    def observe(self, shares: Shares, inner_s: Sequence[float], outer_s: Sequence[float]) -> list[Change]:
        """Take one step's compute times, which leave out all waiting for other ranks."""
        if self._size == 1 or self._costs or not all(shares):
            return []
        micro_batches = sum(map(len, shares))
        fair_share = micro_batches / self._size
        paces = [
            Pace(inner / len(share), outer)
            for share, inner, outer in zip(shares, inner_s, outer_s, strict=True)
        ]
        seconds = [pace.seconds(fair_share) for pace in paces]
        typical_s = statistics.median_low(seconds)
        changes = []
        for rank, pace in enumerate(paces):
            self._paces[rank].append(pace)
            limit = RECOVERED_RATIO if rank in self._slow else SLOW_RATIO
            ratio = seconds[rank] / typical_s
            lagging = ratio > limit and seconds[rank] - typical_s > NOTICEABLE_S
            # Counts up while a rank lags and down while it keeps up, and starts again when that changes.
            streak = max(self._streaks[rank], 0) + 1 if lagging else min(self._streaks[rank], 0) - 1
            self._streaks[rank] = streak
            if streak == -WINDOW_STEPS and rank in self._slow:
                del self._slow[rank]
                self._shares.clear()
                changes.append(Change("not_slow", rank, ratio))
            elif streak > 0 and streak % WINDOW_STEPS == 0:
                if rank not in self._slow:
                    changes.append(Change("slow", rank, ratio))
                self._slow[rank] = self._usual_pace(rank)
                self._typical = self._usual_pace(seconds.index(typical_s))
                self._shares.clear()
            if streak == WINDOW_STEPS + PATIENCE_STEPS and self._worth_replacing(rank, micro_batches):
                is_drag = self._slow[rank].seconds(1) > self._typical.seconds(
                    -(-micro_batches // (self._size - 1))
                )
                changes.append(Change("a_drag" if is_drag else "too_slow", rank, ratio))
        return changes

    def _usual_pace(self, rank: int) -> Pace:
        return Pace(*map(statistics.median, zip(*self._paces[rank], strict=True)))

    def _worth_replacing(self, rank: int, micro_batches: int) -> bool:
        if rank == 0 and self._slow[0].per_micro_batch_s < SLOW_RATIO * self._typical.per_micro_batch_s:
            return False  # It is slow with the script's own logging, as any rank 0 would be.
        shares = self.shares(micro_batches)
        step_s = self._slow[rank].seconds(len(shares[rank]))
        return step_s > WORTH_REPLACING_RATIO * self._typical.seconds(-(-micro_batches // self._size))


def _consecutive(counts: Sequence[int]) -> Shares:
    return tuple(range(start, stop) for start, stop in pairwise([0, *accumulate(counts)]))
