"""The measurements. Each yields the rows of the report that it fills, with one sample for each."""

import contextlib
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
from processes import family, signal_all
from systems import OutlastLoop, System, Torchrun
from timeline import RANKS, Entry, StepLog, first_beyond, mean_step_seconds, steady_steps, time_lost

STEADY_STEPS = 10
AFTERMATH_SECONDS = 2.5
PATIENCE_SECONDS = 90.0
RAY_PROCESSES = ("raylet", "gcs_server", "ray::DashboardAgent", "ray::RuntimeEnvAgent", "ray::IDLE", "sleep")


class Sample(NamedTuple):
    row: str
    unit: str
    value: float
    column: str | None = None
    """When it is not the system's own."""


class Bench:
    """A system, and the padded job that is running on it, if any."""

    def __init__(self, system: System, folder: Path, pad: float) -> None:
        self.system, self._folder = system, folder
        self._options = ["--pad", str(pad), *system.fault_options]
        self._job = contextlib.ExitStack()
        self._log: StepLog | None = None

    def start(self, *options: str, launch: Callable | None = None) -> StepLog:
        self.stop()
        folder = Path(tempfile.mkdtemp(prefix="job-", dir=self._folder))
        log = StepLog(folder, self.system.check_job)
        self._job.enter_context((launch or self.system.job)(folder, options))
        return log

    def start_padded(self, *options: str) -> StepLog:
        return self.start(*self._options, *options)

    def padded_job(self) -> StepLog:
        self._log = self._log or self.start_padded()
        return self._log

    def stop(self) -> None:
        self._log = None
        self._job.close()


def await_steady(log: StepLog, count: int = STEADY_STEPS, poll: float = 0.05) -> list[list[Entry]]:
    """Returns as soon as every rank has completed the last of `count` steps, all yet to come."""
    since = time.monotonic()

    def find(entries: list[Entry]) -> list[list[Entry]] | None:
        steps = steady_steps(entries, count)
        return steps if steps and steps[0][0].time > since else None

    return log.wait_for(find, PATIENCE_SECONDS + 10 * count, poll)


@dataclass(frozen=True)
class Fault:
    title: str
    number: signal.Signals
    rank: int = 1
    whole_node: bool = False

    def __call__(self, bench: Bench) -> Iterator[Sample]:
        system, log = bench.system, bench.padded_job()
        steps = await_steady(log)
        step_seconds = mean_step_seconds(steps)
        trainer = next(entry.pid for entry in steps[-1] if entry.rank == self.rank)
        victims = family(system.raylet_of(trainer)) if self.whole_node else [psutil.Process(trainer)]
        if trainer not in [victim.pid for victim in victims]:
            raise RuntimeError("the trainer is not among its node's processes")

        await_steady(log, 1, poll=0.002)  # Every system is hit at the same point: just after a step.
        fault = time.monotonic()
        try:
            if self.whole_node:
                signal_all(victims, signal.SIGSTOP)  # Or some would live to report the death of the others.
            signal_all(victims, self.number)
            resumed = log.wait_for(lambda entries: first_beyond(entries, fault), PATIENCE_SECONDS)
            yield Sample(self.title, "s", resumed.time - fault)
            if self.number == signal.SIGKILL and not self.whole_node:
                resumed = log.wait_for(lambda entries: first_beyond(entries, fault, RANKS), PATIENCE_SECONDS)
                if self.rank != 0:
                    yield Sample("Back at full size", "s", resumed.time - fault)
            calm = resumed.time + AFTERMATH_SECONDS
            end = log.wait_for(lambda entries: first_beyond(entries, calm), PATIENCE_SECONDS)
            yield Sample(f"{self.title}: lost in all", "s", time_lost(log.entries, fault, end, step_seconds))
            yield Sample("Padded step", "ms", 1000 * step_seconds)
        finally:
            signal_all(victims, signal.SIGKILL)
            if not system.outlives_trials:
                bench.stop()
            if self.whole_node:
                system.replace_node()


def first_step(bench: Bench) -> Iterator[Sample]:
    bench.stop()
    submitted = time.monotonic()
    first = bench.padded_job().wait_for(lambda entries: min(entries, default=None), PATIENCE_SECONDS)
    yield Sample("Submit to first step", "s", first.time - submitted)


def status(bench: Bench) -> Iterator[Sample]:
    await_steady(bench.padded_job(), 2)
    asked = time.monotonic()
    bench.system.platform("status", bench.system.job_id)
    yield Sample("platform status", "s", time.monotonic() - asked)


