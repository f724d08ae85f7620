"""Evaluation divided among the ranks, with each sample counted once, through any failure."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, SupportsFloat

import torch

from outlast.training.channel import Channel
from outlast.training.errors import Interrupted
from outlast.training.feed import Collate, fetch, to_device
from outlast.training.seeding import reseed
from outlast.training.team import Standing, Team
from outlast.training.tracked import Tracked

Measure = Callable[[Any], SupportsFloat | Mapping[str, SupportsFloat]]

_UNNAMED = ""


class Evaluation:
    def __init__(
        self,
        team: Team,
        tracked: Tracked,
        dataset: Any,
        measure: Measure,
        *,
        batch_size: int,
        collate: Collate | None,
        device: torch.device,
        seed: int,
    ) -> None:
        self._team, self._tracked, self._dataset, self._measure = team, tracked, dataset, measure
        self._batch_size, self._collate, self._device, self._seed = batch_size, collate, device, seed

    def run(self, in_loop: bool) -> Any:
        team = self._team
        if in_loop:
            team.operation += 1
            if team.standing is not Standing.CATCHING_UP:
                team.results[str(team.operation)] = self._recoverably()
            means = team.results[str(team.operation)]
        else:
            with team.unrecoverable():
                means = self._means(team.side_channel("evaluation"))
        reseed(self._device, self._seed, "evaluated", team.step, team.operation)
        return means.get(_UNNAMED, dict(means))

    def _recoverably(self) -> dict[str, float]:
        team, means = self._team, None
        while not team.align(holds_result=means is not None, restful=False):
            means = None
            try:
                channel = team.side_channel("evaluation")
                team.confirm()
                means = self._means(channel)
                channel.vote(0, "run.evaluate")
                team.confirm()
                break
            except Interrupted as interruption:
                team.lose_group(interruption)
        assert means is not None
        return means

    def _means(self, channel: Channel) -> dict[str, float]:
        samples = len(self._dataset)
        starts = range(0, samples, self._batch_size)
        team, replicas = self._team, self._team.layout.ranks
        mine = starts[team.replica :: len(replicas)]
        padding = -(-len(starts) // channel.size) - len(mine) if self._tracked.lockstep else 0
        measured = []
        with _evaluating(self._tracked.modules), team.same_batch():
            for start in [*mine, *[0] * padding]:
                team.check(channel)
                indices = range(start, min(start + self._batch_size, samples))
                reseed(self._device, self._seed, "evaluation", start)
                values = self._measure(
                    to_device(fetch(self._dataset, list(indices), self._collate), self._device)
                )
                named = values if isinstance(values, Mapping) else {_UNNAMED: values}
                measured.append((len(indices), {name: float(value) for name, value in named.items()}))
                team.advance()
        by_rank = channel.exchange(measured[: len(mine)], "run.evaluate")
        by_replica = [by_rank[ranks.start] for ranks in replicas]
        # In the dataset's order, so that the sum rounds the same way at any world size.
        batches = [
            by_replica[number % len(replicas)][number // len(replicas)] for number in range(len(starts))
        ]
        return {
            name: _mean(name, batches) for name in dict.fromkeys(name for _, each in batches for name in each)
        }


def _mean(name: str, batches: list[tuple[int, dict[str, float]]]) -> float:
    present = [(samples, values[name]) for samples, values in batches if name in values]
    return sum(samples * value for samples, value in present) / math.fsum(samples for samples, _ in present)


@contextmanager
def _evaluating(modules: list[torch.nn.Module]) -> Iterator[None]:
    modes = [module.training for module in modules]
    for module in modules:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in zip(modules, modes, strict=True):
            module.training = training
