"""What nodes offer, what jobs claim, and what they are granted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from outlast.inference.mig.inventory import Berth, Inventory

SLACK = 1e-6
"""Forgives rounding in sums of fractional CPUs."""
DOMAIN_LABELS = ("outlast/nvlink-domain", "outlast/rack")
"""The Ray node labels by which a job is kept together, the tightest first."""


class Amount(NamedTuple):
    cpu: float = 0.0
    gpu: float = 0.0
    memory: float = 0.0

    def plus(self, other: "Amount", times: float = 1) -> "Amount":
        return Amount(*(mine + theirs * times for mine, theirs in zip(self, other, strict=True)))

    def fits(self, need: "Amount") -> int:
        """How many of `need` this holds."""
        return max(0, min(int(have / want + SLACK) for have, want in zip(self, need, strict=True) if want))

    def __str__(self) -> str:
        parts = [f"{self.cpu:g} CPU{'s' * (self.cpu != 1)}"]
        if self.gpu:
            parts.append(f"{self.gpu:g} GPU{'s' * (self.gpu != 1)}")
        if self.memory:
            parts.append(f"{self.memory / 2**30:.3g} GiB")
        return " and ".join(parts)


@dataclass(frozen=True)
class Capacity:
    """A node on which workers may stay."""

    total: Amount
    used: Amount = field(default_factory=Amount)
    """By anyone, as Ray last saw it."""
    open: bool = True
    """False while it may keep its workers but take no more."""
    cordoned: bool = False
    """It is closed for long, so no job should hold up the queue by waiting for it."""
    labels: Mapping[str, str] = field(default_factory=dict)
    inventory: Inventory | None = None
    """Its GPUs and their slices, once they have been read."""


@dataclass(slots=True)
class Claim:
    job: str
    need: Amount
    """For each worker."""
    fewest: int
    most: int
    admitted: bool = False
    granted: Mapping[str, int] = field(default_factory=dict)
    """The oldest first."""
    held: Mapping[str, int] = field(default_factory=dict)
    unseen: Mapping[str, int] = field(default_factory=dict)
    """Of those held, the ones so new that `Capacity.used` may not include them."""
    priority: int = 0
    together: int = 1
    """Workers that belong on one node, where they fit."""
    apart: bool = False
    """Its workers stand in for each other, and so belong on different nodes."""
    ceiling: Mapping[str, int] | None = None
    """The most workers that it can have on each node, if only some nodes will do."""


@dataclass(slots=True)
class Grant:
    slots: dict[str, int]
    shortfall: str = ""
    """Why there are fewer slots than the job's minimum; empty when there are enough."""
    is_out_of_reach: bool = False
    """The minimum would not fit even if no other job ran."""
    yielded_to: str = ""
    """The job for which slots have been taken from this one, in this pass."""
    berths: Sequence[Berth] = ()
    slices: dict[str, list[str]] = field(default_factory=dict)
    """By node, the UUIDs of those berths that have been made."""


def why_never(need: Amount, totals: Sequence[Amount]) -> str:
    """Why no node of these sizes can hold one worker, or nothing if one can."""
    if not totals or any(total.fits(need) for total in totals):
        return ""
    largest = max(totals, key=lambda total: (total.gpu if need.gpu else 0, total.cpu, total.memory))
    has = str(largest._replace(memory=largest.memory if need.memory else 0))
    if need.gpu and not largest.gpu:
        has += " and no GPU"
    return (
        f"No node can ever fit this job: each worker needs {need}, and the largest node has {has}. "
        "Lower `resources` in the spec, or add a larger node."
    )
