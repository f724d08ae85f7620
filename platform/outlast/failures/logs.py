"""Finds the first cause in a log, in one pass and with bounded memory."""

import io
import os
import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from outlast.failures import lines
from outlast.failures.errors import APPLICATION_NOTE, INFRASTRUCTURE_NOTE
from outlast.failures.exceptions import (
    Finding,
    Weight,
    combine,
    finding_of_exception,
    finding_of_kind,
    finding_of_text,
    shorten,
)
from outlast.failures.signals import signal_of, verdict_of_exit
from outlast.failures.verdicts import FailureClass, Verdict, verdict_for

_MOST_WRITERS = 256
_MOST_CLUES = 256
_TRACEBACK_LINES = 200
_STEPS_THAT_PROVE_SURVIVAL = 3
"""Other ranks may print a step or two after one has died, but cannot go on without it."""
_NOTES = {INFRASTRUCTURE_NOTE: "declared_infrastructure", APPLICATION_NOTE: "declared_application"}
_NOTICES = ("preempted", "node_lost", "host_oom", "time_limit")
_STORAGE_WORKED = re.compile(r"\b(?:saved|uploaded|wrote|written|committed)\b.{0,200}?\b(?:s3|gs|gcs|az|abfs)://")


@dataclass
class Clue:
    finding: Finding
    writer: str
    traceback: deque[str] | None = None
    """None for a line outside any traceback."""
    steps_since: int = 0


@dataclass
class _Writer:
    """Where one process's output stands."""

    traceback: deque[str] | None = None
    """The traceback being printed, until its exception's line."""
    frame_indent: int | None = None
    """The indentation of the previous line, if that was a frame."""
    last: Clue | None = None
    chained: tuple[Clue, str] | None = None
    ignoring: bool = False


@dataclass
class LogReading:
    clues: list[Clue] = field(default_factory=list)
    """In order, without those that the job is seen to have outlived."""
    outlived_bug: Clue | None = None
    """Buffered output is flushed at exit, so a fatal traceback can be followed by old steps."""
    last_line: str = ""
    storage_worked: bool = False
    _writers: dict[str, _Writer] = field(default_factory=dict)

    def read(self, line: str) -> None:
        name, text = lines.split_writer(line)
        if not text:
            return
        if name not in self._writers:
            if len(self._writers) >= _MOST_WRITERS:
                del self._writers[next(iter(self._writers))]
            self._writers[name] = _Writer()
        if not self._read_traceback(name, self._writers[name], text):
            self._read_message(name, self._writers[name], text)
        self.last_line = text

    def _read_traceback(self, name: str, writer: _Writer, text: str) -> bool:
        """Takes the line if it is part of a Python traceback."""
        indent = len(text) - len(text.lstrip())
        frame_indent, writer.frame_indent = writer.frame_indent, None
        if link := lines.CHAINED.match(text):
            writer.chained = (writer.last, link[1] or "context") if writer.last else None
            if writer.last and writer.last.traceback:
                writer.last.traceback.extend(["", text, ""])
        elif start := lines.TRACEBACK_START.search(text):
            if text.lstrip().startswith("Original") and writer.last and writer.last.traceback:
                writer.chained = (writer.last, "original")
            writer.ignoring |= bool(lines.NOT_FATAL.search(text))
            self._open_traceback(writer).append(text[start.start() :])
        elif lines.FRAME.match(text):
            writer.frame_indent = indent
            (writer.traceback or self._open_traceback(writer)).append(text)
        elif text.strip() in _NOTES:
            if writer.last:
                writer.last.finding = finding_of_kind(_NOTES[text.strip()], writer.last.finding.evidence)
        elif writer.traceback is None:
            return False
        elif exception := _exception_ending_traceback(text, indent):
            writer.traceback.append(text)
            self._add_exception(name, writer, exception)
        elif indent or frame_indent == 0:
            writer.traceback.append(text)
        else:
            return False
        return True

    def _open_traceback(self, writer: _Writer) -> deque[str]:
        earlier = writer.chained[0].traceback if writer.chained else None
        writer.traceback = earlier or deque(maxlen=_TRACEBACK_LINES)
        return writer.traceback

    def _add_exception(self, name: str, writer: _Writer, line: re.Match[str]) -> None:
        # Ray prints `RayTaskError(ValueError)`.
        types = [line[2] or line[1]]
        finding = finding_of_exception({"types": types, "message": line[3] or "", "errno": None, "relation": ""})
        if writer.chained:
            earlier, relation = writer.chained
            self.clues = [clue for clue in self.clues if clue is not earlier]
            if relation != "original":
                finding = combine(finding, earlier.finding, relation)
            elif earlier.finding.weight is Weight.DECLARED:
                finding = replace(earlier.finding, evidence=finding.evidence)
        writer.last = Clue(finding, name, writer.traceback)
        if not writer.ignoring:
            self._add(writer.last)
        writer.traceback, writer.chained, writer.ignoring = None, None, False

    def _read_message(self, name: str, writer: _Writer, text: str) -> None:
        lowered = text.lower()
        if lines.PROGRESS.search(lowered) and not lines.TROUBLE.search(lowered):
            self.storage_worked |= "://" in text and bool(_STORAGE_WORKED.search(lowered))
            self._note_progress(name)
            writer.traceback = writer.traceback if writer.traceback and len(writer.traceback) < 50 else None
        elif lines.NOT_FATAL.search(text):
            writer.ignoring = True
        elif lines.CODE.match(text):
            return
        elif lines.CARRIES_ON.search(lowered) and not lines.NAMED_EXCEPTION.match(text):
            self.clues = [clue for clue in self.clues if clue is not writer.last or clue.finding.is_bug]
        elif lines.ASIDE.search(text):
            self.storage_worked |= bool(_STORAGE_WORKED.search(lowered))
            finding = finding_of_text(text, text)
            if finding and (finding.kind in _NOTICES[:2] or finding.weight in (Weight.HARDWARE, Weight.ECHO)):
                self._add(Clue(finding, name))
        elif (exception := lines.NAMED_EXCEPTION.search(text)) and exception[1] not in ("Error", "Exception"):
            self._add_exception(name, writer, exception)
        elif finding := finding_of_text(text, text):
            writer.last = Clue(finding, name)
            self._add(writer.last)
        else:
            self.storage_worked |= bool(_STORAGE_WORKED.search(lowered))

    def _add(self, clue: Clue) -> None:
        self.clues.append(clue)
        if len(self.clues) > _MOST_CLUES:
            firsts = {(c.finding.kind, c.finding.weight, c.traceback is None): c for c in reversed(self.clues)}
            self.clues = [c for c in self.clues if c is clue or any(c is first for first in firsts.values())]

    def _note_progress(self, name: str) -> None:
        remaining = []
        for clue in self.clues:
            clue.steps_since += 1
            if clue.writer not in (name, "") and clue.steps_since < _STEPS_THAT_PROVE_SURVIVAL:
                remaining.append(clue)
            elif clue.traceback and clue.finding.failure_class is FailureClass.APPLICATION:
                self.outlived_bug = clue
        self.clues = remaining


