"""Collects the clues in a log, in one pass and with bounded memory."""

import io
import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from outlast.failures import lines
from outlast.failures.errors import APPLICATION_NOTE, INFRASTRUCTURE_NOTE
from outlast.failures.exceptions import combine, finding_of_exception
from outlast.failures.findings import Finding, Weight, finding_of_kind, finding_of_text, shorten

_MOST_WRITERS = 128
_MOST_CLUES = 256
_TRACEBACK_LINES = 200
_STEPS_THAT_PROVE_SURVIVAL = 3
"""Other ranks may print a step or two after one has died, but cannot go on without it."""
_NOTES = {INFRASTRUCTURE_NOTE: "declared_infrastructure", APPLICATION_NOTE: "declared_application"}
_WROTE_TO_BUCKET = re.compile(
    r"\b(?:saved|uploaded|wrote|written|committed)\b.{0,200}?\b(?:s3|gs|gcs|az|abfs)://"
)


@dataclass(eq=False)
class Clue:
    finding: Finding
    writer: str
    """The rank, host or pid in the line's prefix; empty without one."""
    traceback: deque[str] | None = None
    """None for a line outside any traceback."""
    steps_since: int = 0


@dataclass
class _Writer:
    """Where one process's output stands."""

    name: str
    traceback: deque[str] | None = None
    """The traceback being printed, until its exception's line."""
    margin: int = 0
    """The width of a logger's prefix, if every line of that traceback has one."""
    raised_in: str = ""
    source_follows: bool = False
    heaviest: Weight | None = Weight.DECLARED
    """The most that its exception may weigh; None if Python says that it was ignored."""
    last: Clue | None = None
    lines_since_last: int = 0
    relation: str = ""
    """How `last` led to the traceback that follows, if it did."""
    counters: list[tuple[str, str]] | None = None


