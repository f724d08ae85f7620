"""Which of the nodes with room a job's next workers go to: few nodes, and those close together."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from outlast.controller.capacity import DOMAIN_LABELS, Capacity, Claim

Counts = NDArray[np.int64]
"""A number of workers for each node."""

_TOO_SMALL = 1 << 60


class Topology:
    def __init__(self, nodes: Sequence[Capacity]) -> None:
        self._has_gpus = np.array([node.total.gpu > 0 for node in nodes], bool)
        self._levels = [np.arange(len(nodes))]
        """From the node itself outward, the domain of each node. One without a label is a domain alone."""
        for label in DOMAIN_LABELS:
            if any(label in node.labels for node in nodes):
                numbers: dict[object, int] = {}
                domains = [node.labels.get(label, index) for index, node in enumerate(nodes)]
                self._levels.append(np.array([numbers.setdefault(each, len(numbers)) for each in domains]))

    def place(self, claim: Claim, own: Counts, count: int, offers: Sequence[Counts]) -> Counter[int]:
        """Up to `count` workers, by node. Each offer includes those before it, which are used up first."""
        places: Counter[int] = Counter()
        have = own.copy()
        for offer in offers:
            for unit in dict.fromkeys((claim.together, 1)):
                while count:
                    # Rounding what the job would then have completes a damaged replica before all else.
                    room = ((own + offer) // unit * unit - have).clip(0)
                    if not (taken := self._take(claim, have, room, count)):
                        break
                    for node, workers in taken.items():
                        have[node] += workers
                    places.update(taken)
                    count -= sum(taken.values())
        return places

    def _take(self, claim: Claim, have: Counts, room: Counts, count: int) -> dict[int, int]:
        """Stops short of splitting a roomy node, where a smaller one may hold the remainder."""
        taken: dict[int, int] = {}
        if claim.apart and room.any():
            room = np.minimum(room, 1) * (have == have[room > 0].min())
        aim = max(count, claim.most - int(have.sum()))
        for node in self._best_first(claim, have, room, aim):
            if not count or (taken and room[node] > aim):
                break
            taken[node] = workers = min(count, int(room[node]))
            count, aim = count - workers, aim - workers
        return taken

    def _best_first(self, claim: Claim, have: Counts, room: Counts, aim: int) -> list[int]:
        nodes = np.flatnonzero(room)
        if len(nodes) < 2:
            return nodes.tolist()
        foreign, too_small, fit = [], [], list[Counts]()
        for level in self._levels:
            domain = level[nodes]
            size = np.bincount(level, room).astype(np.int64)[domain]
            foreign.append(np.bincount(level, have)[domain] == 0)
            too_small.append(size < aim)
            # The smallest domain that holds it all, or else the largest.
            fit = [np.where(size < aim, _TOO_SMALL - size, size), domain, *fit]
        wastes_gpus = self._has_gpus[nodes] & (not claim.need.gpu)
        return nodes[np.lexsort([*foreign, wastes_gpus, *too_small, *fit][::-1])].tolist()
