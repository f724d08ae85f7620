"""What checkpoints are called, which is the newest, and which may go. Nothing here touches storage."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

Era = tuple[int, int, int]
"""The writers' generation, then how often they have gone back. A later era wins whatever its steps."""
FIRST_ERA: Era = (0, 0, 0)

OUR_FILES = re.compile(r"manifest\.json(\.partial)?|rank-\d{5,}\.safetensors")
_FOLDER = re.compile(r"step-(\d+)-g(\d+)\.(\d+)\.(\d+)-(\d{8}T\d{6}\.\d{6}Z)-([0-9a-f]{12}\.\d+)")


@dataclass(frozen=True)
class Checkpoint:
    step: int
    era: Era
    stamp: str
    """When it was saved, in UTC."""
    snapshot: str
    """The writers' session and the number of the save: the same in memory and in storage."""
    url: str = ""
    """Its own folder, once it is in storage."""
    size: int = 0
    abandoned: bool = False
    """Training went back to before this step and has saved since."""

    @classmethod
    def parse(cls, folder: str) -> "Checkpoint | None":
        if not (match := _FOLDER.fullmatch(folder)):
            return None
        step, epoch, counter, branch = map(int, match.groups()[:4])
        checkpoint = cls(step, (epoch, counter, branch), match[5], match[6])
        return checkpoint if checkpoint.folder == folder else None

    @classmethod
    def of_head(cls, head: Mapping[str, Any], era: Sequence[int]) -> "Checkpoint":
        """From what a keeper knows of a snapshot."""
        return cls(head["step"], (era[0], era[1], era[2]), head["stamp"], head["snapshot"])

    @property
    def folder(self) -> str:
        return f"step-{self.step:08d}-g{'.'.join(map(str, self.era))}-{self.stamp}-{self.snapshot}"

    @property
    def created(self) -> datetime:
        return datetime.fromisoformat(self.stamp)

    @property
    def order(self) -> tuple[Era, int, str, str]:
        return self.era, self.step, self.stamp, self.snapshot


def stamp_now() -> str:
    return datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")


def session_of(snapshot: str) -> str:
    return snapshot.partition(".")[0]


def latest_era(checkpoints: Iterable[Checkpoint]) -> Era:
    return max((checkpoint.era for checkpoint in checkpoints), default=FIRST_ERA)


def newest_first(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    """The order in which a restore tries them: the history that led to the newest, then the abandoned."""
    history: list[Checkpoint] = []
    abandoned = []
    for checkpoint in sorted(checkpoints, key=lambda checkpoint: checkpoint.order, reverse=True):
        if history and checkpoint.step >= history[-1].step:
            abandoned.append(replace(checkpoint, abandoned=True))
        else:
            history.append(checkpoint)
    return history + abandoned


def expired(committed: Iterable[Checkpoint], saved: Checkpoint, keep: int | None) -> list[Checkpoint]:
    """What may go now that `saved` is committed. A writer has no say over anything newer than its own."""
    older = newest_first([saved, *(other for other in committed if other.order < saved.order)])[1:]
    replaced = [other for other in older if other.step == saved.step]
    rest = [other for other in older if other.step != saved.step]
    return replaced + ([] if keep is None else rest[keep - 1 :])


def debris(uncommitted: Iterable[Checkpoint], saved: Checkpoint, session_began: str) -> list[Checkpoint]:
    """Folders of saves that failed. One begun by another writer since this one started may be in progress."""
    return [
        other
        for other in uncommitted
        if other.order < saved.order
        and (other.stamp < session_began or session_of(other.snapshot) == session_of(saved.snapshot))
    ]
