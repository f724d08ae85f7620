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

__all__ = [
    "CollectiveDeadlockError",
    "CollectiveError",
    "CollectiveMismatchError",
    "CollectivePeerError",
    "CollectiveTimeoutError",
    "Collectives",
    "Handle",
]

__getattr__, __dir__ = load_on_first_use(__name__, dict.fromkeys(__all__, "collectives"))
