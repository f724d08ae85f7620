"""The accounts of one scheduling pass: what each job has, and what is left on each node."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from outlast.controller.capacity import SLACK, Amount, Capacity, Claim
from outlast.controller.placement import Counts, Topology

Room = NDArray[np.float64]
"""A row for each resource, and a column for each node."""
Jobs = NDArray[np.bool_]
"""A choice among the claims, which are known here by their index."""
_NO_CEILING = 1 << 40


class Ledger:
    """A job's slots up to its minimum, at first the oldest, are its core. The others are its extra."""

    def __init__(
        self, claims: Sequence[Claim], nodes: Mapping[str, Capacity], released: Mapping[str, Amount]
    ) -> None:
        self.claims, self._names = claims, list(nodes)
        self._index = {name: index for index, name in enumerate(nodes)}
        self._topology = Topology(list(nodes.values()))
        self.slots = [_kept(claim, nodes) if claim.granted else {} for claim in claims]
        self.size = np.array([sum(slots.values()) for slots in self.slots], np.int64)
        self.fewest = np.array([claim.fewest for claim in claims], np.int64)
        self.yielded_to: dict[int, int] = {}
        self._needs = _columns([claim.need for claim in claims])
        self.open = np.array([node.open for node in nodes.values()], bool)
        self._unlimited = self.open * _NO_CEILING
        self.total = _columns([node.total for node in nodes.values()])

        # An entry is one job's presence on one node. Only the slots of earlier passes can be taken away.
        self._entries: list[range] = []
        rows: list[tuple[int, int, int, int, int, int]] = []
        for job, (claim, slots) in enumerate(zip(claims, self.slots, strict=True)):
            first, wanted = len(rows), claim.fewest
            for name in {**slots, **claim.held}:
                if name in nodes:
                    granted, held = slots.get(name, 0), claim.held.get(name, 0)
                    core = min(wanted, granted)
                    wanted -= core
                    seen = max(0, held - claim.unseen.get(name, 0))
                    rows.append((job, self._index[name], core, granted - core, held, seen))
            self._entries.append(range(first, len(rows)))
        self._job, self._node, self._core, self._extra, held_now, seen_now = (
            np.array(rows, np.int64).reshape(-1, 6).T
        )

        # Ray's account lags, so what others hold is uncertain. Workers are started by the higher estimate,
        # and taken from jobs by the lower.
        used = _columns([node.used for node in nodes.values()])
        occupied = self._load(np.maximum(self._core + self._extra, held_now))
        just_left = _columns([released.get(name, Amount()) for name in nodes])
        self.ours = self.total - (used - occupied - just_left).clip(0)
        self.free = self.ours - self._load(self._core + self._extra)
        """Promised to nobody."""
        self._vacant = self.total - (used - self._load(seen_now)).clip(0) - occupied
        """Occupied by nobody. It is less than `free` while jobs are still leaving slots."""
        self.reserved = np.zeros_like(self.free)
        """For jobs that must wait. Only extra workers may use it meanwhile."""

    def _load(self, counts: Counts) -> Room:
        amounts = self._needs[:, self._job] * counts
        return np.array([np.bincount(self._node, row, len(self._names)) for row in amounts], float)

    def extra_of(self, jobs: Jobs) -> Room:
        return self._load(self._extra * jobs[self._job])

    def core_of(self, jobs: Jobs) -> Room:
        return self._load(self._core * jobs[self._job])

    def move_cores_away(self, job: int, lenders: Jobs) -> None:
        """Count as the lenders' extra those of their slots that `job` has most use for."""
        entries = np.flatnonzero((lenders & (self.size > self.fewest))[self._job])
        slots = self._core + self._extra
        best = self.free + self._load(slots * (lenders & (self.size > self.fewest))[self._job])
        use = self.fits(best, job)[self._node[entries]]
        entries = entries[np.lexsort([entries, use, self._job[entries]])]
        owners, slots = self._job[entries], slots[entries]
        before = slots.cumsum() - slots
        before -= before[np.searchsorted(owners, owners)]
        cores = np.bincount(self._job, self._core, len(self.claims)).astype(np.int64)
        self._core[entries] = np.minimum(slots, (cores[owners] - before).clip(0))
        self._extra[entries] = slots - self._core[entries]

    def fits(self, room: Room, job: int) -> Counts:
        """How many more of its workers, on the nodes that take them."""
        return np.minimum(fits(room, self.claims[job].need), self._most(job))

    def _most(self, job: int) -> Counts:
        if (ceiling := self.claims[job].ceiling) is None:
            return self._unlimited
        return (self._by_node(ceiling) - self.own(job)).clip(0) * self.open

    def room_for_each(self, room: Room, jobs: Sequence[int]) -> list[int]:
        """How many workers each job could have in `room`, if it were alone."""
        sizes, nodes = np.unique(room, axis=1, return_counts=True)
        needs = self._needs[:, jobs, None]
        shares = np.full((len(jobs), len(nodes)), np.inf)
        for have, want in zip(sizes, needs, strict=True):
            np.minimum(shares, have / np.where(want, want, 1), out=shares, where=want > 0)
        return (_whole(shares) @ nodes).tolist()

    def room_when_empty(self, nodes: NDArray[np.bool_]) -> list[int]:
        return self.room_for_each(self.total[:, nodes], range(len(self.claims)))

    def needing_as_much(self, job: int) -> Jobs:
        """Where there is no room for this job's workers, there is none for theirs."""
        as_much = np.all(self._needs >= self._needs[:, job, None], axis=0)
        return np.asarray(as_much & (self.claims[job].ceiling is None))

    def own(self, job: int) -> Counts:
        return self._by_node(self.slots[job])

    def _by_node(self, counts: Mapping[str, int]) -> Counts:
        array = np.zeros(len(self._names), np.int64)
        for name in counts.keys() & self._index.keys():
            array[self._index[name]] = counts[name]
        return array

    def _charge(self, room: Room, job: int, places: Mapping[int, int]) -> None:
        room[:, list(places)] -= self._needs[:, job, None] * np.array(list(places.values()))

    def reserve(self, job: int, count: int, within_reach: Room) -> None:
        """Where too few workers fit, it takes the nodes that are nearest to holding more."""
        claim = self.claims[job]
        soon = np.minimum(fits(within_reach, claim.need), fits(self.total - self.reserved, claim.need))
        later = fits(self.total - self.reserved, claim.need) - soon - self.own(job)
        if claim.ceiling is not None:
            soon = np.minimum(soon, self._most(job))
            later = np.minimum(later, self._most(job) - soon)
        nearest = np.argsort(-_shares(within_reach, claim.need), kind="stable")
        for offer in (soon[nearest], later[nearest].clip(0)):
            taken = take_in_order(offer, count)
            self.reserved[:, nearest] += self._needs[:, job, None] * taken
            count -= int(taken.sum())

    def acquire(self, job: int, count: int, floors: Counts, *, is_core: bool) -> int:
        """Find room for up to `count` more workers, if need be in the extra that others have above `floors`.

        Returns how many are promised. Those that are vacant are granted, but a core only whole.
        """
        claim = self.claims[job]
        barred = self.reserved if is_core else 0.0
        unpromised = self.fits(self.free, job)
        borrowed = self._borrow(job, count, self.free - barred, floors)
        for entry, workers in borrowed.items():
            self.free[:, self._node[entry]] += self._needs[:, self._job[entry]] * workers
        room = self.fits(self.free - barred, job)
        if not (borrowed or room.any()):
            return 0
        own = self.own(job)
        leaving = (self._by_node(claim.held) - own).clip(0)
        vacant = np.minimum(room, leaving + fits(self._vacant, claim.need))
        places = self._topology.place(claim, own, count, [vacant, np.minimum(room, unpromised), room])
        self._charge(self.free, job, places)
        self._give_back(borrowed, job)

        granted = Counter({node: min(workers, int(vacant[node])) for node, workers in places.items()})
        if not is_core or granted.total() == count:
            self._charge(self._vacant, job, {n: max(0, each - leaving[n]) for n, each in granted.items()})
            for node, workers in (+granted).items():
                self.slots[job][self._names[node]] = int(own[node]) + workers
        self.size[job] += places.total()
        return places.total()

    def _borrow(self, job: int, count: int, room: Room, floors: Counts) -> dict[int, int]:
        """Extra slots by entry: of the lowest priority first, and there from whoever has most to give."""
        missing = count - int(self.fits(room, job).sum())
        if missing <= 0:
            return {}
        need, most = self.claims[job].need, self._most(job)
        surplus = self.size - self.fewest - floors
        at_best = self.fits(room + self.extra_of(surplus > 0), job)
        useful = (at_best > self.fits(room, job))[self._node] & (self._extra > 0) & (surplus > 0)[self._job]
        entries: dict[int, list[int]] = {}
        for entry, other in zip(np.flatnonzero(useful).tolist(), self._job[useful].tolist(), strict=True):
            entries.setdefault(other, []).append(entry)
        lenders = [(self.claims[other].priority, -int(surplus[other]), -other) for other in entries]
        heapq.heapify(lenders)
        borrowed: dict[int, int] = {}
        amounts: dict[int, Amount] = {}
        while lenders and missing > 0:
            priority, debt, order = heapq.heappop(lenders)
            entry = entries[-order].pop()
            node = int(self._node[entry])
            borrowed[entry] = workers = min(int(self._extra[entry]), -debt)
            before = amounts.get(node) or Amount(*room[:, node].tolist())
            amounts[node] = before.plus(self.claims[-order].need, workers)
            missing -= min(amounts[node].fits(need), most[node]) - min(before.fits(need), most[node])
            if entries[-order] and debt + workers:
                heapq.heappush(lenders, (priority, debt + workers, order))
        return borrowed

    def _give_back(self, borrowed: dict[int, int], borrower: int) -> None:
        """All that still fits. The rest is taken."""
        for entry, workers in reversed(borrowed.items()):
            job, node = int(self._job[entry]), int(self._node[entry])
            kept = min(workers, Amount(*self.free[:, node].tolist()).fits(self.claims[job].need))
            self.free[:, node] -= self._needs[:, job] * kept
            if taken := workers - kept:
                self._extra[entry] -= taken
                self.size[job] -= taken
                self.slots[job][self._names[node]] -= taken
                self.yielded_to[job] = borrower

    def preempt(self, job: int, count: int, within_reach: Room, candidates: Jobs) -> None:
        """Stop candidates, the last in the queue first and none without need, until `count` workers fit."""
        need, most, room = self.claims[job].need, self._most(job), within_reach.copy()
        missing = count - int(self.fits(room, job).sum())

        def gain(victim: int, sign: int) -> int:
            entries = self._entries[victim]
            nodes = self._node[entries.start : entries.stop]
            before = room[:, nodes]
            after = before + sign * self._needs[:, victim, None] * self._core[entries.start : entries.stop]
            room[:, nodes] = after
            then, now = (np.minimum(fits(each, need), most[nodes]) for each in (before, after))
            return int((now - then).sum())

        victims = []
        for victim in reversed(np.flatnonzero(candidates & (self.size > 0)).tolist()):
            if missing <= 0:
                break
            victims.append(victim)
            missing -= gain(victim, 1)
        stopped = np.zeros_like(candidates)
        for victim in reversed(victims):
            if (missing := missing - gain(victim, -1)) > 0:
                missing -= gain(victim, 1)
                stopped[victim], self.slots[victim], self.yielded_to[victim] = True, {}, job
        self.free += self.core_of(stopped) + self.extra_of(stopped)
        self._core[stopped[self._job]] = self._extra[stopped[self._job]] = self.size[stopped] = 0


def fits(room: Room, need: Amount) -> Counts:
    return _whole(_shares(room, need))


def _whole(shares: NDArray[np.float64]) -> Counts:
    return np.maximum((shares + SLACK).astype(np.int64), 0)


def take_in_order(offer: Counts, count: int) -> Counts:
    return np.minimum(offer, (count - (offer.cumsum() - offer)).clip(0))


def _shares(room: Room, need: Amount) -> NDArray[np.float64]:
    return np.minimum.reduce([have / want for have, want in zip(room, need, strict=True) if want])


def _columns(amounts: Sequence[Amount]) -> Room:
    return np.array(list(zip(*amounts, strict=True)), float).reshape(len(Amount._fields), -1)


def _kept(claim: Claim, nodes: Mapping[str, Capacity]) -> dict[str, int]:
    """The earlier grant, less the nodes that are gone and any excess: empty slots first, then the newest."""
    slots = {name: count for name, count in claim.granted.items() if name in nodes}
    if (excess := sum(slots.values()) - claim.most) > 0:
        for floors in (claim.held, {}):
            for name in reversed(slots):
                cut = max(0, min(excess, slots[name] - floors.get(name, 0)))
                slots[name] -= cut
                excess -= cut
    return slots
