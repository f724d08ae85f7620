"""The queue: turns jobs into claims, and what they are granted into their next state. No Ray, no clock."""

import random
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

from outlast.controller.capacity import Amount, Capacity, Claim, Grant
from outlast.controller.jobs import Jobs, running_seconds, unseen
from outlast.controller.slicing import Tenancy, grant_with_slices, why_no_slice
from outlast.controller.store import Job
from outlast.failures.retry import backoff_after
from outlast.records import Event, Failure, JobState

_STORING_SECONDS = 600.0
"""How long a job past its timeout may take to store its state."""
_SHORTEST_BACKOFF_SECONDS = 1.0


class Queue:
    def __init__(self, jobs: Jobs, in_flux: Callable[[], Mapping[str, Amount]] = dict) -> None:
        """`in_flux` gives, by node, what Ray may count as used although nobody is going to keep it."""
        self._jobs, self._in_flux = jobs, in_flux
        self._in_service: set[str] = set()
        self._situation: object = None
        self._grants: dict[str, Grant] = {}
        self.claims: list[Claim] = []
        """What the jobs wanted in the last pass, in the order of the queue, even those that back off."""

    def schedule(self, nodes: Mapping[str, Capacity], present: set[str], now: float) -> list[Job]:
        """Share out `nodes`, and return the jobs to launch. `present` includes nodes being drained."""
        with self._jobs.store.transaction(durable=False):
            queue = self._share_out(nodes, present, now)
        admitted = [
            job for job in queue if job.run.admitted and not (job.run.supervised or job.run.shortfall)
        ]
        with self._jobs.store.transaction():
            for job in admitted:
                self._jobs.begin_epoch(job, now)
        return admitted

    def _share_out(self, nodes: Mapping[str, Capacity], present: set[str], now: float) -> list[Job]:
        for job in [job for job in self._jobs.active.values() if job.spec.timeout]:
            self._enforce_timeout(job, now)
        queue = sorted(self._jobs.active.values(), key=lambda job: (-job.spec.priority, job.run.queued_at))
        in_service = {name for name, node in nodes.items() if not node.cordoned}
        has_grown, self._in_service = not in_service <= self._in_service, in_service
        has_gpus = any(node.total.gpu for node in nodes.values())
        self.claims, claims, tenancies = [], [], {}
        lacks_slices = cache(lambda size: why_no_slice(size, (node.inventory for node in nodes.values())))
        for job in queue:
            run = job.run
            if run.epoch == 0 and job.spec.resources.gpu == "auto":
                run.uses_slices = job.spec.resources.asks_for_slice and not lacks_slices(job.slice_size)
                run.gpus_per_worker = int(has_gpus and not run.uses_slices)
            if run.uses_slices:
                tenancies[run.id] = Tenancy(job.slice_size, run.berths, run.slices, run.held_slices)
            if run.retry_at is not None and (has_grown or now >= run.retry_at):
                run.retry_at = None
            self.claims.append(claim := _claim(job, now))
            claims.append(claim if run.retry_at is None else replace(claim, fewest=0, most=0))
        released = self._jobs.released(now)
        for node, amount in self._in_flux().items():
            released[node] = released.get(node, Amount()).plus(amount)
        situation = (claims, tenancies, nodes, released)
        if situation != self._situation:
            self._situation, self._grants = situation, grant_with_slices(*situation)

        out = len(present - nodes.keys())
        verb = " is" if out == 1 else "s are"
        aside = f" {out} node{verb} out of service: see `platform nodes`." if out else ""
        position = 0
        for job, claim in zip(queue, claims, strict=True):
            self._record(job, claim, self._grants[claim.job], present, aside, now)
            is_queued = bool(job.run.shortfall) and not job.run.admitted
            position += is_queued
            job.position = position if is_queued else None
        return queue

    def _record(
        self, job: Job, claim: Claim, given: Grant, present: set[str], aside: str, now: float
    ) -> None:
        run, events = job.run, []
        before = (run.slots, run.admitted, run.retry_at, run.lost_nodes, run.berths, run.slices)
        shortfall = given.shortfall and given.shortfall + aside
        if given.yielded_to and not given.slots:
            run.admitted, run.preempted_for = False, given.yielded_to
            if not run.supervised:
                run.progress.state = JobState.QUEUED
            message = f"Preempted for {given.yielded_to}. It stores its state, and goes back into the queue."
            events.append(Event(time=now, type="preempted", message=message))
        elif run.retry_at is not None:
            shortfall = run.shortfall
        elif not claim.fewest:
            run.admitted = False
        elif not shortfall:
            run.admitted, run.preempted_for, run.attempts_without_room = True, "", 0
            if given.yielded_to:
                message = f"Gives up {Counter(run.slots).total() - Counter(given.slots).total()} of its slots"
                events.append(Event(time=now, type="yielded", message=f"{message} to {given.yielded_to}."))
        elif run.preempted_for:
            shortfall = f"Preempted for {run.preempted_for}. {shortfall}"
        elif run.rest == "capacity" or (not run.supervised and run.progress.state is not JobState.QUEUED):
            run.admitted, given.slots = False, {}
            if not run.supervised:
                run.progress.state = JobState.WAITING_TO_RETRY
            # A job that only waits for its turn stays in the queue, where capacity is held back for it.
            if given.is_out_of_reach:
                first_s = max(_SHORTEST_BACKOFF_SECONDS, job.spec.retry.backoff)
                run.retry_at = now + backoff_after(run.attempts_without_room, first_s, random.random())
                run.attempts_without_room += 1

        if given.slots != run.slots:
            run.slots, run.nodes_used = given.slots, list(dict.fromkeys([*run.nodes_used, *given.slots]))
        if run.uses_slices or run.berths:
            run.berths, run.slices = (list(given.berths), given.slices) if given.slots else ([], {})
        if not present.issuperset(run.nodes_used) or run.lost_nodes:
            run.lost_nodes = [node for node in run.nodes_used if node not in present]
        has_new_reason = shortfall != run.shortfall
        if has_new_reason:
            run.shortfall = shortfall
        if before != (run.slots, run.admitted, run.retry_at, run.lost_nodes, run.berths, run.slices):
            self._jobs.commit(job, *events, durable=False)
        elif has_new_reason and run.supervised:
            # The reasons of a long queue change together, and are worked out anew after a restart.
            self._jobs.commit(job, durable=False)

    def _enforce_timeout(self, job: Job, now: float) -> None:
        run, limit = job.run, job.spec.timeout
        assert limit
        if run.cancelled_at is not None:
            return
        if run.timed_out_at is None:
            if running_seconds(run, now) - run.ran_before_retry >= limit:
                run.timed_out_at = now
                message = f"It has run for its timeout of {limit:g} s. It stores its state, and stops."
                self._jobs.commit(job, Event(time=now, type="timed_out", message=message))
        elif not run.held or now - run.timed_out_at > _STORING_SECONDS:
            run.progress.failure = Failure(  # type: ignore[call-arg]  # mypy knows only the alias
                failure_class="application",
                kind="time_limit",
                message=f"The job reached its timeout of {limit:g} s.",
                why_not_retried="The spec's `timeout` sets that limit.",
                advice=f"To go on from its checkpoint for as long again: `platform retry {run.id}`.",
            )
            self._jobs.end(job, now, JobState.FAILED, run.progress.failure.message)


def _claim(job: Job, now: float) -> Claim:
    run, spec = job.run, job.spec
    fewest, most = job.worker_range
    most = max(fewest, min(most, run.useful_workers or most)) + spec.spares
    if run.rest == "backoff" or run.timed_out_at is not None or run.cancelled_at is not None:
        fewest = most = 0
    return Claim(
        run.id,
        job.need,
        fewest,
        most,
        run.admitted,
        run.slots,
        run.held,
        unseen(run, now),
        spec.priority,
        spec.tensor_parallel,
        apart=spec.service is not None,
    )
