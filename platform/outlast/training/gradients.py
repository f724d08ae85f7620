"""The inside of `for x, y in step`: compute, reduce, check, vote. Only the vote lets a rank out."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn, SupportsFloat

import torch

from outlast.trainer.messages import Finding
from outlast.training import replicas
from outlast.training.balance import Balancer
from outlast.training.buckets import Shares, replicated_buckets
from outlast.training.buffers import StepBuffers
from outlast.training.errors import Interrupted, LoopUsageError, NonFiniteLossError
from outlast.training.feed import Feed, Key
from outlast.training.order import Schedule
from outlast.training.reducer import Reducer
from outlast.training.saving import Ballot, Saver
from outlast.training.seeding import reseed
from outlast.training.tally import Metric, Tally
from outlast.training.team import Team
from outlast.training.tracked import Tracked

OVERFLOWS_LIMIT = 10
"""Steps in a row whose loss itself may overflow under a GradScaler."""


class MicroBatch:
    def __init__(self, index: int, samples: int, propagate: Callable[[torch.Tensor, float], None]) -> None:
        self.index, self.weight = index, float(samples)
        self.loss: torch.Tensor | None = None
        self.metrics: list[tuple[Metric, SupportsFloat]] = []
        self._propagate = propagate

    def backward(self, loss: torch.Tensor, weight: SupportsFloat | None) -> None:
        if self.loss is not None:
            raise LoopUsageError(
                "step.backward() was called twice for one micro-batch. Add the losses and call it once"
            )
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise LoopUsageError(
                "step.backward() takes the micro-batch's mean loss, as a tensor with one element"
            )
        if weight is not None:
            self.weight = float(weight)
            if not 0 <= self.weight < math.inf:
                raise ValueError(f"weight must be finite and not negative, not {self.weight}")
        self.loss = loss.detach().clone()  # A CUDA graph overwrites its outputs.
        self._propagate(loss, self.weight)


class Gradients:
    def __init__(
        self,
        team: Team,
        tracked: Tracked,
        saver: Saver,
        schedule: Schedule,
        feed: Feed,
        *,
        total_steps: int,
        device: torch.device,
        exact: bool,
        before_computing: Callable[[], None],
    ) -> None:
        self._team, self._tracked, self._saver, self._schedule, self._feed = (
            team,
            tracked,
            saver,
            schedule,
            feed,
        )
        self._total_steps, self._device, self._exact = total_steps, device, exact
        self._before_computing = before_computing
        self.ballot = Ballot(0)
        """The outcome of the last vote."""
        self.rank_seconds: list[float] = []
        """How long each rank computed in the last step."""
        self._buffers = StepBuffers(tracked.modules)
        self._reducer: Reducer | None = None
        self._overlap = not tracked.lockstep
        self._current: MicroBatch | None = None
        self._overflows = 0
        self._left_at: float | None = None

    def current(self, method: str) -> MicroBatch:
        if self._current is None:
            raise LoopUsageError(f"step.{method}() belongs inside `for ... in step`")
        return self._current

    def close(self) -> None:
        self._feed.close()
        if self._reducer:
            self._reducer.close()

    def compute(self) -> Generator[Any, None, tuple[float, Mapping[str, float]]]:
        team = self._team
        outer_s = time.perf_counter() - self._left_at if self._left_at else 0.0
        self._tracked.refuse_accumulation()
        team.operation += 1
        self._before_computing()
        self.ballot = Ballot(0)
        tally: Tally | None = None
        while not team.align(holds_result=tally is not None):
            tally = None
            try:
                tally = yield from self._checked_gradients(outer_s)
                ballot = self._saver.ballot(team.step + 1, leads=team.channel.rank == 0)
                outcome = team.channel.vote(ballot | (Ballot.PAUSE if team.pause_requested else 0))
                team.confirm()
                self.ballot = Ballot(outcome)
                break
            except Interrupted as interruption:
                team.lose_group(interruption)
        assert tally is not None and self._reducer is not None
        self.rank_seconds = tally.inner_seconds.round(6).tolist()
        self._saver.wait_for_copy()
        factor = self._schedule.batch_length(team.step) / tally.weight if tally.weight else 1.0
        self._reducer.commit((tally.used > 0).tolist(), factor)
        self._buffers.commit()
        self._tracked.offer_gradients()
        if team.sharding:
            team.sharding.offer_gradients()
        reseed(self._device, self._schedule.seed, "after", team.step)
        self._left_at = time.perf_counter()
        return tally.loss, tally.metrics()

    def _checked_gradients(self, outer_s: float) -> Generator[Any, None, Tally]:
        team = self._team
        suspects: dict[int, range] = {}
        """Replicas whose results were not finite, and the micro-batches that are being tried elsewhere."""
        if team.sharding:
            yield from team.sharding.rehearse(self._rehearsal)
        while True:
            reducer = self._prepare()
            shares = self._balancer.shares(self._schedule.micro_batches(team.step))
            if suspects:
                shares = (shares[-1], *shares[:-1])
            tally = yield from self._attempt(reducer, shares, outer_s)
            if disagreement := self._compare_parameters(tally):
                team.denounce(disagreement)
            if tally.missed_gradient:
                self._overlap = reducer.overlap = False
                team.confirm()
                continue
            failing = {replica: shares[replica] for replica in tally.non_finite_replicas(shares)}
            self._overflows = 0 if math.isfinite(tally.loss) else self._overflows + 1
            if suspects:
                self._judge_replay(suspects, failing, tally)
            if failing and (not self._tracked.scaler or self._overflows > OVERFLOWS_LIMIT):
                if len(failing) == len(shares):
                    self._blame_the_code(failing, tally, "as did every other rank" if len(shares) > 1 else "")
                suspects = failing
                team.confirm()
                continue
            self._rebalance(shares, tally)
            return tally

    def _compare_parameters(self, tally: Tally) -> replicas.Disagreement | None:
        team, layout = self._team, self._team.layout
        if team.sharding is None:
            return replicas.compare(tally.digests.tolist(), team.arithmetic, "parameters")
        # Replicas of different degrees may round the gradients' norm differently, and so all that follows.
        seats = [(len(ranks), place) for ranks in layout.ranks for place in range(len(ranks))]
        by_degree = [f"{kind} {seat[0]}" for kind, seat in zip(team.arithmetic, seats, strict=True)]
        by_seat = [f"{kind} {seat}" for kind, seat in zip(team.arithmetic, seats, strict=True)]
        return replicas.compare(tally.digests.tolist(), by_degree, "parameters") or replicas.compare(
            tally.shard_digests.tolist(), by_seat, "parameters"
        )

    def _prepare(self) -> Reducer:
        sharding, degrees = self._team.sharding, self._team.layout.degrees
        channel, trainable, reducer = self._team.channel, self._tracked.trainable(), self._reducer
        regrouped = reducer is None or reducer.channel is not channel
        if regrouped:
            self._balancer = Balancer(len(degrees), sharding.costs() if sharding else ())
            self._known_metrics: list[Metric] = []
        if reducer is None or regrouped or [*map(id, trainable)] != [*map(id, reducer.trainable)]:
            if reducer:
                reducer.close()
            for parameter in self._tracked.parameters:
                parameter.grad = None
            buckets = sharding.buckets if sharding else partial(replicated_buckets, exact=self._exact)
            reducer = self._reducer = Reducer(trainable, channel, buckets, overlap=self._overlap)
            self._team.confirm()
        if self._tracked.scaler:
            # Its scale exists only once it has been used, and a rank may have no micro-batch.
            self._tracked.scaler.scale(torch.zeros((), device=self._device))
        return reducer

    def _attempt(self, reducer: Reducer, shares: Shares, outer_s: float) -> Generator[Any, None, Tally]:
        team, channel = self._team, reducer.channel
        share = shares[team.replica]
        started = time.perf_counter()
        reducer.begin(shares)
        self._buffers.begin()
        done = []
        for micro_index in share:
            done.append((yield from self._run(reducer, micro_index, last=micro_index == share[-1])))
        if self._tracked.lockstep:
            for _ in range(max(map(len, shares)) - len(share)):
                yield from self._run(reducer, share[-1] if share else 0, padding=True)
        reducer.send_rest()
        if team.sharding:
            team.sharding.compare_ranks([each.loss for each in done if each.weight and each.loss is not None])
        finite = reducer.check_sent()
        tally = Tally(channel, sum(map(len, shares)), len(reducer.used), self._known_metrics)
        for micro_batch in done if team.speaks_for_replica else ():
            if micro_batch.weight:
                tally.weights[micro_batch.index] = micro_batch.weight
                tally.losses[micro_batch.index] = float(micro_batch.loss)  # type: ignore[arg-type]
            for metric, value in micro_batch.metrics:
                tally.record(metric, micro_batch.index, float(value))
        tally.bad_gradients[team.replica] = not finite
        tally.inner_seconds[channel.rank] = time.perf_counter() - started
        tally.outer_seconds[channel.rank] = outer_s
        if channel.size > 1:
            tally.digests[channel.rank] = int(self._tracked.parameter_digest())
        if team.sharding and len(shares) > 1:
            tally.shard_digests[channel.rank] = int(self._tracked.shard_digest())
        first_owner = next(
            ranks.start for ranks, each in zip(team.layout.ranks, shares, strict=True) if 0 in each
        )
        reducer.finish(
            self._buffers.share(channel, first_owner) + tally.send(reducer.used, reducer.missed_gradient)
        )
        tally.learn_new_metrics()
        return tally

    def _run(
        self, reducer: Reducer, micro_index: int, *, last: bool = False, padding: bool = False
    ) -> Generator[Any, None, MicroBatch]:
        step, schedule, scaler = self._team.step, self._schedule, self._tracked.scaler

        def propagate(loss: torch.Tensor, weight: float) -> None:
            if padding or (weight == 0 and self._tracked.lockstep):
                reducer.pad(loss)
            if not padding:
                weighted = loss * (weight / schedule.batch_length(step)) if weight else None
                reducer.backward(
                    scaler.scale(weighted) if scaler and weighted is not None else weighted, micro_index, last
                )

        self._team.check(reducer.channel)
        return (yield from self._offer(micro_index, propagate, counts=not padding))

    def _rehearsal(self) -> Generator[Any, None, torch.Tensor]:
        self._buffers.begin()
        micro_batch = yield from self._offer(0, lambda loss, weight: None, counts=False)
        assert micro_batch.loss is not None
        return micro_batch.loss

    def _offer(
        self, micro_index: int, propagate: Callable[[torch.Tensor, float], None], counts: bool
    ) -> Generator[Any, None, MicroBatch]:
        step, schedule = self._team.step, self._schedule
        batch = self._feed.get(
            (step, micro_index), lambda: self._forecast(step, micro_index), foreseen=counts
        )
        reseed(self._device, schedule.seed, "compute", step, micro_index)
        self._current = micro_batch = MicroBatch(
            micro_index, schedule.micro_batch_length(step, micro_index), propagate
        )
        try:
            with self._team.same_batch():
                yield batch
        finally:
            self._current = None
        if micro_batch.loss is None:
            raise LoopUsageError(
                f"step.backward() was not called for a micro-batch of step {step}. "
                "To leave one out, call step.backward(loss, weight=0)"
            )
        self._buffers.after_micro_batch(first=micro_index == 0 and counts)
        self._team.advance()
        return micro_batch

    def _forecast(self, step: int, micro_index: int) -> Iterator[Key]:
        balancer, replica = self._balancer, self._team.replica
        yield step, micro_index
        for later in range(step, self._total_steps):
            share = balancer.shares(self._schedule.micro_batches(later))[replica]
            yield from ((later, index) for index in share if (later, index) > (step, micro_index))

    def _judge_replay(self, suspects: dict[int, range], failing: dict[int, range], tally: Tally) -> None:
        """The same micro-batches failing elsewhere convict the code. Anything else convicts the machine."""
        ranks = self._team.layout.ranks
        if repeated := {each: share for each, share in suspects.items() if share in failing.values()}:
            second = next(
                ranks[each][0] for each, share in failing.items() if share == repeated[min(repeated)]
            )
            self._blame_the_code(repeated, tally, f"and so did rank {second} when it replayed that")
        evidence = (
            f"it computed NaN or infinity in step {self._team.step}, which another rank's replay did not"
        )
        accused = [rank for each in suspects for rank in ranks[each]]
        self._team.denounce(replicas.Disagreement("corrupt", accused, evidence))

    def _blame_the_code(self, failing: dict[int, range], tally: Tally, confirmation: str) -> NoReturn:
        rank, share = self._team.layout.ranks[min(failing)][0], failing[min(failing)]
        bad_losses = [index for index in share if not math.isfinite(tally.losses[index])]
        if bad_losses:
            what = f"a loss of {tally.losses[bad_losses[0]]} for micro-batch {bad_losses[0]}"
        else:
            what = f"NaN or infinite gradients for micro-batches {list(share)}"
        # The rank that raises is the one that the job's failure names.
        if self._team.link and self._team.channel.rank != rank:
            self._team.link.await_end()
        raise NonFiniteLossError(
            f"Rank {rank} computed {what} of step {self._team.step} {confirmation}".strip()
        )

    def _rebalance(self, shares: Shares, tally: Tally) -> None:
        team = self._team
        if self._tracked.lockstep:
            return
        firsts = [ranks.start for ranks in team.layout.ranks]
        for change in self._balancer.observe(
            shares, tally.inner_seconds[firsts].tolist(), tally.outer_seconds[firsts].tolist()
        ):
            # The ranks of a replica wait for each other in every layer, so their times name no culprit.
            if team.link and team.channel.rank == 0 and not team.sharding:
                evidence = f"it computes {change.ratio:.1f} times as long as the typical rank"
                team.link.send(Finding(team.generation, change.kind, [change.rank], evidence))
