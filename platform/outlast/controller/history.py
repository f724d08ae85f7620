"""What the web page draws of each job: its steps and its world size, in bounded space however long it runs.

A job has one file. The first line is a `Trace`, and each later line a report to fold into it. Recording
appends a line and keeps nothing in memory; now and then the lines are folded, and the file is replaced.
"""

import logging
from bisect import bisect_left
from contextlib import suppress
from itertools import groupby
from math import isfinite
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, TypeAdapter, ValidationError

from outlast.cluster.home import write_privately
from outlast.contract import Report

log = logging.getLogger(__name__)

MOST_BUCKETS = 1024
RECENT_STEPS = 500
MOST_SIZES = 1024
MOST_ROLLBACKS = 200
_FOLD_EVERY_BYTES = 64 * 1024


class Step(NamedTuple):
    time: float
    step: int
    loss: float | None
    """None if it was not a finite number."""
    seconds: float
    world_size: int


class Bucket(NamedTuple):
    """The reported steps from `first` to `last`. The extremes keep a spike in sight at any width."""

    first: int
    last: int
    reported: int
    not_finite: int
    loss: float | None
    lowest_loss: float | None
    highest_loss: float | None
    seconds: float
    most_seconds: float
    ended_at: float

    @classmethod
    def of(cls, step: Step) -> Self:
        time, number, loss, seconds, _ = step
        return cls(number, number, 1, int(loss is None), loss, loss, loss, seconds, seconds, time)

    def then(self, later: "Bucket") -> "Bucket":
        if self.loss is None or later.loss is None:
            known = later if self.loss is None else self
            loss, lowest, highest = known.loss, known.lowest_loss, known.highest_loss
        else:
            loss = _mean(
                self.loss, self.reported - self.not_finite, later.loss, later.reported - later.not_finite
            )
            lowest = min(self.lowest_loss or 0.0, later.lowest_loss or 0.0)
            highest = max(self.highest_loss or 0.0, later.highest_loss or 0.0)
        return Bucket(
            self.first,
            later.last,
            self.reported + later.reported,
            self.not_finite + later.not_finite,
            loss,
            lowest,
            highest,
            _mean(self.seconds, self.reported, later.seconds, later.reported),
            max(self.most_seconds, later.most_seconds),
            later.ended_at,
        )


class Size(NamedTuple):
    since: float
    workers: int


class Rollback(NamedTuple):
    time: float
    from_step: int
    to_step: int


class _Entry(NamedTuple):
    time: float
    is_first: bool
    """Of its supervisor."""
    workers: int
    steps: list[Step]


_ENTRY = TypeAdapter(_Entry)


class Trace(BaseModel):
    """Stored as JSON, so a field added later needs a default."""

    width: int = 1
    """The steps that a bucket spans. It doubles whenever there are too many buckets."""
    buckets: list[Bucket] = []
    """The steps that led to the present model. Those undone by a rollback give way to their repeats."""
    recent: list[Step] = []
    sizes: list[Size] = []
    rollbacks: list[Rollback] = []
    heard_at: float = 0.0

    def stop(self) -> None:
        """Its workers have gone without a report. The last one is the best guess of when."""
        self._resize(self.heard_at, 0)

    def _fold(self, entry: _Entry) -> None:
        if entry.is_first:
            self.stop()
        # A report whose answer was lost comes again.
        if entry.steps[-1:] != self.recent[-1:]:
            for step in entry.steps:
                self._add(step)
                self._resize(min(step.time, entry.time), step.world_size)
            del self.recent[:-RECENT_STEPS]
        self._resize(entry.time, entry.workers)
        self.heard_at = entry.time

    def _add(self, step: Step) -> None:
        if self.buckets and step.step <= self.buckets[-1].last:
            self._roll_back(step)
        self.recent.append(step)
        _append(self.buckets, Bucket.of(step), self.width)
        while len(self.buckets) > MOST_BUCKETS:
            narrow, self.buckets, self.width = self.buckets, [], 2 * self.width
            for bucket in narrow:
                _append(self.buckets, bucket, self.width)

    def _roll_back(self, redone: Step) -> None:
        buckets, recent = self.buckets, self.recent
        self.rollbacks.append(Rollback(redone.time, buckets[-1].last, redone.step - 1))
        del self.rollbacks[:-MOST_ROLLBACKS]
        del buckets[bisect_left(buckets, redone.step, key=lambda bucket: bucket.first) :]
        del recent[bisect_left(recent, redone.step, key=lambda step: step.step) :]
        if buckets and buckets[-1].last >= redone.step:
            cut = buckets.pop()
            if recent and recent[0].step <= cut.first:
                for step in recent[bisect_left(recent, cut.first, key=lambda step: step.step) :]:
                    _append(buckets, Bucket.of(step), self.width)
            else:  # It cannot be taken apart. Better a few undone steps too many than a spike too few.
                buckets.append(cut._replace(last=redone.step - 1))
        if not buckets:
            self.width = 1

    def _resize(self, time: float, workers: int) -> None:
        since, before = self.sizes[-1] if self.sizes else (time, 0)
        if workers != before:
            self.sizes.append(Size(max(since, time), workers))
            if len(self.sizes) > MOST_SIZES:
                self.sizes = _thinned(self.sizes)


