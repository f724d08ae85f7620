"""What can go wrong.

CheckpointError
    CheckpointMismatchError    the checkpoint does not fit the state, or the ranks' replicas differ
    CheckpointCorruptError     bytes are missing or fail their checksum
    CheckpointNotFoundError    the step asked for is not there
    SaveInterruptedError       a rank or a keeper went away in the middle of a save
    StorageUnavailableError    storage kept failing in a way that may pass
    StorageDeniedError         storage refuses these credentials or this place
"""


class CheckpointError(Exception):
    pass


class CheckpointMismatchError(CheckpointError):
    pass


class CheckpointCorruptError(CheckpointError):
    pass


class CheckpointNotFoundError(CheckpointError):
    pass


class SaveInterruptedError(CheckpointError):
    pass


class StorageUnavailableError(CheckpointError):
    pass


class StorageDeniedError(CheckpointError):
    pass


def to_json(error: BaseException) -> dict[str, str]:
    """An error in a form that can cross between processes."""
    if isinstance(error, CheckpointError):
        return {"kind": type(error).__name__, "message": str(error)}
    return {"kind": CheckpointError.__name__, "message": f"{type(error).__name__}: {error}"}


def from_json(described: dict[str, str]) -> CheckpointError:
    kinds = {kind.__name__: kind for kind in CheckpointError.__subclasses__()}
    return kinds.get(described["kind"], CheckpointError)(described["message"])
