"""Where a tensor is cut at each degree. A unit is what stays together: some columns, or a group of heads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch


def units_of(units: int, degree: int, place: int) -> range:
    """Consecutive, and as even as can be. With fewer units than ranks, the last ranks have none."""
    each, longer = divmod(units, degree)
    start = place * each + min(place, longer)
    return range(start, start + each + (place < longer))


def common_runs(units: int, degrees: Sequence[int]) -> Iterator[tuple[range, tuple[int, ...]]]:
    """The runs of units that no replica divides, each with its holder's place in every replica."""
    held = {degree: [units_of(units, degree, place) for place in range(degree)] for degree in set(degrees)}
    edges = sorted({0, *(run.stop for runs in held.values() for run in runs)})
    for start, stop in pairwise(edges):
        places = {
            degree: next(place for place, run in enumerate(runs) if start in run)
            for degree, runs in held.items()
        }
        yield range(start, stop), tuple(places[degree] for degree in degrees)


@dataclass(frozen=True)
class Cut:
    dim: int
    units: int
    sections: tuple[int, ...]
    """The widths of the projections that are fused along `dim`. Every unit has a slice of each."""

    @property
    def width(self) -> int:
        return sum(self.sections)

    @property
    def unit_width(self) -> int:
        return self.width // self.units

    def along(self, dim: int) -> "Cut":
        return replace(self, dim=dim)

    def spans(self, run: range, within: range | None = None) -> list[range]:
        """Where `run` lies in the whole tensor, or in the part of a rank that holds the units `within`."""
        within = range(self.units) if within is None else within
        steps = [section // self.units for section in self.sections]
        origins = accumulate((step * len(within) for step in steps), initial=0)
        first, last = run.start - within.start, run.stop - within.start
        return [
            range(origin + first * step, origin + last * step)
            for origin, step in zip(origins, steps, strict=False)
        ]

    def take(self, whole: torch.Tensor, run: range) -> torch.Tensor:
        """A contiguous copy."""
        slices = [whole.narrow(self.dim, span.start, len(span)) for span in self.spans(run)]
        return torch.cat(slices, self.dim).contiguous()

    def join(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """The whole, from the part of each place. Those may have padding at their ends."""
        runs = [units_of(self.units, len(parts), place) for place in range(len(parts))]
        by_place = [
            [part.narrow(self.dim, span.start, len(span)) for span in self.spans(run, within=run)]
            for part, run in zip(parts, runs, strict=True)
        ]
        return torch.cat([piece for section in zip(*by_place, strict=True) for piece in section], self.dim)
