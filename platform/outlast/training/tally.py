"""The numbers that the ranks share with each step's gradients, in one small all-reduce.

Each cell has one writer and the others add zero, so totals do not depend on who computed what.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from outlast.training.channel import Channel, Pending

Reduce = Literal["mean", "sum"]
Metric = tuple[str, Reduce]


class Tally:
    def __init__(self, channel: Channel, micro_batches: int, parameters: int, known: list[Metric]) -> None:
        """`known` lists the metrics that all ranks have heard of. It grows here."""
        self._channel, self._known = channel, known
        sizes = [2 * micro_batches, 5 * channel.size, 2, parameters, 2 * len(known) * micro_batches]
        self._cells = np.zeros(sum(sizes))
        by_micro_batch, by_rank, self._flags, self.used, metrics = np.split(
            self._cells, np.cumsum(sizes[:-1])
        )
        self.weights, self.losses = by_micro_batch.reshape(2, -1)
        self.inner_seconds, self.outer_seconds, self.digests, self.shard_digests, self.bad_gradients = (
            by_rank.reshape(5, -1)
        )
        """The last is by replica."""
        self._metrics = dict(zip(known, metrics.reshape(len(known), 2, micro_batches), strict=True))
        self._unannounced: list[tuple[Metric, int, float]] = []

    @property
    def missed_gradient(self) -> bool:
        return bool(self._flags[0])

    def record(self, metric: Metric, micro_index: int, value: float) -> None:
        if metric in self._metrics:
            self._metrics[metric][:, micro_index] += (value, 1)
        else:
            self._unannounced.append((metric, micro_index, value))

    def send(self, used: Sequence[bool], missed_gradient: bool) -> list[Pending]:
        self.used[:] = used
        self._flags[:] = (missed_gradient, len(self._unannounced))
        return self._channel.all_reduce(torch.from_numpy(self._cells))

    def learn_new_metrics(self) -> None:
        if not self._flags[1]:
            return
        news: list[list[Any]] = self._channel.exchange(self._unannounced, "reduce")
        for (name, reduce), micro_index, value in (record for records in news for record in records):
            if (metric := (name, reduce)) not in self._metrics:
                self._known.append(metric)
                self._metrics[metric] = np.zeros((2, len(self.weights)))
            self.record(metric, micro_index, value)

    def non_finite_replicas(self, shares: Sequence[range]) -> list[int]:
        """Losses come first, because FSDP spreads one rank's bad gradients to all."""
        if math.isfinite(self.losses.sum()):
            return np.flatnonzero(self.bad_gradients).tolist()
        return [
            replica
            for replica, share in enumerate(shares)
            if not np.isfinite(self.losses[share.start : share.stop]).all()
        ]

    @property
    def weight(self) -> float:
        return math.fsum(self.weights)

    @property
    def loss(self) -> float:
        return self._mean(self.losses, np.ones_like(self.losses))

    def metrics(self) -> dict[str, float]:
        return {
            name: float(values.sum()) if reduce == "sum" else self._mean(values, counts)
            for (name, reduce), (values, counts) in self._metrics.items()
            if counts.any()
        }

    def _mean(self, values: np.ndarray, counts: np.ndarray) -> float:
        counted = self.weights > 0
        weight = float(np.dot(self.weights[counted], counts[counted]))
        return float((self.weights[counted] * values[counted]).sum()) / weight if weight else 0.0
