"""Ways of dividing work among ranks that outlast a fault or a mistake. Names are loaded on first use."""

from typing import TYPE_CHECKING

from outlast.lazy import load_on_first_use

if TYPE_CHECKING:
    from outlast.parallel.collectives import (
        CollectiveDeadlockError,
        CollectiveError,
        CollectiveMismatchError,
        CollectivePeerError,
        Collectives,
        CollectiveTimeoutError,
        Handle,
    )
    from outlast.parallel.tensor.styles import ColwiseParallel, PlanError, ReplicatedParallel, RowwiseParallel

__all__ = [
    "CollectiveDeadlockError",
    "CollectiveError",
    "CollectiveMismatchError",
    "CollectivePeerError",
    "CollectiveTimeoutError",
    "Collectives",
    "ColwiseParallel",
    "Handle",
    "PlanError",
    "ReplicatedParallel",
    "RowwiseParallel",
]

_HOMES = dict.fromkeys(__all__, "collectives") | dict.fromkeys(
    ["ColwiseParallel", "PlanError", "ReplicatedParallel", "RowwiseParallel"], "tensor.styles"
)
__getattr__, __dir__ = load_on_first_use(__name__, _HOMES)
