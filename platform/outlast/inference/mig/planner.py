"""Packing slices onto the fewest GPUs.

This is the cutting stock problem, with a few dozen ways to fill one GPU. Its linear relaxation bounds the
number of GPUs from below and settles all but the last few; a search that the same bound prunes does the rest.
So the answer is exact, and the time hardly depends on the number of slices.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from functools import cache
from itertools import count

from outlast.inference.mig.profiles import Placement, Profile, openings, room_left

Counts = tuple[int, ...]
"""How many of each profile that was asked for."""
Layout = tuple[Placement, ...]


def plan(requests: Iterable[Profile], offered: Sequence[Profile]) -> list[Layout]:
    """A layout for each GPU, the fullest first. Each leaves what room it can for more of `offered`."""
    wanted = Counter(requests)
    kinds = sorted(wanted, key=lambda profile: (-profile.size, -profile.compute, profile.name))
    layouts: dict[Counts, list[Layout]] = {}
    for layout in _all_layouts(kinds):
        counts = tuple(sum(placed.profile is kind for placed in layout) for kind in kinds)
        layouts.setdefault(counts, []).append(layout)
    fillings = [counts for counts in layouts if not any(more in layouts for more in _one_more(counts))]

    @cache
    def roomiest(counts: Counts) -> Layout:
        best = max(layouts[counts], key=lambda layout: room_left(layout, offered))
        return tuple(sorted(best, key=lambda placed: placed.start))

    demand, gpus = tuple(wanted[kind] for kind in kinds), []
    for filling in _fewest(demand, fillings):
        gpus.append(roomiest(tuple(map(min, filling, demand))))
        demand = _less(demand, [filling])
    return sorted(gpus, key=lambda layout: -sum(placed.profile.size for placed in layout))


def _all_layouts(kinds: Sequence[Profile], layout: Layout = ()) -> Iterator[Layout]:
    yield layout
    for kind in kinds:
        for placement in openings(kind, layout):
            if not layout or placement.start > layout[-1].start:
                yield from _all_layouts(kinds, (*layout, placement))


def _one_more(counts: Counts) -> Iterator[Counts]:
    return ((*counts[:kind], number + 1, *counts[kind + 1 :]) for kind, number in enumerate(counts))


def _less(demand: Counts, fillings: Sequence[Counts]) -> Counts:
    return tuple(max(0, wanted - sum(given)) for wanted, *given in zip(demand, *fillings, strict=True))


def _fewest(demand: Counts, fillings: Sequence[Counts]) -> list[Counts]:
    @cache
    def within(demand: Counts, gpus: int) -> list[Counts] | None:
        if not any(demand):
            return []
        shares = _relax(demand, fillings)
        if sum(shares.values()) > gpus:
            return None
        bulk = [filling for filling, share in shares.items() for _ in range(math.floor(share))]
        # Some GPU holds a slice of the first kind that is still wanted, so these choices miss no plan.
        first = next(kind for kind, wanted in enumerate(demand) if wanted)
        singles = sorted((each for each in fillings if each[first]), key=lambda each: -shares.get(each, 0))
        for step in filter(None, [bulk, *([single] for single in singles)]):
            if (rest := within(_less(demand, step), gpus - len(step))) is not None:
                return step + rest
        return None

    bound = math.ceil(sum(_relax(demand, fillings).values()))
    return next(found for gpus in count(bound) if (found := within(demand, gpus)) is not None)


def _relax(demand: Counts, fillings: Sequence[Counts]) -> dict[Counts, Fraction]:
    """How many GPUs to fill each way, were fractions of a GPU allowed.

    The simplex method, in exact arithmetic and with Bland's rule, on the dual: price the profiles so that the
    demand is worth most while no filling is worth more than one GPU.
    """
    rows = [[*map(Fraction, filling), Fraction(1)] for filling in fillings]
    worth = [*(Fraction(-wanted) for wanted in demand), Fraction(0)]
    basic, free = list(range(len(fillings))), list(range(-len(demand), 0))
    while improving := [column for column in range(len(free)) if worth[column] < 0]:
        column = min(improving, key=free.__getitem__)
        limiting = (at for at, row in enumerate(rows) if row[column] > 0)
        at = min(limiting, key=lambda at: (rows[at][-1] / rows[at][column], basic[at]))
        pivot, rows[at][column] = rows[at][column], Fraction(1)
        rows[at] = pivot_row = [value / pivot for value in rows[at]]
        for row in (*rows, worth):
            if row is not pivot_row and (factor := row[column]):
                row[column] = Fraction(0)
                row[:] = [value - factor * other for value, other in zip(row, pivot_row, strict=True)]
        basic[at], free[column] = free[column], basic[at]
    return {fillings[variable]: worth[column] for column, variable in enumerate(free) if variable >= 0}
