"""What is kept about a machine, whatever becomes of its raylet. It is stored: new fields need defaults."""

from typing import Literal

from pydantic import BaseModel

from outlast.health.records import GROUP_CHECK, Check, Cursor, Preflight, Remedy, Signal, Status
from outlast.records import Event

_EVENTS = 100
_FIGURES = 10
_RAYLETS = 64


class Incident(BaseModel):
    """A fault, from when it is seen until the node passes preflight."""

    signal: Signal
    needs: Remedy
    """The signal's remedy, or a higher one if it is a repeat."""
    last_seen: float
    admitted: bool = True
    """False if the node was not in service, so that keeping it out takes nothing from the fleet."""
    rung: Remedy = Remedy.RECORD
    """RECORD for as long as the node may not be taken out."""
    rung_at: float
    repair: Literal["running", "done", "failed"] | None = None
    repaired_at: float = 0.0
    failed_tests: int = 0
    """On this rung."""


class Sighting(BaseModel):
    time: float
    name: str
    device: str = ""
    episode: str = ""
    reached: Remedy | None = None
    """For an incident that is over, the highest rung that it needed or climbed to."""


class NodeRecord(BaseModel):
    identity: str
    address: str = ""
    hold: Literal["cordon", "drain"] | None = None
    """An operator's. Only `release` lifts it."""
    hold_reason: str = ""
    incident: Incident | None = None
    cordoned_at: float | None = None
    """When a fault last took it out of service."""
    sightings: list[Sighting] = []
    events: list[Event] = []
    cursor: Cursor = Cursor()
    suspected_at: float | None = None
    """Set while something implicates it and no full check has followed."""
    result: Preflight | None = None
    checked_at: float = 0.0
    """Of the last check of any depth."""
    passed_at: float = 0.0
    """Of the last full one that passed."""
    last_pass: Preflight | None = None
    raylets: list[str] = []
    """The Ray nodes on this machine that have had their first check."""
    history: dict[str, list[float]] = {}
    """Figures of checks that passed, oldest first."""
    history_of: str = ""
    """The hardware that they were measured on."""
    passed_across_nodes_at: float = 0.0
    note: str = ""
    """What tests across nodes found that is no ground for taking it out."""

    def log(self, now: float, type: str, message: str) -> None:
        self.events = [*self.events[1 - _EVENTS :], Event(time=now, type=type, message=message)]

    def has_met(self, raylet: str) -> None:
        if raylet not in self.raylets:
            self.raylets = [*self.raylets[1 - _RAYLETS :], raylet]

    def note_test_across_nodes(self, checks: list[Check], now: float) -> None:
        for check in checks:
            if check.name == GROUP_CHECK and check.status is not Status.SKIPPED:
                self.note = check.message if check.status is Status.WARN else ""
                if check.status is Status.PASS:
                    self.passed_across_nodes_at = now

    def history_for(self, hardware: str) -> dict[str, list[float]]:
        """A GPU that vanishes changes the hardware's name, so their count is kept across names."""
        same = hardware == self.history_of
        return {name: values for name, values in self.history.items() if same or name == "gpu_count"}

    def learn(self, result: Preflight) -> None:
        self.history, self.history_of = self.history_for(result.hardware), result.hardware
        for check in result.checks:
            for name, figure in check.figures.items() if check.status is not Status.FAIL else ():
                self.history[name] = [*self.history.get(name, [])[1 - _FIGURES :], figure.value]
