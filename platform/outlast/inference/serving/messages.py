"""What passes between a service's supervisor, a host and its replica."""

import ctypes
from dataclasses import dataclass
from typing import NamedTuple

import pydantic_core

from outlast.failures import ExceptionRecord


class Answer(NamedTuple):
    status: int
    body: bytes
    content_type: bytes = b"application/json"

    @classmethod
    def error(cls, status: int, message: str) -> "Answer":
        return cls(status, pydantic_core.to_json({"error": message}))


@dataclass(frozen=True)
class Application:
    """What Serve is asked to run. Ray's dashboard shows it, so it holds nothing of the job's `env`."""

    node: str
    host_address: str
    pip: tuple[str, ...]
    health_every_s: float
    health_patience_s: float
    """Serve's own. The host notices a stuck model sooner, unless it is async and blocks its event loop."""


@dataclass(frozen=True)
class HostSetup:
    job_id: str
    address: str
    service: str
    """The spec's `service`, as JSON."""
    env: dict[str, str]
    slice: str
    hang_s: float


class Gauge(ctypes.Structure):
    """Memory that a replica shares with its host, which can read it while the replica is stuck or dead."""

    _fields_ = (("begun", ctypes.c_int64), ("busy_since", ctypes.c_double))
    begun: int
    """The highest number among the requests that have reached the user's code."""
    busy_since: float


@dataclass(frozen=True)
class Loaded:
    seconds: float
    at_once: int
    """How many requests to send it at a time."""


@dataclass(frozen=True)
class Ended:
    """The replica's process is gone."""

    how: str
    """`died`, `frozen` or `hung`; or what raised: `loading`, `health` or `request`."""
    exception: ExceptionRecord | None
    log_tail: str
    oom_killed: bool
    begun: int
