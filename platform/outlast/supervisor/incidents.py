"""From what ranks and workers report to one verdict for each thing that went wrong."""

from dataclasses import dataclass, field

from outlast.failures import FailureClass, RankExit, Verdict, judge, verdict_for
from outlast.records import Failure
from outlast.supervisor.roster import Trainer
from outlast.worker.news import Exited

SILENCE_S = 4.5
"""A worker that has not answered for this long is lost."""
_ECHO_PATIENCE_S = SILENCE_S + 1.0
_UNCLEAR_PATIENCE_S = 1.0
_UNCLEAR_KINDS = ("timeout", "crashed", "unknown")
"""A rank may end this way merely because a peer did."""


@dataclass(frozen=True)
class Incident:
    verdict: Verdict
    node: str | None = None
    trainer: Trainer | None = None
    traceback: str = ""
    undetected_s: float = 0.0
    from_suspicion: bool = False

    @property
    def is_bug(self) -> bool:
        return self.verdict.failure_class is FailureClass.APPLICATION

    def describe(self) -> str:
        where = self.trainer or (f"Node {self.node[:8]}" if self.node else "The job")
        return f"{where}: {self.verdict.evidence} ({self.verdict.failure_class}: {self.verdict.kind})"

    def as_failure(self) -> Failure:
        return Failure.model_validate(
            {
                "class": self.verdict.failure_class.value,
                "kind": self.verdict.kind,
                "rank": self.trainer.rank if self.trainer else None,
                "node": self.node,
                "message": self.verdict.evidence,
                "traceback": self.traceback,
                "advice": self.verdict.advice,
            }
        )


def blame(trainer: Trainer, kind: str, evidence: str, undetected_s: float = 0.0) -> Incident:
    return Incident(verdict_for(kind, evidence), trainer.slot.node, trainer, undetected_s=undetected_s)


def diagnose(trainer: Trainer, exited: Exited, now: float, storage_worked: bool) -> Incident:
    diagnosis = judge([_rank_exit(trainer, exited, now)], storage_worked)
    # A script may answer SIGTERM with any exit code, or by raising an exception of its own.
    if trainer.preempted and not (trainer.ready and exited.exception):
        return blame(trainer, "preempted", "it ended after SIGTERM")
    return Incident(diagnosis.verdict, trainer.slot.node, trainer, diagnosis.traceback)


def is_conclusive(incident: Incident) -> bool:
    return not incident.verdict.echo and incident.verdict.kind not in _UNCLEAR_KINDS


@dataclass
class Suspicion:
    """Complaints that may only echo a cause which is yet to be heard of."""

    since: float
    deadline: float = float("inf")
    complaints: list[tuple[Trainer, RankExit]] = field(default_factory=list)

    def add(self, trainer: Trainer, exited: Exited, incident: Incident, now: float) -> None:
        self.complaints.append((trainer, _rank_exit(trainer, exited, now)))
        self.deadline = min(
            self.deadline, now + (_ECHO_PATIENCE_S if incident.verdict.echo else _UNCLEAR_PATIENCE_S)
        )

    def conclude(self, quitter: Trainer | None, now: float, storage_worked: bool) -> Incident:
        """`quitter` is a rank that has exited with success."""
        diagnosis = judge([exit for _, exit in self.complaints], storage_worked)
        trainer = next(trainer for trainer, exit in self.complaints if exit is diagnosis.exit)
        if quitter and diagnosis.verdict.echo:
            evidence = f"it exited with code 0 while rank {trainer.rank} was waiting for it in a collective"
            return Incident(
                verdict_for("collective_mismatch", evidence), quitter.slot.node, quitter, diagnosis.traceback
            )
        return Incident(
            diagnosis.verdict, trainer.slot.node, trainer, diagnosis.traceback, now - self.since, True
        )


def _rank_exit(trainer: Trainer, exited: Exited, now: float) -> RankExit:
    return RankExit(
        trainer.rank,
        trainer.slot.node,
        now,
        exited.exit_code,
        exited.exception,
        exited.log_tail,
        exited.oom_killed,
    )
