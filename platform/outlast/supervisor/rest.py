"""When a job that cannot train gives its workers back."""

from outlast.contract import Rest
from outlast.records import Progress
from outlast.supervisor.group import Group, Phase

_REOPENING_S = 2.0
"""What it costs to get slots back, so no shorter wait is worth giving them up for."""


def rest(group: Group, progress: Progress, *, is_short: bool, now: float) -> Rest | None:
    """Snapshots in memory go with the slots, so these stay for as long as redoing the steps would take."""
    if group.phase is not Phase.DOWN:
        return None
    unstored_steps = (progress.step or 0) - (progress.checkpoint_step or 0)
    worth_s = max(_REOPENING_S, unstored_steps * (progress.step_seconds or 0.0))
    if now < group.not_before:
        return "backoff" if group.not_before - group.phase_since > worth_s else None
    return "capacity" if is_short and now - group.phase_since > worth_s else None
