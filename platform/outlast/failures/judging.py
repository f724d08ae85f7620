"""One verdict from the exits of all of a job's ranks."""

import signal
from collections.abc import Iterable
from dataclasses import dataclass

from outlast.failures.capturing import ExceptionLink, ExceptionRecord
from outlast.failures.exceptions import combine, finding_of_exception
from outlast.failures.findings import Finding, Weight, finding_of_kind
from outlast.failures.lines import TRACEBACK_START
from outlast.failures.logs import conclude, first_cause
from outlast.failures.reading import LogReading
from outlast.failures.signals import came_from_outside, signal_of, verdict_of_exit
from outlast.failures.verdicts import HARDWARE_KINDS, FailureClass, Verdict, verdict_for


@dataclass(frozen=True)
class RankExit:
    rank: int | None
    node: str
    time: float
    exit_code: int | None
    """None while a process that has reported its exception is still ending."""
    exception: ExceptionRecord | None
    log_tail: str
    oom_killed: bool = False
    """The kernel killed this process, or one of its children, for memory."""


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    exit: RankExit
    """The rank to blame."""
    traceback: str
    """The root traceback; empty when the rank left none."""


def judge(exits: Iterable[RankExit], storage_worked: bool = False) -> Diagnosis:
    """The first cause among one or more exits. Leave out the ranks that the platform itself ended.

    `storage_worked` says that the checkpoint library has reached its storage earlier in this run.
    """
    return min((_diagnose(exit, storage_worked) for exit in exits), key=_precedence)


def _precedence(diagnosis: Diagnosis) -> tuple[int, float]:
    verdict, exit = diagnosis.verdict, diagnosis.exit
    if verdict.kind in HARDWARE_KINDS:
        tier = 0
    elif verdict.kind == "unknown":
        tier = 4
    elif verdict.echo:
        tier = 3
    elif verdict.kind == "timeout" or (
        verdict.kind == "crashed" and signal_of(exit.exit_code) == signal.SIGABRT
    ):
        tier = 2  # Native code often aborts without a word when a peer goes, and sooner than that peer exits.
    else:
        tier = 1
    return tier, exit.time


def _diagnose(exit: RankExit, storage_worked: bool) -> Diagnosis:
    if exit.exception and "SystemExit" not in exit.exception["types"]:
        verdict, traceback = _verdict_of_exception(exit.exception, exit.log_tail), exit.exception["traceback"]
    elif exit.exit_code == 0 or came_from_outside(exit.exit_code):
        # The signal came from outside, so whatever this process printed before, it had survived.
        verdict, traceback = verdict_of_exit(exit.exit_code), ""
    else:
        reading = LogReading.of_text(exit.log_tail)
        if signal_of(exit.exit_code) not in (None, signal.SIGABRT):
            reading.clues = [clue for clue in reading.clues if not clue.traceback]  # No exception segfaults.
        verdict, traceback = conclude(reading, exit.exit_code)
    if exit.oom_killed and verdict.failure_class is FailureClass.AMBIGUOUS:
        verdict = verdict_for("host_oom", "Killed by the kernel when memory ran out")
    if storage_worked and verdict.kind == "storage_denied" and _is_from_checkpoints(exit, verdict):
        verdict = verdict_for("storage_transient", verdict.evidence)
    return Diagnosis(verdict, exit, traceback)


def _is_from_checkpoints(exit: RankExit, verdict: Verdict) -> bool:
    """That the checkpoints' storage worked says nothing of another bucket that the script reads."""
    links = [exit.exception, *exit.exception["chain"]] if exit.exception else []
    return "StorageDeniedError" in verdict.evidence or any(
        "StorageDeniedError" in link["types"] for link in links
    )


def _verdict_of_exception(record: ExceptionRecord, log_tail: str) -> Verdict:
    *outer_links, innermost = [record, *record["chain"]]
    finding, relation = _finding_of_link(innermost), innermost["relation"]
    for link in reversed(outer_links):
        finding, relation = combine(_finding_of_link(link), finding, relation), link["relation"]
    if finding.weight <= Weight.UNCLEAR:
        # NCCL and child processes print the reason, and raise only that something went wrong.
        clues = LogReading.of_text(log_tail).clues
        printed = first_cause([c for c in clues if finding.weight is Weight.WRAPPER or not c.traceback])
        if printed and printed.finding.weight > finding.weight and _explains(printed.finding, finding):
            finding = printed.finding
    return verdict_for(finding.kind, finding.evidence)


def _explains(printed: Finding, raised: Finding) -> bool:
    """Whether a line in the log can be the reason for an exception that gives none."""
    return (
        raised.weight is Weight.WRAPPER
        or printed.kind in (*HARDWARE_KINDS, "fabric_timeout")
        or (raised.kind, printed.kind) == ("child_died", "shared_memory")
        or (raised.kind == "collective_error" and "NCCL WARN" in printed.evidence)
    )


def _finding_of_link(link: ExceptionLink) -> Finding:
    """A DataLoader, a process pool and Ray pass a child's exception on as a traceback in the message."""
    if not TRACEBACK_START.search(link["message"]):
        return finding_of_exception(link)
    own = finding_of_exception({**link, "message": link["message"].partition("\n")[0]})
    inner = first_cause(LogReading.of_text(link["message"]).clues)
    if inner is None:
        return own
    # The rebuilt exception knows its base classes, which the text does not show.
    knows_more = own.weight is Weight.DECLARED or (
        inner.finding.kind == "exception" and own.kind != "exception"
    )
    return finding_of_kind(own.kind, inner.finding.evidence) if knows_more else inner.finding
