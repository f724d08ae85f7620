"""The runs of `platform chaos`: one undisturbed, and then as many as it takes to fit the faults in."""

import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING

from outlast.chaos import fitting, traces
from outlast.chaos.faults import FAULTS, strike, would_stop_script
from outlast.chaos.findings import HALFWAY, diagnose
from outlast.chaos.report import Comparison, Finding, Report, Run, Strike
from outlast.chaos.sandbox import Sandbox
from outlast.chaos.target import JobEnded, Stalled, Target
from outlast.client import JobState, Refused
from outlast.spec import JobSpec

if TYPE_CHECKING:
    from outlast.chaos.states import Distance, State

Tell = Callable[[str | Strike | Run], None]
"""Hears of each stage, fault and run as it ends."""

_FIRST_FAULT_AT, _LAST_FAULT_AT = 0.08, 0.85
"""As shares of the job's work."""
_LEAST_PATIENCE_S = 120.0
_CHECKPOINTS_IN_A_RUN = 10
_SHORTEN = "Shorten it with arguments, as in `platform chaos job.yaml -- --steps 200`, or raise --time-limit."


@dataclass(frozen=True)
class Options:
    seed: int = 0
    faults: Sequence[str] = tuple(FAULTS)
    workers: int | None = None
    arguments: Sequence[str] = ()
    """Added to the job's command."""
    time_limit_s: float = 600.0
    """For the undisturbed run."""
    keep: bool = False


def run_trial(spec: JobSpec, options: Options, tell: Tell = lambda _: None) -> Report:
    """Call this from the main thread."""
    fitting.refuse_real_storage(spec, options.arguments)
    workers = options.workers or fitting.workers_for(spec)
    # The node to spare stands for a cluster's free capacity.
    with Sandbox(workers + 1, fitting.cpus_for(spec, workers), keep=options.keep) as sandbox:
        spec = fitting.with_code_copied(spec, sandbox.folder / "code")
        tell(f"Starting a cluster of {sandbox.size} nodes in {sandbox.folder}.")
        sandbox.start()
        return run_trial_in(sandbox, spec, options, tell)


def run_trial_in(sandbox: Sandbox, spec: JobSpec, options: Options, tell: Tell = lambda _: None) -> Report:
    spec, notices = fitting.fit(spec, options.arguments, sandbox, workers=options.workers or sandbox.size - 1)
    report = Report(name=spec.name, seed=options.seed, workers=spec.workers.max)
    report.folder = str(sandbox.folder) if options.keep else None
    trial = _Trial(sandbox, spec, options, report, tell)
    for notice in notices:
        trial.notice(notice)
    trial.run()
    return _summed_up(report)


def _summed_up(report: Report) -> Report:
    report.faults = [fault for run in report.runs for fault in run.faults]
    matches = {run.final_state.match if run.final_state else "unknown" for run in report.runs}
    report.matches = (
        False if "different" in matches else None if "unknown" in matches or not matches else True
    )
    if finished := [(run.goodput, run.seconds) for run in report.runs if run.goodput is not None]:
        report.goodput = sum(share * seconds for share, seconds in finished) / sum(s for _, s in finished)
    if any(each.kind in ("state_differs", "scheduler_not_restored") for each in report.findings):
        report.matches = False
    report.passed = not report.findings
    return report


