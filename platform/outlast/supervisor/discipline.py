"""What follows when the ranks find one of their number slow or wrong."""

from collections import deque
from collections.abc import Iterator

from outlast.failures import verdict_for
from outlast.supervisor.incidents import Incident, blame
from outlast.supervisor.roster import Roster, Slot, Trainer
from outlast.trainer.messages import Finding

BENCH_S = 600.0
"""How long a slot that was twice found slow or wrong is used only to reach the minimum."""
_PATTERN_LENGTH = 3


class Discipline:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._outvoted: deque[tuple[int | None, Slot]] = deque(maxlen=_PATTERN_LENGTH)

    def incidents(self, finding: Finding, accused: list[Trainer], now: float) -> Iterator[Incident]:
        if finding.kind == "diverged":
            yield Incident(verdict_for("replicas_diverged", finding.evidence))
            return
        for trainer in accused:
            self._outvoted.append((trainer.rank, trainer.slot))
            ranks, slots = map(set, zip(*self._outvoted, strict=True))
            if len(self._outvoted) == _PATTERN_LENGTH and len(ranks) == 1 and len(slots) > 1:
                evidence = f"whichever machine runs rank {trainer.rank}, {finding.evidence}"
                yield blame(trainer, "rank_dependent_state", evidence)
            else:
                _strike(trainer.slot, now, may_bench=True)
                yield blame(trainer, "silent_corruption", finding.evidence)

    def replace_if_it_pays(self, finding: Finding, trainer: Trainer, fewest: int, now: float) -> bool:
        strikes = trainer.slot.strikes
        has_spare = any(each.ready and each.slot.strikes <= strikes for each in self._roster.newcomers)
        is_drag = finding.kind == "a_drag"
        # If a new process in this slot was no faster, only going elsewhere or without can help.
        pays = has_spare or not strikes or (is_drag and len(self._roster.members) > fewest)
        if finding.kind not in ("too_slow", "a_drag") or not pays:
            return False
        _strike(trainer.slot, now, may_bench=is_drag)
        trainer.retiring_since = now
        return True


def _strike(slot: Slot, now: float, may_bench: bool) -> None:
    slot.strikes += 1
    if may_bench and slot.strikes > 1:
        slot.benched_until = now + BENCH_S