def bug(bench: Bench) -> Iterator[Sample]:
    log = bench.start_padded("--bug-at", str(STEADY_STEPS))
    final = bench.system.platform("wait", bench.system.job_id)
    ended = time.monotonic()
    if final["state"] != "FAILED" or final["restarts"] or final["failure"]["class"] != "application":
        raise RuntimeError(f"the bug was not taken for one: {final}")
    raised = log.wait_for(lambda entries: max((e for e in entries if e.rank == 1), default=None), 0)
    yield Sample("A bug ends the job", "s", ended - raised.time)
    bench.stop()


def footprint(bench: Bench, seconds: float = 5.0) -> Iterator[Sample]:
    """Of every process of the cluster but the trainers and Ray's own daemons."""
    trainers = {entry.pid for entry in await_steady(bench.padded_job())[-1]}
    daemon = psutil.Process(bench.system.up()["controller_pid"]).ppid()
    commands = {}
    for process in family(daemon):
        with contextlib.suppress(psutil.NoSuchProcess):
            commands[process] = [Path(word.strip()).name for word in process.cmdline()[:2]]
    dashboard = {
        each for root, words in commands.items() if "dashboard.py" in words for each in family(root.pid)
    }
    ours = [
        process
        for process, words in commands.items()
        if words
        and words[0] not in RAY_PROCESSES
        and process not in dashboard
        and process.pid not in trainers
    ]

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in ours)

    before = cpu_seconds()
    time.sleep(seconds)
    yield Sample("The platform's CPU", "% of a core", 100 * (cpu_seconds() - before) / seconds)
    yield Sample("The platform's memory", "MB PSS", sum(each.memory_full_info().pss for each in ours) / 1e6)


def _unpadded(bench: Bench, options: Sequence[str], steps: int, launch: Callable | None = None) -> float:
    log = bench.start(*options, launch=launch)
    await_steady(log, 1 + steps // 5, poll=0.01)
    # Looking often would take a share of the processors from the job.
    first = log.entries[-1].step
    log.wait_for(lambda entries: next((e for e in entries[-1:] if e.step > first + steps), None), 600, 0.5)
    bench.stop()
    by_step = [[entry for entry in log.entries if entry.step == first + each] for each in range(steps + 1)]
    return 1000 * mean_step_seconds(by_step)


@dataclass(frozen=True)
class StepTime:
    """The loop against DDP, both under torchrun, with nothing else running."""

    model: str
    steps: int

    def __call__(self, bench: Bench) -> Iterator[Sample]:
        def step_time(script: str, *options: str) -> float:
            def launch(folder: Path, options: Sequence[str]) -> contextlib.AbstractContextManager:
                return bench.system.job(folder, options, script)

            return _unpadded(bench, ["--model", self.model, *options], self.steps, launch)

        row, ddp = f"Unpadded step, {self.model} model", step_time("ddp.py")
        yield Sample(row, "ms", ddp)
        for label, options in (("", ()), (", exact", ("--exact",))):
            loop = step_time("loop.py", *options)
            yield Sample(f"{row}{label}", "ms", loop, OutlastLoop.name)
            yield Sample(f"{row}{label}: over DDP", "%", 100 * (loop / ddp - 1), OutlastLoop.name)


def step_time_on_cluster(bench: Bench) -> Iterator[Sample]:
    yield Sample("Unpadded step, small model, on the cluster", "ms", _unpadded(bench, [], 100))


class Scenario(NamedTuple):
    measure: Callable[[Bench], Iterator[Sample]]
    systems: type[System] = System

    def applies_to(self, system: System) -> bool:
        needs_nodes = isinstance(self.measure, Fault) and self.measure.whole_node
        return isinstance(system, self.systems) and (system.has_nodes or not needs_nodes)


SCENARIOS = {
    "submit": Scenario(first_step),
    "status": Scenario(status, OutlastLoop),
    "footprint": Scenario(footprint, OutlastLoop),
    "worker-killed": Scenario(Fault("Worker killed", signal.SIGKILL)),
    "rank0-killed": Scenario(Fault("Rank 0 killed", signal.SIGKILL, rank=0)),
    "worker-frozen": Scenario(Fault("Worker frozen", signal.SIGSTOP)),
    "node-killed": Scenario(Fault("Node killed", signal.SIGKILL, whole_node=True)),
    "node-frozen": Scenario(Fault("Node frozen", signal.SIGSTOP, whole_node=True)),
    "bug": Scenario(bug, OutlastLoop),
    "step": Scenario(StepTime("small", steps=100), Torchrun),
    "step-100M": Scenario(StepTime("100M", steps=4), Torchrun),
    "step-on-cluster": Scenario(step_time_on_cluster, OutlastLoop),
}
