"""What a worker is given, and what it tells the supervisor besides its trainer's own messages."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from outlast.failures import ExceptionRecord
from outlast.trainer.messages import Pulse, Stepped

HEARTBEAT_S = 0.5
"""A worker answers at least this often, and at once when it has news that cannot wait."""
LEASE_S = 30.0
"""A worker that has not been asked for this long ends, with its trainer."""


@dataclass(frozen=True)
class Setup:
    job_id: str
    argv: list[str]
    env: dict[str, str]
    keeper_token: str


@dataclass(frozen=True)
class Facts:
    host: str
    gpus: list[str]
    keeper: str
    workdir: str
    cold_reason: str = ""


@dataclass(frozen=True)
class Spawned:
    pid: int


@dataclass(frozen=True)
class Output:
    lines: list[str]


@dataclass(frozen=True)
class Exited:
    exit_code: int | None
    """None when it has raised and is still ending. Another of these follows."""
    exception: ExceptionRecord | None = None
    log_tail: str = ""
    oom_killed: bool = False


@dataclass(frozen=True)
class Frozen:
    seconds: float


@dataclass(frozen=True)
class KeeperNews:
    type: str
    step: int | None
    message: str


@dataclass(frozen=True)
class Trouble:
    """The slot cannot be used any more."""

    kind: str
    evidence: str
    seconds: float = 0.0


Item = tuple[float, int | None, Any]
"""The news's age in seconds, the trainer that it concerns, and the news."""


class Outbox:
    def __init__(self) -> None:
        self._items: list[Item] = []
        self._urgent = asyncio.Event()
        self.collected_at = time.monotonic()
        self.output_bytes = 0

    def put(self, trainer: int | None, news: Any) -> None:
        self._items.append((time.monotonic(), trainer, news))
        if not isinstance(news, Output | Pulse | Stepped):
            self.hurry()

    def hurry(self) -> None:
        self._urgent.set()

    async def collect(self) -> list[Item]:
        self.collected_at = time.monotonic()
        timer = asyncio.get_running_loop().call_later(HEARTBEAT_S, self.hurry)
        await self._urgent.wait()
        timer.cancel()
        self._urgent.clear()
        items, self._items, self.output_bytes = self._items, [], 0
        now = time.monotonic()
        # Ages rather than times, because the supervisor is on another clock.
        return [(now - at, trainer, news) for at, trainer, news in items]
