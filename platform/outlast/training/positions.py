"""After a regroup, the ranks compare where they stand. These rules bring them level.

A vote follows every shared result, so if one rank has gone on with a result, all others hold it.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple


class Position(NamedTuple):
    step: int
    operation: int
    """0 before the step's body, then one more for each shared result in it: gradients, evaluations."""
    holds_result: bool = False
    restful: bool = True
    """Whether a snapshot taken here, or a newcomer let in here, could go on."""


class Move(Enum):
    GO_ON = auto()
    """Use the result in hand, if any, and compare again at the next position."""
    WAIT = auto()
    """Others are catching up. Compare again."""
    REDO = auto()
    """All stand at this operation, and none has used its result."""


def next_move(mine: Position, everyone: Sequence[Position]) -> Move:
    places = {position[:2] for position in everyone}
    if mine[:2] < max(places):
        assert mine.holds_result or mine.operation == 0, f"{mine} is behind {everyone} without a result"
        return Move.GO_ON
    if len(places) > 1:
        return Move.WAIT
    return Move.GO_ON if all(position.holds_result for position in everyone) else Move.REDO
