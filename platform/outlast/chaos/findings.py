"""From what a disturbed run did to what is wrong with the script."""

import math

from outlast.chaos.report import Finding, Run
from outlast.chaos.target import Target
from outlast.client import JobState

HALFWAY = 0.5
"""A script that has come this far, and then does everything again, cannot resume."""
_NEARLY_ALL_THE_TIME = 0.75
_TRACK_EVERYTHING = "Give run.track all that training changes: schedulers, averages, counters and generators."


def diagnose(run: Run, target: Target, undisturbed: Target) -> Finding | None:
    match = run.final_state.match if run.final_state else None
    if run.state is JobState.SUCCEEDED and _began_again(target, undisturbed):
        return Finding(kind="restarts_from_zero", message=_why_from_zero(target))
    if (scheduler := _forgotten_scheduler(target, undisturbed)) and (
        match == "different" or target.divergence or (match and _ends_at_another_rate(target, undisturbed))
    ):
        advice = (
            "Add it to run.track(...), as in run.track(scheduler=scheduler)."
            if target.is_loop
            else "Save its state_dict() with the checkpoint, and load it."
        )
        message = f"After a fault the {scheduler} scheduler started again from its beginning. {advice}"
        return Finding(kind="scheduler_not_restored", message=message)
    if target.divergence:
        message = f"After a fault the ranks' states differed: {target.divergence}. {_TRACK_EVERYTHING}"
        return Finding(kind="state_differs", message=message)
    if run.state is not JobState.SUCCEEDED:
        cause = f"{run.failure.message} {run.failure.why_not_retried}" if run.failure else run.state
        after = f" after {run.faults[-1].kind!r}" if run.faults else ""
        return Finding(kind="fails_under_faults", message=f"The job stopped{after}: {cause}")
    if run.final_state is None or match in ("identical", "within rounding"):
        return None
    detail = run.final_state.detail
    if match == "unknown":
        advice = (
            "Seed everything that is random, or train for fewer steps."
            if run.final_state.distance is not None
            else "Have it save its result under OUTLAST_CHECKPOINT_PATH."
        )
        return Finding(kind="not_comparable", message=f"The results cannot be compared: {detail}. {advice}")
    if not target.is_loop and {each.kind for each in run.faults} == {"resize"}:
        message = (
            f"The result depends on the number of workers: {detail}. Make the global batch and its order "
            "the same at every size, or give `workers` one number."
        )
        return Finding(kind="depends_on_world_size", message=message)
    advice = (
        _TRACK_EVERYTHING
        if target.is_loop
        else "Save and restore the optimizer, the scheduler, the place in the data and the random generators."
    )
    return Finding(kind="state_differs", message=f"Faults changed the result: {detail}. {advice}")


def _began_again(target: Target, undisturbed: Target) -> bool:
    if target.is_loop or {each.kind for each in target.strikes} == {"resize"}:
        return False
    if undisturbed.attempts and target.attempts:
        whole, (*earlier, last) = undisturbed.attempts[-1].steps, target.attempts
        return last.steps >= whole and any(each.steps >= HALFWAY * whole for each in earlier)
    return (
        not target.traces.read_checkpoint
        and target.longest_earlier_s >= HALFWAY * undisturbed.running_s
        and target.running_s >= _NEARLY_ALL_THE_TIME * undisturbed.running_s
    )


def _why_from_zero(target: Target) -> str:
    if target.traces.read_checkpoint:
        advice = "It reads its checkpoint, so have it continue from the step that was saved."
    else:
        advice = "Save to OUTLAST_CHECKPOINT_PATH as it trains, and load from there when it starts."
    return f"The script restarts from step 0: stopped past halfway, it did all its work again. {advice}"


def _forgotten_scheduler(target: Target, undisturbed: Target) -> str | None:
    """One that stood at its start in a process which took over in the middle."""
    founders, processes = undisturbed.traces.processes(), target.traces.processes()
    if not (founders and processes):
        return None
    for process in processes:
        has_resumed = process.first_count if process.counts else process.pid not in target.founders
        for name, position in process.first_schedulers.items():
            if has_resumed and position == founders[0].first_schedulers.get(name):
                return name
    return None


def _ends_at_another_rate(target: Target, undisturbed: Target) -> bool:
    """Proof even where training is too sensitive to rounding for the weights to show anything."""
    ours, theirs = (
        max(each.traces.processes(), key=lambda process: process.last_at).learning_rate
        for each in (target, undisturbed)
    )
    return ours is not None and theirs is not None and not math.isclose(ours, theirs, rel_tol=1e-6)
