"""Rectangular parts of tensors."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Box(NamedTuple):
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box":
        start = tuple(map(max, self.start, other.start))
        ends = map(min, self._ends(), other._ends())
        return Box(start, tuple(max(0, end - begin) for begin, end in zip(start, ends, strict=True)))

    def along(self, dim: int, first: int, count: int) -> "Box":
        """`count` slices along `dim`, from this box's `first`."""
        start = (*self.start[:dim], self.start[dim] + first, *self.start[dim + 1 :])
        return Box(start, (*self.shape[:dim], count, *self.shape[dim + 1 :]))

    def index_in(self, outer: "Box") -> tuple[slice, ...]:
        return tuple(
            slice(begin - origin, end - origin)
            for begin, end, origin in zip(self.start, self._ends(), outer.start, strict=True)
        )

    def offset_in(self, outer: "Box") -> int:
        """How many elements of `outer`, in row-major order, come before this box's first."""
        offset = 0
        for begin, origin, size in zip(self.start, outer.start, outer.shape, strict=True):
            offset = offset * size + begin - origin
        return offset

    def run_in(self, outer: "Box") -> "Box":
        """The smallest box around this one whose elements are consecutive in `outer`."""
        kept = self._leading_dim() + 1
        return Box(self.start[:kept] + outer.start[kept:], self.shape[:kept] + outer.shape[kept:])

    def chunks(self, limit: int) -> Iterator["Box"]:
        """This box in row-major order, in runs of at most `limit` elements."""
        if self.volume <= limit:
            yield self
            return
        dim = self._leading_dim()
        count = max(1, limit // (self.volume // self.shape[dim]))
        for first in range(0, self.shape[dim], count):
            yield from self.along(dim, first, min(count, self.shape[dim] - first)).chunks(limit)

    def _ends(self) -> list[int]:
        return [begin + size for begin, size in zip(self.start, self.shape, strict=True)]

    def _leading_dim(self) -> int:
        return next((dim for dim, size in enumerate(self.shape) if size != 1), len(self.shape))
