"""The ways in which a block of collectives fails. `outlast.failures` knows these classes by name."""

from typing import Literal, NamedTuple


class CollectiveError(RuntimeError):
    """A block of named collectives cannot go on."""


class CollectiveMismatchError(CollectiveError):
    """Ranks submitted different things under one name. A bug."""


class CollectiveDeadlockError(CollectiveError):
    """A collective can never start: a member left without submitting it, or waits form a cycle. A bug."""


class CollectivePeerError(CollectiveError):
    """Another rank raised or died. The cause is there, and not here."""


class CollectiveTimeoutError(CollectiveError, TimeoutError):
    """A rank that may yet submit has not done so in time."""


_ERRORS = {
    "mismatch": CollectiveMismatchError,
    "deadlock": CollectiveDeadlockError,
    "timeout": CollectiveTimeoutError,
    "raised": CollectivePeerError,
    "lost": CollectivePeerError,
    "broken": CollectiveError,  # The verdict is drawn from the backend's words, which the message quotes.
}


class Fault(NamedTuple):
    """A failure as plain data, which every rank is told."""

    kind: Literal["mismatch", "deadlock", "timeout", "raised", "lost", "broken"]
    message: str

    def as_error(self) -> CollectiveError:
        return _ERRORS[self.kind](self.message)
