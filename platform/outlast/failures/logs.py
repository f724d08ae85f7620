"""The verdict for a log: which of its clues is the first cause."""

import os
import re

from outlast.failures.findings import Finding, Weight, shorten
from outlast.failures.lines import read_lines
from outlast.failures.reading import Clue, LogReading
from outlast.failures.signals import came_from_outside, signal_of, verdict_of_exit
from outlast.failures.verdicts import HARDWARE_KINDS, Verdict, verdict_for

_FAULTY_HARDWARE_CAN_CAUSE = {
    "illegal_memory_access",
    "device_assert",
    "nan_loss",
    "bad_config",
    "checkpoint_corrupt",
}
_NOTICES = {"preempted", "node_lost"}
_OUTAGES = {"network", "service_unavailable", "storage_transient", "port_in_use"}
_RETRIES_RAN_OUT = re.compile(r"retr(?:y|ies)|attempts|giving up|gave up|timed out", re.IGNORECASE)
_SETTING_UP = re.compile(r"in (?:init_process_group|_verify_param_shape_across_processes)\b")


def explain(log: str, exit_code: int | None = None) -> Verdict:
    """The verdict for any log: one rank's, or several interleaved with their launcher's."""
    return conclude(LogReading.of_text(log), exit_code)[0]


def explain_file(path: str | os.PathLike[str], exit_code: int | None = None) -> Verdict:
    with open(path, encoding="utf-8", errors="replace") as file:
        return conclude(LogReading(read_lines(file)), exit_code)[0]


def conclude(reading: LogReading, exit_code: int | None) -> tuple[Verdict, str]:
    """The verdict, and the traceback behind it if there is one."""
    clue = first_cause(_clues_that_fit(reading.clues, exit_code))
    if clue is None or clue.finding.weight is Weight.WRAPPER:
        if signal_of(exit_code) or exit_code == 0:
            clue = None
        elif reading.outlived_error:
            clue = reading.outlived_error
    if clue is None:
        return verdict_of_exit(exit_code, shorten(reading.last_line)), ""
    shown = clue.traceback or next((other.traceback for other in reading.clues if other.traceback), None)
    traceback = "\n".join(shown) + "\n" if shown else ""
    return _in_context(clue.finding, reading, traceback), traceback


def _clues_that_fit(clues: list[Clue], exit_code: int | None) -> list[Clue]:
    if came_from_outside(exit_code):
        # An outage that a process only mentioned sends no signal.
        return [clue for clue in clues if clue.traceback or clue.finding.kind not in _OUTAGES]
    are_warnings = all(c.finding.weight is Weight.HINT and c.finding.kind in HARDWARE_KINDS for c in clues)
    return [] if are_warnings and exit_code and not signal_of(exit_code) else clues


def _in_context(finding: Finding, reading: LogReading, traceback: str) -> Verdict:
    kind = finding.kind
    if kind == "storage_denied" and reading.wrote_to_bucket:
        kind = "storage_transient"
    elif kind == "fabric_timeout" and _SETTING_UP.search(traceback):
        kind = "collective_error"  # A link that has never carried anything may only be set up wrongly.
    elif (
        kind in ("exception", "timeout")
        and reading.retried
        and not finding.is_bug
        and _RETRIES_RAN_OUT.search(finding.evidence)
    ):
        return verdict_for(reading.retried.kind, reading.retried.evidence)
    return verdict_for(kind, finding.evidence)


def first_cause(clues: list[Clue]) -> Clue | None:
    if any(_no_machine_causes(clue) for clue in clues):
        clues = [clue for clue in clues if clue.traceback or clue.finding.weight is not Weight.HARDWARE]
    if not clues:
        return None
    heaviest = max(clue.finding.weight for clue in clues)
    if heaviest is Weight.UNCLEAR:
        return _first_unclear(clues)
    first, *rest = [clue for clue in clues if clue.finding.weight is heaviest]
    if heaviest is Weight.CAUSE:
        for later in rest:
            first = later if _supersedes(later, first) else first
    return first


def _no_machine_causes(clue: Clue) -> bool:
    finding = clue.finding
    is_plain_error = finding.is_application and finding.weight is Weight.CAUSE and bool(clue.traceback)
    return finding.is_bug or (is_plain_error and finding.kind not in _FAULTY_HARDWARE_CAN_CAUSE)


def _first_unclear(clues: list[Clue]) -> Clue:
    """SIGTERM is preemption only if it came before all else; later, it is a launcher cleaning up."""
    told = [clue for clue in clues if clue.finding.weight > Weight.WRAPPER]
    unclear = [clue for clue in told if clue.finding.weight is Weight.UNCLEAR]
    precise = [clue for clue in unclear if clue.finding.kind != "child_died"] or unclear
    if precise[0].finding.kind != "preempted" or told[0] is unclear[0]:
        return precise[0]
    return first_cause([clue for clue in told if clue.finding.kind != "preempted"]) or precise[0]


def _supersedes(later: Clue, earlier: Clue) -> bool:
    """Whether a later cause shows that an earlier one was survived."""
    if earlier.finding.kind in _NOTICES:
        # `Reason: Evicted` comes before the message that says why.
        return (later.finding.is_bug or later.finding.kind == "disk_full") and not earlier.traceback
    if earlier.traceback and earlier.writer and later.writer:
        # A process dies of its last traceback, and the first process to die takes the others with it.
        return later.writer == earlier.writer and later.writer.isdigit() and bool(later.traceback)
    if not (later.traceback or later.finding.is_bug):
        return earlier.finding.kind in _OUTAGES and not earlier.traceback and later.finding.is_application
    if earlier.finding.is_application:
        return not earlier.traceback and not earlier.finding.is_bug and later.finding.is_application
    return later.finding.is_application or not earlier.traceback
