"""A finding is one piece of evidence, with a weight by which it is compared with the rest."""

import signal
from dataclasses import dataclass
from enum import IntEnum

from outlast.failures.phrases import kinds_in
from outlast.failures.signals import kind_of_signal, reported_signal
from outlast.failures.verdicts import ECHO_KINDS, HARDWARE_KINDS, KINDS, FailureClass

_EVIDENCE_CHARACTERS = 500


class Weight(IntEnum):
    """How much a finding says about the first cause."""

    WRAPPER = 0
    """Only that some other process failed."""
    ABORT = 1
    """Native code aborts after nearly any error, its own or a peer's."""
    ECHO = 2
    UNCLEAR = 3
    HINT = 4
    """A warning about the machines, which can explain an unclear failure but excuses no error."""
    SYMPTOM = 5
    """An error that says what failed but not why."""
    CAUSE = 6
    HARDWARE = 7
    DECLARED = 8


@dataclass(frozen=True)
class Finding:
    kind: str
    evidence: str
    weight: Weight
    is_bug: bool = False
    """Raised with a type that only a mistake in the job produces."""

    @property
    def is_application(self) -> bool:
        return KINDS[self.kind][0] is FailureClass.APPLICATION

    @property
    def is_infrastructure(self) -> bool:
        return KINDS[self.kind][0] is FailureClass.INFRASTRUCTURE


def finding_of_kind(kind: str, evidence: str, *, is_bug: bool = False) -> Finding:
    failure_class = KINDS[kind][0]
    if kind.startswith("declared_"):
        weight = Weight.DECLARED
    elif kind in HARDWARE_KINDS:
        weight = Weight.HARDWARE
    elif failure_class is FailureClass.AMBIGUOUS:
        weight = Weight.ECHO if kind in ECHO_KINDS else Weight.UNCLEAR
    else:
        weight = Weight.HINT if kind in ECHO_KINDS else Weight.CAUSE
    return Finding(kind, shorten(evidence), weight, is_bug)


def finding_of_text(text: str, evidence: str) -> Finding | None:
    """What words alone say: a known phrase, or the signal of which some process died."""
    kind = next(iter(kinds_in(text)), None)
    if kind is None and (number := reported_signal(text)):
        # A launcher ends the other ranks with SIGTERM, so even that is a cause only when nothing else is.
        weight = Weight.ABORT if number == signal.SIGABRT else Weight.UNCLEAR
        return Finding(kind_of_signal(number), shorten(evidence), weight)
    return finding_of_kind(kind, evidence) if kind else None


def shorten(text: str) -> str:
    text = text.strip().partition("\n")[0]
    return text if len(text) <= _EVIDENCE_CHARACTERS else text[: _EVIDENCE_CHARACTERS - 3] + "..."
