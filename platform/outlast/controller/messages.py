"""What the controller's public API takes and gives."""

from enum import StrEnum

from pydantic import BaseModel, ConfigDict, Field

from outlast.health.records import Check, Figure
from outlast.records import Event, Progress


class JobStatus(Progress):
    id: str
    name: str
    is_service: bool = False
    step: int = 0
    """Steps completed. For a script that reports none it stays 0, and `total_steps` is None."""
    goodput: float
    """The share of the job's life that was productive, from 0 to 1."""
    checkpoint_path: str
    min_workers: int
    max_workers: int
    spares: int
    cpus_per_worker: float
    priority: int
    queue_position: int | None = None
    """From 1, while it waits for its turn."""
    submitted_at: float
    started_at: float | None
    finished_at: float | None
    notices: list[str]
    """What the submitter should know, such as that earlier runs left checkpoints."""


class LogLine(BaseModel):
    rank: int | None
    text: str
    traceback: bool = False
    """Part of an uncaught exception's traceback."""

    def __str__(self) -> str:
        return f"[{'new' if self.rank is None else self.rank}] {self.text}"


class Update(BaseModel):
    """A job's status, and the events and log lines after the offsets that were asked for."""

    status: JobStatus
    events: list[Event] = []
    logs: list[LogLine] = []
    event_offset: int | None = None
    log_offset: int | None = None
    more: bool = False
    """More can be had at once from the offsets above."""


class NodeState(StrEnum):
    CHECKING = "CHECKING"
    HEALTHY = "HEALTHY"
    CORDONED = "CORDONED"
    DRAINING = "DRAINING"
    QUARANTINED = "QUARANTINED"
    LOST = "LOST"


class NodeStatus(BaseModel):
    id: str
    name: str
    address: str
    state: NodeState
    reason: str
    pid: int | None
    """The raylet's."""
    cpus: float
    cpus_in_use: float
    """By anyone, in Ray's account."""
    gpus: float
    workers: int
    """Slots granted to jobs."""
    identity: str
    """Of the machine. Its health record is kept under this, across raylets."""
    leaving: bool
    """Ray is taking it out of the cluster."""


class NodeReport(NodeStatus):
    model_config = ConfigDict(defer_build=True)  # Most commands never need it.

    checking: bool = False
    """A preflight that was asked for has not ended."""
    checked_at: float | None = None
    checks: list[Check] = []
    figures: dict[str, Figure] = {}
    """Of the last full preflight that passed, and of any check since."""
    audit: list[Check] = []
    hardware: str = ""
    software: dict[str, str] = {}
    events: list[Event] = []


class Hold(BaseModel):
    reason: str = Field("", max_length=500)


class ClusterStatus(BaseModel):
    controller_pid: int
    ray_address: str | None
    ray_dashboard: str | None
    """None until the controller has reached Ray and Ray can take jobs."""


class ScheduleStatus(BaseModel):
    name: str
    cron: str
    timezone: str
    overlap: str
    missed: str
    paused: bool
    next_at: float | None
    last_run: str | None
    """A job's id."""
    last_run_at: float | None
    note: str
    """Such as why the last firing was skipped."""
    submitted_at: float
    min_workers: int
    max_workers: int
    spares: int
    cpus_per_worker: float


class SpecWithCode(BaseModel):
    spec: dict[str, object]
    """An `outlast.JobSpec`, as JSON."""
    code: str = Field(pattern="^[0-9a-f]{64}$")
    """The SHA-256 of an archive already sent to `/api/code`."""


class Submission(SpecWithCode):
    request_id: str = Field(min_length=1, max_length=200)
    """Requests with the same id make one job."""


class Retry(BaseModel):
    request_id: str = Field(min_length=1, max_length=200)


class Resize(BaseModel):
    workers: int = Field(ge=1, le=100_000)
