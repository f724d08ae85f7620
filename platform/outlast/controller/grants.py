"""Which job gets which node's capacity. Pure: the same claims and nodes always give the same grants."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_SLACK = 1e-6
"""Forgives rounding in sums of fractional CPUs."""


class Amount(NamedTuple):
    cpu: float = 0.0
    gpu: float = 0.0
    memory: float = 0.0

    def plus(self, other: "Amount", times: float = 1) -> "Amount":
        return Amount(*(mine + theirs * times for mine, theirs in zip(self, other, strict=True)))

    def fits(self, need: "Amount") -> int:
        """How many of `need` this holds."""
        return max(0, min(int(have / want + _SLACK) for have, want in zip(self, need, strict=True) if want))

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


@dataclass(frozen=True)
class Claim:
    job: str
    need: Amount
    """For each worker."""
    fewest: int
    most: int
    admitted: bool = False
    granted: Mapping[str, int] = field(default_factory=dict)
    held: Mapping[str, int] = field(default_factory=dict)
    unseen: Mapping[str, int] = field(default_factory=dict)
    """Of those held, the ones so new that `Capacity.used` may not include them."""


@dataclass(frozen=True)
class Grant:
    slots: dict[str, int]
    shortfall: str
    """Why there are fewer slots than the job's minimum; empty when there are enough."""


def grant(claims: Sequence[Claim], nodes: Mapping[str, Capacity]) -> dict[str, Grant]:
    """Share `nodes` among `claims`, which come most deserving first."""
    ledger = _Ledger(claims, nodes)

    # Jobs that fell below their minimum come first. One that can be made whole from the slots of others in
    # the same plight takes them, or each would wait for the other for ever.
    stranded = [claim for claim in claims if claim.admitted and ledger.missing(claim)]
    for claim in list(stranded):
        others = [other for other in stranded if other is not claim]
        if ledger.reclaim(claim, others):
            ledger.fill(claim, claim.fewest)
            stranded.remove(claim)
    for claim in stranded:
        ledger.fill(claim, claim.fewest)

    # A job that must wait holds back what it could use from those behind it, so it is never starved.
    held_back: list[tuple[Claim, list[str]]] = []
    for claim in claims:
        if claim.admitted or ledger.room_when_empty(claim) < claim.fewest:
            continue
        if ledger.room_now(claim) >= ledger.missing(claim):
            ledger.fill(claim, claim.fewest)
        else:
            held_back.append((claim, ledger.reserve(claim, claim.fewest)))

    # Jobs ahead of a waiting one may still grow into what it held back.
    for claim, places in held_back:
        ledger.release(claim, places)
    waiting = {claim.job for claim, _ in held_back}
    for claim in claims:
        if claim.job in waiting:
            ledger.reserve(claim, claim.fewest)
        elif not ledger.missing(claim):
            ledger.fill(claim, claim.most)

    return {claim.job: Grant(dict(+ledger.slots[claim.job]), ledger.shortfall(claim)) for claim in claims}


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


