"""Finds the bad nodes and links of a fleet from tests of groups, in few rounds.

The search does no I/O. It yields a round of groups, which share no node and so can all be tested at once,
and is sent whether each passed.
"""

from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

Group = tuple[str, ...]
_Result = TypeVar("_Result")
Search = Generator[list[Group], list[bool], _Result]

_CONFIRMATIONS = 3
_MOST_LINKS = 4
"""Sought inside one large group. More than that is a switch, which no test of nodes will name."""


@dataclass
class Diagnosis:
    bad_nodes: set[str] = field(default_factory=set)
    """Each failed three times, with two good nodes or more, and passed with none."""
    bad_links: set[frozenset[str]] = field(default_factory=set)
    """Pairs that failed twice together, although each passes with another node."""
    undecided: set[str] = field(default_factory=set)
    """They failed, but no two nodes passed together, so nobody can be blamed."""


def diagnose(nodes: Sequence[str]) -> Search[Diagnosis]:
    found = Diagnosis()
    failed_pairs: list[Group] = []
    good = yield from _first_good(nodes, failed_pairs)
    if not good:
        found.undecided = set(nodes) if failed_pairs else set()
        return found

    # Each suspect meets good nodes. One that passes is good itself, so the partners double in each round.
    suspects = deque(node for node in nodes if node not in good)
    failed_with: dict[str, list[str]] = {node: [] for node in suspects}
    while suspects:
        free, pairs, waiting = deque(good), list[Group](), []
        while suspects and free:
            suspect = suspects.popleft()
            tried = failed_with[suspect][1 - len(good) :]
            if partner := next((node for node in free if node not in tried), None):
                free.remove(partner)
                pairs.append((suspect, partner))
            else:
                waiting.append(suspect)
        suspects += waiting
        for (suspect, partner), passed in zip(pairs, (yield pairs), strict=True):
            if passed:
                good.append(suspect)
                continue
            failed_pairs.append((suspect, partner))
            failed_with[suspect].append(partner)
            if len(failed_with[suspect]) < _CONFIRMATIONS:
                suspects.append(suspect)
            else:
                found.bad_nodes.add(suspect)

    cleared = set(good)
    doubtful = list(dict.fromkeys(tuple(sorted(pair)) for pair in failed_pairs if cleared.issuperset(pair)))
    while doubtful:
        pairs, doubtful = _disjoint(doubtful)
        outcomes = zip(pairs, (yield pairs), strict=True)
        found.bad_links |= {frozenset(pair) for pair, passed in outcomes if not passed}

    # Pairs have tried few of the links. All nodes together try every one.
    for _ in range(_MOST_LINKS):
        left_out = {max(link) for link in found.bad_links}
        group = tuple(node for node in good if node not in left_out)
        if len(group) <= 2 or (yield [group])[0] or not (link := (yield from _find_link(group))):
            break
        found.bad_links.add(link)
    return found


def _first_good(nodes: Sequence[str], failed_pairs: list[Group]) -> Search[list[str]]:
    """Pair everyone off as in a round-robin tournament, until some pair passes."""
    circle: list[str | None] = [*nodes, *[None] * (len(nodes) % 2)]
    # Two nodes have only one pairing, and get it twice, since one failure may be chance.
    for _ in range(min(max(2, len(circle) - 1), 3 + 2 * len(nodes).bit_length()) if len(nodes) > 1 else 0):
        facing = zip(circle[: len(circle) // 2], reversed(circle), strict=False)
        pairs: list[Group] = [(one, other) for one, other in facing if one and other]
        outcomes = list(zip(pairs, (yield pairs), strict=True))
        failed_pairs += [pair for pair, passed in outcomes if not passed]
        if good := [node for pair, passed in outcomes if passed for node in pair]:
            return good
        circle = [circle[0], circle[-1], *circle[1:-1]]
    return []


def _find_link(group: Group) -> Search[frozenset[str] | None]:
    """In a group that has failed. The shortest prefix that fails ends in one end of the link."""

    def last_needed(candidates: Group, beside: Group) -> Search[int]:
        low, high = 0 if beside else 1, len(candidates) - 1
        while low < high:
            middle = (low + high) // 2
            if (yield [(*candidates[: middle + 1], *beside)])[0]:
                low = middle + 1
            else:
                high = middle
        return low

    one = yield from last_needed(group, ())
    other = yield from last_needed(group[:one], (group[one],))
    pair = (group[other], group[one])
    for _ in range(2):
        if (yield [pair])[0]:
            return None
    return frozenset(pair)


def _disjoint(pairs: list[Group]) -> tuple[list[Group], list[Group]]:
    """Those that can be tested together, and the rest."""
    taken: set[str] = set()
    now: list[Group] = []
    later: list[Group] = []
    for pair in pairs:
        (now if taken.isdisjoint(pair) else later).append(pair)
        taken.update(pair)
    return now, later
