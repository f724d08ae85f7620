"""What `platform chaos` found."""

from typing import Literal

from pydantic import BaseModel

from outlast.records import Failure, JobState

Match = Literal["identical", "within rounding", "different", "unknown"]


class Strike(BaseModel):
    """A fault that was seen to take effect."""

    kind: str
    description: str
    step: int | None
    """Where the job was, if that is known."""
    cost_seconds: float | None = None
    """Training time lost. None if the job never got going again."""
    steps_redone: int | None = None


class Comparison(BaseModel):
    match: Match
    detail: str
    distance: float | None = None
    """The norm of the difference over the norm of the undisturbed state, in the part that decided."""


class Run(BaseModel):
    id: str
    state: JobState
    seconds: float
    """From the first step to the end."""
    steps: int | None
    goodput: float | None = None
    """The share of `seconds` that no fault cost."""
    faults: list[Strike] = []
    final_state: Comparison | None = None
    failure: Failure | None = None


class Finding(BaseModel):
    kind: Literal[
        "fails_undisturbed",
        "fails_under_faults",
        "stalls",
        "restarts_from_zero",
        "scheduler_not_restored",
        "depends_on_world_size",
        "state_differs",
        "not_comparable",
        "too_short",
    ]
    message: str


class Report(BaseModel):
    name: str
    seed: int
    workers: int
    passed: bool = False
    matches: bool | None = None
    """Whether every disturbed run ended in the undisturbed state. None if that could not be told."""
    goodput: float | None = None
    faults: list[Strike] = []
    """Those of all the runs."""
    findings: list[Finding] = []
    skipped: dict[str, str] = {}
    """Kinds of fault that never struck, and why."""
    notices: list[str] = []
    undisturbed: Run | None = None
    runs: list[Run] = []
    folder: str | None = None
    """With `--keep`."""