class _Ledger:
    """Two accounts for each node: what is promised to nobody, and what nobody occupies.

    They differ while a job still holds workers on slots that it has lost.
    """

    def __init__(self, claims: Sequence[Claim], nodes: Mapping[str, Capacity]) -> None:
        self._nodes = nodes
        self._open = [name for name, node in nodes.items() if node.open]
        self.slots = {claim.job: _kept(claim, nodes) for claim in claims}
        outsiders = {name: node.used for name, node in nodes.items()}
        for claim in claims:
            for name in claim.held.keys() & nodes.keys():
                seen = max(0, claim.held[name] - claim.unseen.get(name, 0))
                outsiders[name] = outsiders[name].plus(claim.need, -seen)
        self._ours = {
            name: node.total.plus(Amount(*(max(0.0, part) for part in outsiders[name])), -1)
            for name, node in nodes.items()
        }
        self._unpromised, self._vacant = dict(self._ours), dict(self._ours)
        for claim in claims:
            slots = self.slots[claim.job]
            for name in (slots.keys() | claim.held.keys()) & nodes.keys():
                self._unpromised[name] = self._unpromised[name].plus(claim.need, -slots[name])
                occupied = max(slots[name], claim.held.get(name, 0))
                self._vacant[name] = self._vacant[name].plus(claim.need, -occupied)

    def missing(self, claim: Claim) -> int:
        return max(0, claim.fewest - self.slots[claim.job].total())

    def room_when_empty(self, claim: Claim) -> int:
        return sum(node.total.fits(claim.need) for node in self._nodes.values())

    def room_now(self, claim: Claim) -> int:
        return sum(
            min(self._unpromised[name].fits(claim.need), self._vacant[name].fits(claim.need))
            for name in self._open
        )

    def reserve(self, claim: Claim, target: int) -> list[str]:
        """Set aside what brings `claim` to `target` slots, or toward it. Returns the node of each."""
        places = list(self._places(claim, target - self.slots[claim.job].total()))
        for name in places:
            self._unpromised[name] = self._unpromised[name].plus(claim.need, -1)
        return places

    def release(self, claim: Claim, places: list[str]) -> None:
        for name in places:
            self._unpromised[name] = self._unpromised[name].plus(claim.need)

    def fill(self, claim: Claim, target: int) -> None:
        """Reserve, and grant the part that is vacant. The rest is granted in a later pass."""
        slots = self.slots[claim.job]
        for name in self.reserve(claim, target):
            if slots[name] < claim.held.get(name, 0):
                slots[name] += 1
            elif self._vacant[name].fits(claim.need):
                self._vacant[name] = self._vacant[name].plus(claim.need, -1)
                slots[name] += 1

    def reclaim(self, claim: Claim, others: Sequence[Claim]) -> bool:
        """Take slots from `others`, last first, if that brings the minimum of `claim` within reach."""
        room = {name: self._unpromised[name] for name in self._open}
        reach = sum(amount.fits(claim.need) for amount in room.values())
        taken = []
        for other in reversed(others):
            for name in self.slots[other.job].elements():
                if reach < self.missing(claim) and name in room and self._ours[name].fits(claim.need):
                    before, room[name] = room[name], room[name].plus(other.need)
                    reach += room[name].fits(claim.need) - before.fits(claim.need)
                    taken.append((other, name))
        if reach < self.missing(claim):
            return False
        for other, name in taken:
            self.slots[other.job][name] -= 1
            self.release(other, [name])
        return True

    def _places(self, claim: Claim, count: int) -> Iterator[str]:
        """Vacant slots first. Among those, the job's own nodes and then the roomiest, so it spans few."""
        if count <= 0:
            return
        slots = self.slots[claim.job]
        room = {name: fit for name in self._open if (fit := self._unpromised[name].fits(claim.need))}
        vacant = {name: min(fit, self._vacant[name].fits(claim.need)) for name, fit in room.items()}
        order = sorted(room, key=lambda name: (-slots[name], -vacant[name]))
        for offer in (vacant, {name: room[name] - vacant[name] for name in room}):
            for name in order:
                yield from [name] * min(count, offer[name])
                count -= min(count, offer[name])

    def shortfall(self, claim: Claim) -> str:
        if not self.missing(claim):
            return ""
        if never := why_never(claim.need, [node.total for node in self._nodes.values()]):
            return never
        needs = f"Needs {claim.fewest} worker{'s' * (claim.fewest != 1)} with {claim.need} each"
        if not self._nodes:
            return f"{needs}; the cluster has no usable node."
        if (room := self.room_when_empty(claim)) < claim.fewest:
            return f"{needs}; the whole cluster has room for {room}. Add a node, or resize the job."
        if sum(self._nodes[name].total.fits(claim.need) for name in self._open) < claim.fewest:
            return f"{needs}; waiting for nodes that are being checked or are cordoned."
        if sum(self._ours[name].fits(claim.need) for name in self._open) < claim.fewest:
            return f"{needs}; other work on the Ray cluster holds the capacity."
        return f"{needs}; other jobs hold the capacity or are ahead in the queue."


def _kept(claim: Claim, nodes: Mapping[str, Capacity]) -> Counter[str]:
    """The earlier grant, less the nodes that are gone and any excess: empty slots first, then the newest."""
    slots = Counter({name: count for name, count in claim.granted.items() if name in nodes})
    excess = slots.total() - claim.most
    for floors in (claim.held, {}):
        for name in reversed(slots):
            cut = max(0, min(excess, slots[name] - floors.get(name, 0)))
            slots[name] -= cut
            excess -= cut
    return slots
