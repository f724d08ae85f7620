"""What checks and watchers find. Plain dataclasses, so that a probe's process imports little."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum, StrEnum

COLLECTIVES = ("all_reduce", "all_gather", "all_to_all")
GROUP_CHECK = "across_nodes"

# Kinds of `outlast.failures.verdicts`.
WRONG_ANSWER = "silent_corruption"
SLOW = "straggler"
UNKNOWN = "unknown"


class Remedy(IntEnum):
    """The rungs of the ladder. The numbers are stored."""

    RECORD = 0
    CHECK = 10
    CORDON = 20
    DRAIN = 30
    RESET = 40
    REBOOT = 50
    REPLACE = 60


@dataclass(frozen=True)
class Signal:
    name: str
    """The same for each repeat of a fault, such as `xid 48`."""
    kind: str
    """Of `outlast.failures.verdicts`."""
    remedy: Remedy
    evidence: str
    device: str = ""
    certain: bool = True
    """False when the node may be innocent, as after a timeout. Such a node is never replaced."""
    episode: str = ""
    """Signals that share one, such as each rank's report of a failure, count as one repeat."""


class Status(StrEnum):
    PASS = "pass"
    WARN = "warn"
    FAIL = "fail"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Figure:
    """A measurement of which more is better."""

    value: float
    waited: float = 0.0
    """The share of the measured time that was spent waiting for a CPU."""

    def is_surely_below(self, mark: float) -> bool:
        """Whether it would be so on a machine with nothing else to do."""
        return self.value < mark * (1 - self.waited)


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    message: str
    figures: dict[str, Figure] = field(default_factory=dict)
    fault: Signal | None = None
    """Of a check that failed."""
    cost: str = ""
    fix: str = ""

    @classmethod
    def failed(
        cls, name: str, kind: str, message: str, remedy: Remedy = Remedy.DRAIN, *, certain: bool = True
    ) -> "Check":
        return cls(name, Status.FAIL, message, fault=Signal(name, kind, remedy, message, certain=certain))

    @classmethod
    def of_signals(cls, name: str, signals: list[Signal], otherwise: str, **figures: Figure) -> "Check":
        if not signals:
            return cls(name, Status.PASS, otherwise, figures)
        worst = max(signals, key=lambda signal: signal.remedy)
        message = " ".join(list(dict.fromkeys(signal.evidence for signal in (worst, *signals)))[:4])
        if worst.remedy < Remedy.CORDON:
            return cls(name, Status.WARN, message, figures)
        return cls(name, Status.FAIL, message, figures, worst)


def combine(checks: Iterable[Check]) -> list[Check]:
    """One result for each check that several ranks ran: the worst, with the slowest rank's figures."""

    def badness(check: Check) -> tuple[int, float]:
        order = (Status.SKIPPED, Status.PASS, Status.WARN, Status.FAIL)
        certain = bool(check.fault and check.fault.certain)
        return order.index(check.status) + certain, -sum(figure.value for figure in check.figures.values())

    by_name: dict[str, list[Check]] = {}
    for check in checks:
        by_name.setdefault(check.name, []).append(check)
    combined = []
    for same in by_name.values():
        worst = max(same, key=badness)
        figures = dict(worst.figures)
        if worst.name in COLLECTIVES:  # There, one rank's wait for a CPU delays them all.
            for name, figure in worst.figures.items():
                waited = sum(check.figures[name].waited for check in same if name in check.figures)
                figures[name] = Figure(figure.value, min(1.0, waited))
        combined.append(replace(worst, figures=figures))
    return combined


@dataclass
class Preflight:
    checks: list[Check] = field(default_factory=list)
    hardware: str = ""
    """Nodes with the same are peers."""
    gpus: int = 0
    software: dict[str, str] = field(default_factory=dict)
    audit: list[Check] = field(default_factory=list)
    """Of the host's settings. It never keeps a node out."""
    free_gpus: list[str] = field(default_factory=list)
    """Those that may be loaded: whole ones that no process was using."""

    @property
    def has_all_gpus(self) -> bool:
        return len(self.free_gpus) == self.gpus

    @property
    def figures(self) -> dict[str, Figure]:
        return {name: figure for check in self.checks for name, figure in check.figures.items()}

    @property
    def fault(self) -> Signal | None:
        faults = [check.fault for check in self.checks if check.fault]
        return max(faults, key=lambda fault: (fault.certain, fault.remedy), default=None)


class Depth(StrEnum):
    PASSIVE = "passive"
    """Loads nothing, so it is safe beside a job on GPUs."""
    KNOWN_ANSWER = "known_answer"
    FULL = "full"


@dataclass(frozen=True)
class Seat:
    """One node's part in a test across nodes."""

    host: str
    port: int
    first_rank: int
    world_size: int
    gpus: list[str]


@dataclass(frozen=True)
class Cursor:
    """How much of a node's signals the controller has taken."""

    boot: str = ""
    log_line: int = -1
    watch: str = ""
    count: int = 0
