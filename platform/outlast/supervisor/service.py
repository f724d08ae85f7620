"""The thin loop around the coordinator."""

import asyncio
import json
import logging
import os
import sys
import time
from contextlib import suppress
from itertools import count

import ray

from outlast import contract
from outlast.contract import Assignment, LogLines, Report, StepRecord
from outlast.records import Event, Failure, JobState, Progress
from outlast.supervisor.coordinator import Coordinator
from outlast.supervisor.fleet import Fleet
from outlast.supervisor.journal import Journal
from outlast.supervisor.uplink import LogQueue, Uplink, hide

_TICK_S = 0.25
_REPORT_EVERY_S = 0.5
_JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"


async def supervise(job: str, epoch: int) -> JobState:
    uplink = Uplink(job, epoch)
    assignment, code = await uplink.assignment(), await uplink.code()
    supervisor = Supervisor(uplink, assignment, time.monotonic())
    _connect_to_ray()
    return await supervisor.run(epoch, code)


def _connect_to_ray() -> None:
    # Workers would inherit this job's runtime environment, and with it the supervisor's token.
    if config := os.environ.get(_JOB_CONFIG_VARIABLE):
        os.environ[_JOB_CONFIG_VARIABLE] = json.dumps({**json.loads(config), "runtime_env": {}})
    os.environ["RAY_ADDRESS"] = os.environ[contract.RAY_ADDRESS_VARIABLE]
    ray.init(namespace=contract.RAY_NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)


class Supervisor:
    def __init__(self, uplink: Uplink, assignment: Assignment, now: float) -> None:
        spec = assignment.spec
        self._uplink, self._assignment = uplink, assignment
        self._journal = Journal(
            assignment.progress, now, max_retries=spec.retry.max, backoff_s=spec.retry.backoff
        )
        hang_timeout = None if spec.hang_timeout == "auto" else spec.hang_timeout
        self._coordinator = Coordinator(self._journal, assignment.directive, hang_timeout)
        self._logs = LogQueue(uplink)
        self._news, self._worth_reporting = asyncio.Event(), asyncio.Event()

    async def run(self, epoch: int, code: bytes) -> JobState:
        self._fleet = Fleet(
            self._assignment, epoch, code, self._coordinator, on_news=self._news.set, on_output=self._pass_on
        )
        deciding, reporting = asyncio.create_task(self._decide()), asyncio.create_task(self._report())
        (ended,), _ = await asyncio.wait((deciding, reporting), return_when=asyncio.FIRST_COMPLETED)
        return ended.result()

    async def _decide(self) -> JobState:
        checked_at = time.monotonic()
        while True:
            self._news.clear()
            now, state = time.monotonic(), self._journal.progress.state
            if now - checked_at >= _TICK_S:
                self._fleet.check_heartbeats(now, own_delay_s=max(0.0, now - checked_at - 2 * _TICK_S))
                checked_at = now
            for action in self._coordinator.advance(now):
                self._fleet.carry_out(action)
            if self._journal.events or self._journal.progress.state is not state or self._has_ended():
                self._worth_reporting.set()
            await _wait(self._news, _TICK_S)

    def _has_ended(self) -> bool:
        return self._coordinator.outcome is not None and not self._fleet.held

    async def _report(self) -> JobState:
        for sequence in count(1):
            self._worth_reporting.clear()
            logs, now = self._logs.take(), time.monotonic()
            progress = self._journal.as_of(now, self._to_wall_clock())
            if (outcome := self._coordinator.outcome) and self._has_ended() and not self._logs:
                self._conclude(progress, outcome, now)
            else:
                progress.failure = None
            report = Report(
                sequence=sequence,
                progress=progress,
                events=self._take_events(),
                steps=self._take_steps(),
                rest=self._coordinator.rest(now),
                logs=logs,
                findings=[
                    each.model_copy(update={"evidence": self._hide(each.evidence)})
                    for each in self._coordinator.narrator.take_findings()
                ],
                held=self._fleet.held,
                silent_nodes=list(self._fleet.silent_nodes),
                useful_workers=self._coordinator.group.useful_workers,
            )
            self._fleet.silent_nodes.clear()
            directive = await self._uplink.report(report)
            if progress.state.is_final:
                break
            self._coordinator.direct(directive, time.monotonic())
            self._news.set()
            if not self._logs.is_backed_up:
                await _wait(self._worth_reporting, _REPORT_EVERY_S)
        return progress.state

    def _conclude(self, progress: Progress, outcome: JobState, now: float) -> None:
        progress.state, progress.workers, progress.reason = outcome, [], ""
        message = f"{outcome.capitalize()}."
        progress.next_attempt_at = None
        if failure := progress.failure:
            self._hide_in(failure)
            message = f"Failed ({failure.failure_class}: {failure.kind}): {failure.message}"
        self._journal.note(now, outcome.lower(), message, failure)

    def _to_wall_clock(self) -> float:
        """Rounded, so that a time that has not changed is reported as the same number."""
        return round(time.time() - time.monotonic(), 3)

    def _take_events(self) -> list[Event]:
        events, self._journal.events = self._journal.events, []
        for event in events:
            event.time, event.message = event.time + self._to_wall_clock(), self._hide(event.message)
            if event.failure:
                self._hide_in(event.failure)
            print(f"[{event.type}] {event.message}", flush=True)
        return events

    def _take_steps(self) -> list[StepRecord]:
        steps = list(self._journal.steps)
        self._journal.steps.clear()
        for step in steps:
            step.time += self._to_wall_clock()
        return steps

    def _hide_in(self, failure: Failure) -> None:
        failure.message, failure.traceback = self._hide(failure.message), self._hide(failure.traceback)

    def _hide(self, text: str) -> str:
        return hide(text, self._assignment.spec.env.values())

    async def _pass_on(self, lines: LogLines) -> None:
        # Standard output is this job's log on Ray's dashboard.
        prefix = "[newcomer] " if lines.rank is None else f"[rank {lines.rank}] "
        sys.stdout.write(prefix + f"\n{prefix}".join(lines.lines) + "\n")
        sys.stdout.flush()
        await self._logs.put(lines)


async def _wait(event: asyncio.Event, at_most_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(at_most_s):
            await event.wait()
