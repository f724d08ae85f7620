"""What `outlast.parallel.Collectives` tells a trainer's pulse. torch's flight recorder sees none of it."""

import time
from dataclasses import dataclass, field

from outlast.trainer.messages import Wait


@dataclass
class NamedWaits:
    submitted: int = 0
    waiting: dict[int, tuple[str, float]] = field(default_factory=dict)
    """For each thread, what it waits for and since when."""
    watched: bool = False
    """A supervisor judges this process's hangs."""
    preempted: bool = False
    """It has had SIGTERM, so that leaving a block early is no bug."""

    def oldest(self) -> Wait | None:
        if not (waits := list(self.waiting.values())):
            return None
        operation, since = min(waits, key=lambda wait: wait[1])
        # In no group, because ranks that wait for different names are not therefore deadlocked.
        return Wait("", 0, operation, time.monotonic() - since)


named_waits = NamedWaits()
