"""The snapshots in one keeper's memory: its trainers' own, and copies held for other nodes."""

import threading
import time
from dataclasses import dataclass, field
from typing import Any

from outlast_checkpoint.catalog import session_of
from outlast_checkpoint.errors import CheckpointCorruptError
from outlast_checkpoint.memory import SharedMemory


@dataclass(eq=False)
class Part:
    """One rank's share of one snapshot. Its memory holds the shard file, byte for byte."""

    head: dict[str, Any]
    """url, snapshot, step, era, stamp, rank, world_size, size, and a digest of the tensors' table."""
    description: bytes
    memory: SharedMemory
    source: str = ""
    """The keeper that this is a copy for. Empty for a part of this keeper's own trainer."""
    in_use: bool = False
    """Its trainer is still here, or its save is still in flight."""
    checksums: list[str] = field(default_factory=list)
    hashed: threading.Event = field(default_factory=threading.Event)
    arrived: float = field(default_factory=time.monotonic)

    @property
    def snapshot(self) -> str:
        return self.head["snapshot"]

    def measured(self) -> dict[str, Any]:
        self.hashed.wait()
        return {"size": self.head["size"], "checksums": self.checksums}


class Holdings:
    """For one URL."""

    def __init__(self) -> None:
        self.session = ""
        """The latest that a trainer here has joined."""
        self._parts: list[Part] = []
        self._withheld: set[str] = set()
        self._newest = ""
        self._newest_since = 0.0
        self._lock = threading.Lock()

    def add(self, part: Part) -> None:
        with self._lock:
            self._parts = [*self._parts, part]

    def drop(self, part: Part) -> None:
        with self._lock:
            self._parts = [other for other in self._parts if other is not part]

    def withhold(self, snapshot: str) -> None:
        """Its parts do not belong together, so no restore may find them."""
        self._withheld.add(snapshot)

    def heads(self) -> list[dict[str, Any]]:
        return [part.head for part in self._parts if part.snapshot not in self._withheld]

    def own_snapshots(self) -> list[str]:
        return [part.snapshot for part in self._parts if not part.source]

    def find(self, snapshot: str, rank: int) -> Part:
        for part in self._parts:
            if (part.snapshot, part.head["rank"]) == (snapshot, rank):
                return part
        raise CheckpointCorruptError(f"rank {rank}'s part is no longer in this keeper's memory")

    def memory_for_copy(self, source: str, still_held: list[str], size: int) -> SharedMemory:
        """Copies of snapshots that their source has overwritten give way, and their memory is used again."""
        with self._lock:
            stale = [
                part for part in self._parts if part.source == source and part.snapshot not in still_held
            ]
            self._parts = [part for part in self._parts if part not in stale]
        reusable = [part.memory for part in stale if part.memory.suits(size)]
        del stale
        return reusable[0] if reusable else SharedMemory.allocate(size)

    def note_newest(self, snapshot: str, since: float) -> None:
        """`snapshot` is complete on all ranks, or has been restored."""
        with self._lock:
            if since > self._newest_since:
                self._newest, self._newest_since = snapshot, since
        self.prune()

    def prune(self) -> None:
        """Free what earlier trainers and memberships left, once something later is safe."""
        with self._lock:
            self._parts = [part for part in self._parts if self._is_needed(part)]

    def _is_needed(self, part: Part) -> bool:
        is_current = session_of(part.snapshot) == self.session if part.source else part.in_use
        return is_current or part.snapshot == self._newest or part.arrived > self._newest_since
