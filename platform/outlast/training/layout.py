"""Which ranks make up which replica. Without tensor parallelism, every rank is one."""

import os
import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

from outlast.trainer.messages import TENSOR_PARALLEL_VARIABLE


class Layout:
    def __init__(self, degrees: Sequence[int]) -> None:
        self.degrees = tuple(degrees)
        self.ranks = [range(*ends) for ends in pairwise(accumulate(degrees, initial=0))]
        """Of each replica."""

    def replica_of(self, rank: int) -> int:
        return bisect_right(self.ranks, rank, key=lambda ranks: ranks.stop)

    def place_of(self, rank: int) -> int:
        return rank - self.ranks[self.replica_of(rank)].start

    def __str__(self) -> str:
        return "+".join(map(str, self.degrees))


def asked_degrees() -> list[int]:
    """The full degree alone, or the degree of each replica."""
    text = os.environ.get(TENSOR_PARALLEL_VARIABLE, "").replace(" ", "") or "1"
    if not re.fullmatch(r"[1-9][0-9]{0,5}(\+[1-9][0-9]{0,5})*", text):
        raise ValueError(
            f"{TENSOR_PARALLEL_VARIABLE} is a degree such as 4, or one for each replica such as 4+3, "
            f"not {text!r}"
        )
    return [int(each) for each in text.split("+")]


def degrees_without_supervisor(asked: Sequence[int], world_size: int) -> list[int]:
    if len(asked) == 1:
        whole, rest = divmod(world_size, asked[0])
        return [asked[0]] * whole + [rest] * bool(rest)
    if sum(asked) != world_size:
        raise ValueError(
            f"{TENSOR_PARALLEL_VARIABLE} adds up to {sum(asked)} ranks, but there are {world_size}"
        )
    return list(asked)
