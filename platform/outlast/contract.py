"""What a supervisor and the controller say to each other.

The supervisor is the Ray job `python -m outlast.supervisor JOB EPOCH`. It calls the controller, never the
reverse, so training goes on while the controller is away. A call from an old epoch is answered with 409.

    GET  /internal/jobs/{job}/{epoch}/assignment   -> Assignment
    GET  /internal/jobs/{job}/{epoch}/code         -> the zip archive
    POST /internal/jobs/{job}/{epoch}/report       Report -> Directive
"""

from typing import Literal

from pydantic import BaseModel

from outlast.records import Event, Progress
from outlast.spec import JobSpec

ADDRESS_VARIABLE = "OUTLAST_CONTROLLER_ADDRESS"
TOKEN_VARIABLE = "OUTLAST_SUPERVISOR_TOKEN"
RAY_ADDRESS_VARIABLE = "OUTLAST_RAY_ADDRESS"
"""Ray's own job runner guesses the address, and guesses wrong on a machine with two clusters."""
RAY_NAMESPACE = "outlast"

Rest = Literal["backoff", "capacity"]
"""Why a job has no use for the slots that it has: it waits out a backoff, or they are too few."""


def agent_name(node: str) -> str:
    return f"outlast-agent-{node}"


class NodeFinding(BaseModel):
    """Something that went wrong on a node."""

    node: str
    kind: str
    """A kind of `outlast.failures.verdicts`, or "straggler"."""
    evidence: str


class Directive(BaseModel):
    """What the controller wants of a job now."""

    slots: dict[str, int] = {}
    """Workers granted on each Ray node, spares included. The supervisor converges on it at a safe moment."""
    slices: dict[str, list[str]] = {}
    """For a job on MIG slices: the UUID for each slot, by node. A worker on any other must leave."""
    min_workers: int
    max_workers: int
    """The spec's range, or the size set by `platform resize`."""
    shortfall: str = ""
    """Why fewer than `min_workers` are granted, when that is so."""
    lost_nodes: list[str] = []
    """Nodes once granted to this job that are known to be gone."""
    node_faults: dict[str, NodeFinding] = {}
    """Fatal hardware signals on this job's nodes, by node. They outrank the text of a log."""
    preempt: bool = False
    """All slots have been taken on purpose, so none is worth waiting for. Store the state, and leave them."""
    cancel: bool = False


class Assignment(BaseModel):
    job_id: str
    spec: JobSpec
    gpus_per_worker: int
    """`resources.gpu`, with `auto` settled."""
    uses_slices: bool = False
    """Each worker has one MIG slice, and no whole GPU."""
    checkpoint_path: str
    """This run's own folder, as an absolute path or a URL."""
    resume_from: str | None
    """Another run's folder to start from while this run has no checkpoint of its own."""
    progress: Progress
    """Where earlier supervisors left the job. `time_spent` is complete up to this reply."""
    directive: Directive
    token_digests: list[str] = []
    """For a service: the SHA-256 of each token that may call it."""


class LogLines(BaseModel):
    rank: int | None
    """None for a trainer that has no rank yet."""
    lines: list[str]
    traceback: bool = False
    """An uncaught exception's. `platform logs` shows it; the live view leaves it to the last screen."""


class StepRecord(BaseModel):
    time: float
    step: int
    """Steps completed."""
    loss: float | None
    """None when it is not finite."""
    step_seconds: float
    world_size: int


class Report(BaseModel):
    sequence: int
    """Counts from 1 in each epoch. A report sent again after a lost reply is applied once."""
    progress: Progress
    """A final state is reported only after every process of the job has ended."""
    events: list[Event] = []
    logs: list[LogLines] = []
    steps: list[StepRecord] = []
    """Since the last report. A loop that takes more than about four steps a second is sampled."""
    rest: Rest | None = None
    held: dict[str, int] = {}
    """Workers that exist on each node. Capacity taken from a job is free once it is gone from here."""
    held_slices: list[str] = []
    """The UUIDs of those workers' slices, which stay the job's until they are gone from here."""
    silent_nodes: list[str] = []
    """Nodes on which this job has lost contact with a worker since the last report."""
    findings: list[NodeFinding] = []
    """Failures that name a node and are not the script's own, and stragglers, since the last report."""
    useful_workers: int | None = None
    """The most workers that the job can use, when its script sets a limit."""