def _exception_ending_traceback(text: str, indent: int) -> re.Match[str] | None:
    if lines.CODE.match(text):
        return None
    if named := lines.NAMED_EXCEPTION.match(text, indent):
        return named
    # Any class can be raised, but an indented line is source code, and other output can cut in.
    other = None if indent else lines.ANY_EXCEPTION.match(text)
    is_class = other and (re.match(r"[A-Z]+[a-z]+[A-Z]", other[1]) or "." in text[: other.start(1)])
    return other if is_class else None


def read_log(text: Iterable[str]) -> LogReading:
    reading = LogReading()
    for line in text:
        reading.read(line)
    return reading


def read_log_text(log: str) -> LogReading:
    return read_log(lines.read_lines(io.StringIO(log, newline=None)))


def first_cause(clues: list[Clue]) -> Clue | None:
    if not clues:
        return None
    bug = next((clue for clue in clues if clue.finding.is_bug), None)
    if bug:
        # No fault of a machine raises a TypeError, so a stray line about one does not excuse it.
        clues = [c for c in clues if c.traceback or c.finding.weight is not Weight.HARDWARE]
    heaviest = max(clue.finding.weight for clue in clues)
    first, *rest = [clue for clue in clues if clue.finding.weight is heaviest]
    if heaviest is Weight.UNCLEAR:
        return next((clue for clue in (first, *rest) if clue.finding.kind not in ("preempted", "child_died")), first)
    if heaviest is Weight.CAUSE and first.finding.kind not in _NOTICES:
        # A process that goes on to raise a bug has survived whatever it reported before.
        for clue in rest:
            same_process = clue.writer == first.writer or not (clue.writer and first.writer and first.traceback)
            supersedes = first.finding.failure_class is FailureClass.INFRASTRUCTURE or not first.traceback
            is_fatal = clue.traceback or clue.finding.kind != "exception" or clue.finding.is_bug
            if same_process and supersedes and is_fatal and clue.finding.failure_class is FailureClass.APPLICATION:
                return first if first.finding.kind == clue.finding.kind and not clue.traceback else clue
    return first


def conclude(reading: LogReading, exit_code: int | None) -> tuple[Verdict, str]:
    """The verdict, and the traceback behind it if there is one."""
    clue = first_cause(reading.clues)
    was_signalled = signal_of(exit_code) is not None
    if (clue is None or clue.finding.weight is Weight.LAUNCHER) and not was_signalled and exit_code != 0:
        clue = reading.outlived_bug or clue
    if clue is None or (was_signalled and clue.finding.weight is Weight.LAUNCHER):
        return verdict_of_exit(exit_code, shorten(reading.last_line)), ""
    kind = clue.finding.kind
    if kind == "storage_denied" and reading.storage_worked:
        kind = "storage_transient"
    shown = clue.traceback or next((other.traceback for other in reading.clues if other.traceback), None)
    return verdict_for(kind, clue.finding.evidence), "\n".join(shown) + "\n" if shown else ""


def explain(log: str, exit_code: int | None = None) -> Verdict:
    """The verdict for any log: one rank's, or several interleaved with their launcher's."""
    return conclude(read_log_text(log), exit_code)[0]


def explain_file(path: str | os.PathLike[str], exit_code: int | None = None) -> Verdict:
    with open(path, encoding="utf-8", errors="replace") as file:
        return conclude(read_log(lines.read_lines(file)), exit_code)[0]