class LogReading:
    def __init__(self, log: Iterable[str]) -> None:
        self.clues: list[Clue] = []
        """In order, without those that the job is seen to have outlived."""
        self.outlived_error: Clue | None = None
        """The last application traceback that steps followed. They may be another rank's, flushed late."""
        self.retried: Finding | None = None
        """The outage that the job has been retrying since its last step."""
        self.last_line = ""
        self.wrote_to_bucket = False
        self._writers: dict[str, _Writer] = {}
        self._in_list_of_echoes = False
        for line in log:
            name, text = lines.split_writer(line)
            if text:
                writer = self._writer(name)
                writer.lines_since_last += 1
                if not self._read_traceback(writer, text):
                    self._read_message(writer, text)
                self.last_line = text

    @classmethod
    def of_text(cls, log: str) -> Self:
        return cls(lines.read_lines(io.StringIO(log, newline=None)))

    def _writer(self, name: str) -> _Writer:
        if name not in self._writers:
            if len(self._writers) >= _MOST_WRITERS:
                del self._writers[next(iter(self._writers))]
            self._writers[name] = _Writer(name)
        return self._writers[name]

    def _read_traceback(self, writer: _Writer, text: str) -> bool:
        """Takes the line if it is part of a Python traceback."""
        source_follows, writer.source_follows = writer.source_follows, False
        if start := lines.TRACEBACK_START.search(text):
            self._open_traceback(writer).append(text[start.start() :])
            writer.margin = start.start()
            writer.heaviest = None if lines.NOT_FATAL.search(text) else writer.heaviest
            return True
        if "he above exception" in text and (link := lines.CHAINED.search(text)):
            if writer.last and writer.last.traceback:
                writer.relation = link[1] or "context"
                writer.last.traceback.extend(["", text[link.start() :], ""])
            return True
        if writer.traceback and writer.margin:
            is_first_frame = lines.TRACEBACK_START.match(writer.traceback[-1])
            if is_first_frame and (lines.FRAME.match(text) or not lines.FRAME.match(text, writer.margin)):
                writer.margin = 0  # It was only glued to the end of a progress bar.
            text = text[writer.margin :]

        if frame := lines.FRAME.match(text):
            writer.raised_in, writer.source_follows = frame[1], True
            (writer.traceback or self._open_traceback(writer)).append(text)
        elif kind := _NOTES.get(text.lstrip()):
            if writer.last:
                writer.last.finding = finding_of_kind(kind, writer.last.finding.evidence)
        elif writer.traceback is None:
            return False
        elif exception := lines.exception_ending_traceback(text):
            writer.traceback.append(text)
            self._end_traceback(writer, _finding_of(exception, writer.raised_in))
        elif text[:1].isspace() or (source_follows and not writer.traceback[-1][0].isspace()):
            writer.traceback.append(text)
        elif re.match(r"[A-Z][a-z]+: \D", text) and not finding_of_text(text, text):
            # Either an exception with a one-word name or another process cutting in, so it weighs little.
            writer.traceback.append(text)
            self._end_traceback(writer, Finding("exception", shorten(text), Weight.WRAPPER))
        else:
            return False
        return True

    def _open_traceback(self, writer: _Writer) -> deque[str]:
        earlier = writer.last.traceback if writer.relation and writer.last else None
        writer.traceback, writer.margin = earlier or deque(maxlen=_TRACEBACK_LINES), 0
        return writer.traceback

    def _end_traceback(self, writer: _Writer, finding: Finding) -> None:
        if writer.relation and writer.last:
            self._forget(writer.last)
            finding = combine(finding, writer.last.finding, writer.relation)
        writer.last, writer.lines_since_last = Clue(finding, writer.name, writer.traceback), 0
        if writer.heaviest is not None:
            if Weight.HARDWARE > finding.weight > writer.heaviest:
                writer.last.finding = replace(finding, weight=writer.heaviest, is_bug=False)
            self._add(writer.last)
        writer.traceback, writer.relation, writer.raised_in, writer.heaviest = None, "", "", Weight.DECLARED

    def _read_message(self, writer: _Writer, text: str) -> None:
        if self._read_heading(writer, text) or lines.CODE.match(text):
            return
        lowered = text.lower()
        exception = lines.find_exception(text)
        if exception and not text[: exception.start()].strip():
            self._end_traceback(writer, _finding_of(exception, writer.raised_in))
            return
        finding = _finding_of(exception, "") if exception else finding_of_text(text, text)
        if finding is None:
            self.wrote_to_bucket |= "://" in text and bool(_WROTE_TO_BUCKET.search(lowered))
            if counters := lines.counters_in(lowered):
                self._note_counters(writer, counters)
        if (finding or writer.lines_since_last == 1) and lines.CARRIES_ON.search(lowered):
            self._note_survival(writer, finding)
        elif finding and (weighed := _weigh_message(finding, text)):
            self._add(Clue(weighed, writer.name))

    def _read_heading(self, writer: _Writer, text: str) -> bool:
        """Takes a line that says what follows it, or one that such a line has said to pass over."""
        if text.startswith(("Other failures:", "Failures:", "Root Cause", "=====")):
            # torchrun lists the ranks that it ended itself before the one that failed.
            self._in_list_of_echoes = text.endswith("ailures:")
        elif "Exception ignored" in text or text.startswith("--- Logging error"):
            writer.heaviest = None
        elif text.startswith("Exception in thread"):
            writer.heaviest = Weight.SYMPTOM  # The process goes on without the thread.
        else:
            return self._in_list_of_echoes and text.lstrip().startswith(("exitcode ", "traceback "))
        return True

    def _note_survival(self, writer: _Writer, finding: Finding | None) -> None:
        if writer.last and writer.lines_since_last == 1 and writer.last.finding.weight < Weight.HARDWARE:
            finding = finding or writer.last.finding
            self._outlive(writer.last)
        if finding and finding.is_infrastructure:
            self.retried = finding

    def _note_counters(self, writer: _Writer, counters: list[tuple[str, str]]) -> None:
        # A progress bar is drawn once more as its process ends.
        is_only_a_bar = writer.counters is None and any(bar for _, bar in counters)
        is_new = counters != writer.counters and not is_only_a_bar
        writer.counters = counters
        if not is_new:
            return
        self.retried = None
        for clue in list(self.clues):
            clue.steps_since += 1
            went_on_itself = clue.writer in (writer.name, "") and clue.finding.kind != "preempted"
            if went_on_itself or clue.steps_since >= _STEPS_THAT_PROVE_SURVIVAL:
                self._outlive(clue)

    def _outlive(self, clue: Clue) -> None:
        self._forget(clue)
        if clue.traceback and clue.finding.is_application:
            self.outlived_error = clue

    def _forget(self, clue: Clue) -> None:
        if clue in self.clues:
            self.clues.remove(clue)

    def _add(self, clue: Clue) -> None:
        self.clues.append(clue)
        if len(self.clues) > _MOST_CLUES:
            firsts = {
                (c.finding.kind, c.finding.weight, c.traceback is None): c for c in reversed(self.clues)
            }
            kept = {clue, *firsts.values()}
            self.clues = [c for c in self.clues if c in kept]


def _finding_of(exception: re.Match[str], raised_in: str) -> Finding:
    name, message = exception[2] or exception[1], exception[3] or ""
    return finding_of_exception(
        {"types": [name], "message": message, "errno": None, "raised_in": raised_in, "relation": ""}
    )


def _weigh_message(finding: Finding, text: str) -> Finding | None:
    """A line outside a traceback is something that its process lived to print."""
    if lines.ASIDE.search(text[:120]):
        if finding.weight is Weight.HARDWARE or finding.kind in ("preempted", "node_lost"):
            return replace(finding, weight=min(finding.weight, Weight.HINT))
        return finding if finding.weight < Weight.HINT or finding.kind in ("host_oom", "time_limit") else None
    if finding.is_bug or finding.kind == "exception":
        return replace(finding, weight=min(finding.weight, Weight.SYMPTOM), is_bug=False)
    return finding