class _Trial:
    def __init__(self, sandbox: Sandbox, spec: JobSpec, options: Options, report: Report, tell: Tell) -> None:
        self._sandbox, self._options, self._report, self._tell = sandbox, options, report, tell
        self._spec, self._rng = spec, random.Random(options.seed)
        self._victims = count(self._rng.randrange(spec.workers.max))
        self._fixed = fitting.changed(spec, workers=spec.workers.max)
        self._patience_s = options.time_limit_s
        self._has_rebuilt_state = False

    def notice(self, message: str) -> None:
        self._report.notices.append(message)
        self._tell(message)

    def run(self) -> None:
        report = self._report
        self._tell("Running the job undisturbed.")
        self._undisturbed = calm = self._run_undisturbed()
        report.undisturbed = run = _describe(calm)
        self._tell(run)
        if run.state is not JobState.SUCCEEDED:
            cause = run.failure.message if run.failure else run.state
            report.findings.append(Finding(kind="fails_undisturbed", message=f"It fails by itself: {cause}"))
            return
        self._patience_s = max(_LEAST_PATIENCE_S, 5 * calm.status.time_spent.total)
        self._step_s = _step_seconds(calm)
        self._store_often_enough(run)
        pending = self._plan()
        misses: Counter[str] = Counter()
        while pending and not report.findings:
            self._tell(f"Running the job under faults ({len(pending)} to go).")
            if not self._run_disturbed(pending):
                misses[kind := pending[0]] += 1
                if misses[kind] > 1 or kind == "storage":
                    pending[:] = [each for each in pending if each != kind]
                    report.skipped[kind] = (
                        "the job was not seen to use its checkpoint folder"
                        if kind == "storage"
                        else "the job ended before it took effect"
                    )
        restarting = [kind for kind in self._options.faults if FAULTS[kind].restarts]
        if restarting and calm.is_loop and not (report.findings or self._has_rebuilt_state):
            self._tell("No new process has taken over yet. Running the job at one size, so that one must.")
            self._spec = self._fixed
            self._run_disturbed(["kill"])
        is_tested = self._has_rebuilt_state if restarting else bool(report.runs)
        if not (report.findings or is_tested):
            message = (
                "No fault that would test it could strike. Let the job train for some seconds more, and see "
                "that it does not resume from a path of its own."
            )
            report.findings.append(Finding(kind="too_short", message=message))

    def _submit(self, spec: JobSpec) -> Target:
        while not self._sandbox.is_whole:
            time.sleep(0.05)
        return Target(self._sandbox, spec, self._victims, self._patience_s)

    def _run_undisturbed(self) -> Target:
        target, limit_s = self._submit(self._fixed), self._patience_s

        def has_ended() -> bool:
            status = target.status
            if status.total_steps and status.step_seconds and status.step >= 10:
                needed_s = status.total_steps * status.step_seconds
                if needed_s > 2 * limit_s:
                    raise Refused(f"One run would take about {needed_s / 60:,.0f} minutes. {_SHORTEN}")
            return status.state.is_final

        try:
            target.until(has_ended, "finish")
        except Stalled as stalled:
            raise Refused(f"The undisturbed run is too long. {stalled} {_SHORTEN}") from None
        return target

    def _store_often_enough(self, run: Run) -> None:
        """Or a short run would never use storage, and every lost supervisor would send it back to step 0."""
        every, steps = self._spec.checkpoint.every, self._undisturbed.status.total_steps
        share = (every.every_steps or 0) / (steps or 1) + (every.every_seconds or 0) / run.seconds
        if steps and share > 2 / _CHECKPOINTS_IN_A_RUN:
            cadence = f"{max(1, steps // _CHECKPOINTS_IN_A_RUN)} steps"
            checkpoint = self._spec.checkpoint.model_dump() | {"every": cadence}
            self._spec = fitting.changed(self._spec, checkpoint=checkpoint)
            self.notice(f"Under faults it stores a checkpoint every {cadence}, since this run is short.")

    def _plan(self) -> list[str]:
        kinds, calm = list(self._options.faults), self._undisturbed
        self._rng.shuffle(kinds)
        is_fixed = not calm.is_loop and self._spec.workers.min == self._spec.workers.max
        if "resize" in kinds and (is_fixed or calm.most_workers <= self._spec.tensor_parallel):
            self._report.skipped["resize"] = "the job has only one size"
            kinds = [kind for kind in kinds if kind != "resize"]
        if not calm.is_loop:
            kinds.sort(key="resize".__eq__)
            # Whether it resumes at all is asked first.
            if first := next(
                (kind for kind in ("kill", *kinds) if kind in kinds and FAULTS[kind].restarts), None
            ):
                kinds.insert(0, kinds.pop(kinds.index(first)))
        return kinds

    def _run_disturbed(self, pending: list[str]) -> bool:
        """Takes the faults that struck out of `pending`, and says whether any did."""
        # Few scripts give one result at every size, so that is tried apart from everything else.
        is_elastic = self._undisturbed.is_loop or pending[0] == "resize"
        target, finding = self._submit(self._spec if is_elastic else self._fixed), None
        try:
            with suppress(JobEnded):
                self._harass(target, pending)
            target.finish()
        except Stalled as stalled:
            finding = Finding(kind="stalls", message=f"The job stood still. {stalled}")
            target.job.cancel()
            target.look()
        if not target.strikes and target.status.state is JobState.SUCCEEDED:
            return False
        run = _describe(target)
        self._has_rebuilt_state |= target.has_rebuilt_state or (
            not target.is_loop and any(FAULTS[fault.kind].restarts for fault in run.faults)
        )
        if run.state is JobState.SUCCEEDED:
            run.final_state = self._compare(target)
            lost_s = sum(fault.cost_seconds or 0 for fault in run.faults) + self._uncharged_s(target)
            run.goodput = max(0.0, 1 - lost_s / run.seconds)
        self._report.runs.append(run)
        self._tell(run)
        if finding := finding or diagnose(run, target, self._undisturbed):
            self._report.findings.append(finding)
        return True

    def _uncharged_s(self, target: Target) -> float:
        """Steps done again that no single fault could be charged with."""
        if target.is_loop or not self._step_s or any(fault.kind == "resize" for fault in target.strikes):
            return 0.0
        redone = sum(each.steps for each in target.attempts) - self._undisturbed.attempts[-1].steps
        return max(0, redone - sum(fault.steps_redone or 0 for fault in target.strikes)) * self._step_s

    def _harass(self, target: Target, pending: list[str]) -> None:
        is_script = not self._undisturbed.is_loop
        if is_script and not self._report.runs:
            due = HALFWAY + self._rng.uniform(0.03, 0.08)
        else:
            due = _FIRST_FAULT_AT * self._rng.uniform(1, 1.5)
        while pending and not (is_script and _ends_run(target.strikes, pending[0])):
            self._until_done(target, due)
            if self._done(target) > _LAST_FAULT_AT and target.strikes:
                return
            if struck := strike(target, pending[0], self._step_s):
                pending.pop(0)
                self._tell(struck)
            done = self._done(target)
            due = done + max(0.01, (_LAST_FAULT_AT - done) / (len(pending) + 1) * self._rng.uniform(0.1, 0.6))

    def _until_done(self, target: Target, share: float) -> None:
        target.until(
            lambda: self._done(target) >= share and target.status.state is JobState.RUNNING, "get further"
        )
        if target.status.state.is_final:
            raise JobEnded

    def _done(self, target: Target) -> float:
        """The share of its work that the job has done. For a script, including what it did twice."""
        calm = self._undisturbed
        if calm.status.total_steps:
            return target.status.step / calm.status.total_steps
        if calm.attempts:
            return sum(each.steps for each in target.attempts) / calm.attempts[-1].steps
        return (
            target.status.time_spent.productive / max(calm.running_s, 0.001)
            if target.strikes
            else (target.running_s / max(calm.running_s, 0.001))
        )

    def _compare(self, target: Target) -> Comparison:
        from outlast.chaos import states

        found = states.distances(self._expected, states.final_state(target))
        return states.compare(found, self._control if states.needs_control(found) else {})

    @cached_property
    def _expected(self) -> "State":
        from outlast.chaos import states

        return states.final_state(self._undisturbed)

    @cached_property
    def _control(self) -> "dict[str, Distance]":
        from outlast.chaos import states

        self._tell("The results are not identical. Running it undisturbed again, to see what rounding does.")
        with traces.jitter(self._sandbox.folder):
            target = self._run_undisturbed()
        return states.distances(self._expected, states.final_state(target))


def _ends_run(struck: Sequence[Strike], kind: str) -> bool:
    """Whether a script must get a new run for this fault."""
    return bool(struck) if kind == "resize" else would_stop_script(struck, kind)


def _step_seconds(calm: Target) -> float | None:
    if calm.status.total_steps:
        return calm.status.time_spent.productive / calm.status.total_steps
    if calm.attempts:
        last = calm.attempts[-1]
        return (last.last_at - last.first_at) / last.steps
    return None


def _describe(target: Target) -> Run:
    status = target.status
    began_at = target.began_at or status.started_at or status.submitted_at
    return Run(
        id=status.id,
        state=status.state,
        seconds=max(0.001, (status.finished_at or time.time()) - began_at),
        steps=status.step if target.is_loop else sum(each.steps for each in target.attempts) or None,
        faults=target.strikes,
        failure=status.failure,
    )