def _mean(one: float, weight: int, other: float, other_weight: int) -> float:
    """Without a sum, which the losses of a diverging run would overflow."""
    share = other_weight / (weight + other_weight)
    return one * (1 - share) + other * share


def _append(buckets: list[Bucket], bucket: Bucket, width: int) -> None:
    if buckets and buckets[-1].first // width == bucket.first // width:
        buckets[-1] = buckets[-1].then(bucket)
    else:
        buckets.append(bucket)


def _thinned(sizes: list[Size]) -> list[Size]:
    """The least, the greatest and the last of each stretch of time, so that every dip still shows."""
    start = sizes[0].since
    stretch = (sizes[-1].since - start) / (MOST_SIZES // 4) or 1.0
    kept = [0]
    for _, indices in groupby(range(1, len(sizes)), lambda index: (sizes[index].since - start) // stretch):
        within = list(indices)
        by_workers = sorted(within, key=lambda index: sizes[index].workers)
        kept += sorted({by_workers[0], by_workers[-1], within[-1]})
    return [sizes[index] for index in kept]


def _finite(value: float | None) -> float | None:
    return value if value is not None and isfinite(value) else None


class History:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder

    def record(self, job_id: str, report: Report, now: float) -> None:
        steps = [
            Step(each.time, each.step, _finite(each.loss), _finite(each.step_seconds) or 0.0, each.world_size)
            for each in report.steps
        ]
        workers = 0 if report.progress.state.is_final else report.progress.world_size
        # The newline goes first, so that a line torn by a crash spoils no other.
        line = b"\n" + _ENTRY.dump_json(_Entry(now, report.sequence == 1, workers, steps))
        try:
            with self._file(job_id).open("ab") as file:
                start = file.tell()
                end = start + file.write(line)
            if start // _FOLD_EVERY_BYTES != end // _FOLD_EVERY_BYTES or report.progress.state.is_final:
                write_privately(self._file(job_id), self.read(job_id).model_dump_json())
        except OSError as error:  # A chart is not worth failing a report for.
            log.warning("The history of %s cannot be written: %s", job_id, error)

    def read(self, job_id: str) -> Trace:
        trace = Trace()
        with suppress(FileNotFoundError):
            folded, *lines = self._file(job_id).read_bytes().split(b"\n")
            with suppress(ValidationError):
                trace = Trace.model_validate_json(folded)
            for line in lines:
                with suppress(ValidationError):
                    trace._fold(_ENTRY.validate_json(line))
        return trace

    def forget(self, job_id: str) -> None:
        self._file(job_id).unlink(missing_ok=True)

    def _file(self, job_id: str) -> Path:
        return self._folder / f"{job_id}.jsonl"
