"""Named collectives that ranks may submit in any order.

block.py is what users call, and operations.py checks their tensors. Each process has one session (session.py)
for each default process group. It tells the hub (hub.py), a thread in one of the ranks, what was submitted,
and launches collectives as the hub calls them. The hub's decisions are in order.py.
"""

from outlast.parallel.collectives.block import Collectives
from outlast.parallel.collectives.errors import (
    CollectiveDeadlockError,
    CollectiveError,
    CollectiveMismatchError,
    CollectivePeerError,
    CollectiveTimeoutError,
)
from outlast.parallel.collectives.handle import Handle

__all__ = [
    "CollectiveDeadlockError",
    "CollectiveError",
    "CollectiveMismatchError",
    "CollectivePeerError",
    "CollectiveTimeoutError",
    "Collectives",
    "Handle",
]
