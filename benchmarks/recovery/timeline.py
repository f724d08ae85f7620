"""The log of completed steps, and what a fault cost according to it."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

RANKS = 3
LONG_SILENCE_SECONDS = 15.0
T = TypeVar("T")


class Entry(NamedTuple):
    time: float
    step: int
    rank: int
    world_size: int
    pid: int


def furthest_step(entries: Sequence[Entry], until: float) -> int:
    return max((entry.step for entry in entries if entry.time <= until), default=0)


def first_beyond(entries: Sequence[Entry], fault: float, world_size: int | None = None) -> Entry | None:
    """The first step, at that world size if one is given, beyond the furthest reached before the fault."""
    furthest = furthest_step(entries, fault)
    later = (entry for entry in entries if entry.step > furthest and world_size in (None, entry.world_size))
    return min(later, default=None)


def time_lost(entries: Sequence[Entry], fault: float, end: Entry, step_seconds: float) -> float:
    """How much earlier an undisturbed run would have reached `end`.

    Fewer ranks on the same few cores can take shorter steps. That earns no credit, or it would hide a stall.
    """
    furthest = furthest_step(entries, fault)
    firsts = [min(entry for entry in entries if entry.step == step) for step in range(furthest, end.step + 1)]
    gaps = defaultdict(list)
    for earlier, later in pairwise(firsts):
        gaps[later.world_size].append(later.time - earlier.time)
    return sum(sum(each) - len(each) * min(step_seconds, statistics.median(each)) for each in gaps.values())


def steady_steps(entries: Sequence[Entry], count: int) -> list[list[Entry]] | None:
    """The last `count` steps, if the same full set of processes has just completed them all."""
    tail = entries[-count * RANKS :]
    if len(tail) < count * RANKS or len({entry.pid for entry in tail}) != RANKS:
        return None
    steps = [[entry for entry in tail if entry.step == tail[0].step + offset] for offset in range(count)]
    is_steady = all(len(step) == RANKS for step in steps) and all(each.world_size == RANKS for each in tail)
    return steps if is_steady else None


def mean_step_seconds(steps: Sequence[Sequence[Entry]]) -> float:
    """A mean, so that an occasional stall counts."""
    ends = [statistics.median(entry.time for entry in step) for step in steps]
    return (ends[-1] - ends[0]) / (len(ends) - 1)


class StepLog:
    def __init__(self, folder: Path, check_job: Callable[[], None]) -> None:
        """`check_job` raises if the job has ended. It is called only in a long silence, as it takes time."""
        self._check_job = check_job
        self._path = folder / "steps"
        self._path.touch()
        self._offset = 0
        self.entries: list[Entry] = []

    def wait_for(self, find: Callable[[list[Entry]], T | None], timeout: float, poll: float = 0.05) -> T:
        deadline = time.monotonic() + timeout
        heard, seen = time.monotonic(), self._offset
        while (found := find(self._read())) is None:
            if self._offset != seen or time.monotonic() > heard + LONG_SILENCE_SECONDS:
                if self._offset == seen:
                    self._check_job()
                heard, seen = time.monotonic(), self._offset
            if time.monotonic() > deadline:
                raise TimeoutError(f"nothing after {timeout:g} s")
            time.sleep(poll)
        return found

    def _read(self) -> list[Entry]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            *lines, _unfinished = file.read().split(b"\n")
        for line in lines:
            self._offset += len(line) + 1
            seconds, *counts = line.split()
            self.entries.append(Entry(float(seconds), *map(int, counts)))
        return self.entries
