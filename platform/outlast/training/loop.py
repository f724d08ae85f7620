"""What happens between steps: checkpoints, pauses for a new membership, progress, and the end."""

import atexit
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from outlast.trainer.messages import Finished, Ready, Stepped
from outlast.training import default_group
from outlast.training.errors import Interrupted, LoopUsageError
from outlast.training.feed import Feed
from outlast.training.gradients import Gradients
from outlast.training.order import Schedule
from outlast.training.saving import Ballot, Saver
from outlast.training.seeding import reseed
from outlast.training.step import Step
from outlast.training.team import Standing, Team
from outlast.training.tracked import Tracked
from outlast_checkpoint import SaveInterruptedError

REPORT_EVERY_S = 0.25

logger = logging.getLogger("outlast")


class Loop:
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
        obstacle: str,
    ) -> None:
        self._team, self._tracked, self._saver, self._schedule = team, tracked, saver, schedule
        self._total_steps, self._device, self._obstacle = total_steps, device, obstacle
        self._gradients = Gradients(
            team,
            tracked,
            saver,
            schedule,
            feed,
            total_steps=total_steps,
            device=device,
            exact=exact,
            before_computing=self._before_computing,
        )
        self.running = False
        self._step: Step | None = None
        self._pid = os.getpid()
        self._restored_fingerprint: int | None = None
        self._snapshot_due_in: int | None = None
        """The generation that voted for a snapshot inside the coming step."""
        self._reported_at, self._reported_generation = 0.0, 0

    def steps(self) -> Iterator[Step]:
        team = self._team
        self._begin()
        try:
            with _surviving_sigterm(team.link is not None):
                while self._cross_boundary():
                    started = time.monotonic()
                    schedule, index = self._schedule, team.step
                    self._step = step = Step(
                        index, schedule.epoch(index), schedule.ends_epoch(index), self._gradients
                    )
                    reseed(self._device, schedule.seed, "before", index)
                    self._own_collectives = default_group.collectives_entered()
                    yield step
                    if step._outcome is None:
                        raise LoopUsageError(
                            f"`for ... in step` did not run to its end in step {index}, so no gradients were "
                            "reduced. To stop early, break out of the outer loop"
                        )
                    team.step, team.operation, team.results, team.joinable = index + 1, 0, {}, True
                    self._step = None
                    self._report(step, time.monotonic() - started)
        finally:
            self.running = False
            if team.link:
                team.link.send(Finished(completed=team.step >= self._total_steps))
            self._gradients.close()
        atexit.unregister(self._store_at_exit)
        reseed(self._device, self._schedule.seed, "end")

    def _begin(self) -> None:
        team = self._team
        self.running = True
        team.step = self._saver.resume()
        self._saver.before_closing_at_exit(self._store_at_exit)
        if self._saver.restored_mid_step:
            self._restored_fingerprint = self._tracked.fingerprint()
        if team.link:
            team.link.vitals.steps_done = 0
            if team.standing is Standing.FOUNDER and team.world_size > self._useful_workers():
                team.purpose = "pause"
            self._announce()

    def _useful_workers(self) -> int:
        return self._schedule.micro_batches(0) * (self._team.full_degree if self._team.sharding else 1)

    def _announce(self) -> None:
        assert self._team.link
        if default_group.has_subgroups():
            self._obstacle = self._obstacle or "it makes process groups of its own"
        self._team.link.send(
            Ready(
                step=self._team.step,
                total_steps=self._total_steps,
                micro_batches=self._schedule.micro_batches(0),
                sharded=self._tracked.sharded,
                obstacle=self._obstacle,
                can_lead=bool(self._team.leader_hooks),
                tensor_parallel=self._tracked.tensor_parallel,
            )
        )

    def _cross_boundary(self) -> bool:
        """Returns whether there is another step."""
        team, saver = self._team, self._saver
        ballot = self._gradients.ballot
        while True:
            try:
                if team.aligned and team.step < self._total_steps:
                    self._act_on(ballot)
                ballot = Ballot(0)
                team.align(restful=self._restored_fingerprint is None or team.step >= self._total_steps)
                if team.step < self._total_steps:
                    return True
                if saver.enabled:
                    self._store_final()
                    team.confirm()
                return False
            except Interrupted as interruption:
                team.lose_group(interruption)

    def _store_final(self) -> None:
        self._team.audit()
        saved = self._saver.save(self._team.step, durable=True)
        try:
            self._team.channel.await_future(saved)
        except SaveInterruptedError as error:
            raise Interrupted(f"Connection closed by peer during the final checkpoint: {error}") from error

    def _act_on(self, ballot: Ballot) -> None:
        wanted = self._saver.wanted(ballot)
        if wanted == Ballot.SNAPSHOT and self._device.type == "cuda":
            # Taken inside the step instead, where the copy can run beside the forward and backward pass.
            self._snapshot_due_in = self._team.generation
        elif wanted:
            self._save(durable=wanted == Ballot.STORE)
        if Ballot.PAUSE in ballot:
            self._team.pause()

    def _save(self, *, durable: bool, mid_step: bool = False) -> None:
        since = time.monotonic()
        self._team.audit()
        self._saver.save(self._team.step, durable=durable, mid_step=mid_step, overlap=mid_step, since=since)

    def _before_computing(self) -> None:
        team = self._team
        # A newcomer let in here would run the top of the step's body alone.
        team.joinable = default_group.collectives_entered() == self._own_collectives
        if team.link and not self._obstacle and default_group.has_subgroups():
            self._announce()
        if self._restored_fingerprint is not None:
            # That checkpoint was taken here, so what the top of the body has just done was in it already.
            with team.unrecoverable():
                if team.channel.vote(self._tracked.fingerprint() != self._restored_fingerprint, "restore"):
                    self._saver.restore(self._tracked.state)
            self._restored_fingerprint = None
        if self._snapshot_due_in == team.generation and team.aligned:
            try:
                self._save(durable=False, mid_step=True)
            except Interrupted as interruption:
                team.lose_group(interruption)
        self._snapshot_due_in = None

    def _report(self, step: Step, seconds: float) -> None:
        team = self._team
        if team.link is None:
            return
        team.link.vitals.steps_done = (team.link.vitals.steps_done or 0) + 1
        team.advance()
        if team.channel.rank == 0:
            is_first, self._reported_generation = (
                team.generation != self._reported_generation,
                team.generation,
            )
            stepped = Stepped(
                team.generation,
                team.step,
                seconds,
                self._saver.stalled_s,
                step._figures(),
                is_first,
                self._gradients.rank_seconds,
            )
            if (now := time.monotonic()) - self._reported_at < REPORT_EVERY_S and not is_first:
                team.link.defer(stepped)
            else:
                self._reported_at = now
                team.link.send(stepped)

    def _store_at_exit(self) -> None:
        """After a `break`, which from inside the loop looks like an exception until the script ends well."""
        team, step = self._team, self._step
        has_failed = hasattr(sys, "last_value") or (team.link and team.link.exits_with_error)
        if has_failed or os.getpid() != self._pid:
            return
        is_applied = step is not None and step._outcome is not None and not self._tracked.awaits_update
        if team.agree_at_exit():
            self._saver.save(team.step + is_applied, durable=True).result()
        else:
            logger.warning("There is no final checkpoint: since the loop ended, the ranks' models differ")


@contextmanager
def _surviving_sigterm(supervised: bool) -> Iterator[None]:
    """The link reports a signal that has a handler, and the supervisor retires this trainer between steps."""
    is_ours = (
        supervised
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    )
    if is_ours:
        trainer = os.getpid()

        def note(number: int, _: object) -> None:
            if os.getpid() != trainer:  # A forked child inherits the handler, and must still be terminable.
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        signal.signal(signal.SIGTERM, note)
    try:
        yield
    finally:
        if is_ours and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
