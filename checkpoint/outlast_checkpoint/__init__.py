"""Asynchronous, sharded, verified checkpoints for PyTorch, in memory and on any fsspec URL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from outlast_checkpoint.errors import (
    CheckpointCorruptError,
    CheckpointError,
    CheckpointMismatchError,
    CheckpointNotFoundError,
    SaveInterruptedError,
    StorageDeniedError,
    StorageUnavailableError,
)

if TYPE_CHECKING:
    from outlast_checkpoint.catalog import Checkpoint
    from outlast_checkpoint.checkpointer import Checkpointer
    from outlast_checkpoint.dcp import import_dcp
    from outlast_checkpoint.exporting import export
    from outlast_checkpoint.group import Group
    from outlast_checkpoint.inspection import list_checkpoints, verify
    from outlast_checkpoint.keeper import Keeper
    from outlast_checkpoint.storage import open_storage

__all__ = [
    "Checkpoint",
    "CheckpointCorruptError",
    "CheckpointError",
    "CheckpointMismatchError",
    "CheckpointNotFoundError",
    "Checkpointer",
    "Group",
    "Keeper",
    "SaveInterruptedError",
    "StorageDeniedError",
    "StorageUnavailableError",
    "export",
    "import_dcp",
    "list_checkpoints",
    "open_storage",
    "verify",
]

# Loaded on first use, so that a process which only keeps or lists checkpoints never imports torch.
_HOMES = {
    "Checkpoint": "catalog",
    "Checkpointer": "checkpointer",
    "Group": "group",
    "Keeper": "keeper",
    "export": "exporting",
    "import_dcp": "dcp",
    "list_checkpoints": "inspection",
    "open_storage": "storage",
    "verify": "inspection",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
