"""A sum of micro-batch gradients that rounds the same way however they are divided among ranks.

The order of additions is one fixed binary tree over the micro-batches' indices.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

Value = TypeVar("Value")


@dataclass
class Subtree(Generic[Value]):
    start: int
    span: int
    """A power of two. The leaves past the last micro-batch do not exist."""
    value: Value


class TreeSum(Generic[Value]):
    """Takes consecutive subtrees, and adds each pair of siblings as soon as it has both."""

    def __init__(self, leaves: int, add: Callable[[Value, Value], Value]) -> None:
        self._leaves, self._add = leaves, add
        self.subtrees: list[Subtree[Value]] = []

    def push(self, start: int, span: int, value: Value) -> None:
        while span < self._leaves:
            is_right = start // span % 2 == 1
            if (
                is_right
                and self.subtrees
                and (self.subtrees[-1].start, self.subtrees[-1].span) == (start - span, span)
            ):
                left = self.subtrees.pop()
                start, value = left.start, self._add(left.value, value)
            elif is_right or start + span < self._leaves:
                break
            span *= 2
        self.subtrees.append(Subtree(start, span, value))


def subtrees_of(share: range, leaves: int) -> list[tuple[int, int]]:
    """The start and span of each partial sum that a rank with this share ends up with."""
    shape = TreeSum[None](leaves, lambda left, right: None)
    for leaf in share:
        shape.push(leaf, 1, None)
    return [(subtree.start, subtree.span) for subtree in shape.subtrees]
