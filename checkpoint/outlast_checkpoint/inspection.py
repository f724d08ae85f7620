"""Looking at stored checkpoints. Needs no torch."""

from collections.abc import Mapping
from typing import Any

from outlast_checkpoint import repository
from outlast_checkpoint.catalog import Checkpoint, newest_first
from outlast_checkpoint.errors import CheckpointCorruptError, CheckpointNotFoundError
from outlast_checkpoint.manifest import shard_name
from outlast_checkpoint.reading import Reader, stored_sources
from outlast_checkpoint.storage import Storage, Url, storage_at


def list_checkpoints(url: Url, storage_options: Mapping[str, Any] | None = None) -> list[Checkpoint]:
    """The committed checkpoints, oldest first: the last is the one that a restore would take."""
    return newest_first(repository.scan(storage_at(url, storage_options)).committed)[::-1]


def select(storage: Storage, step: int | None) -> list[Checkpoint]:
    """Those of `step`, or all, newest first. There is at least one."""
    checkpoints = newest_first(repository.scan(storage).committed)
    if not checkpoints:
        raise CheckpointNotFoundError(f"There is no checkpoint under {storage.url}")
    if not (chosen := [checkpoint for checkpoint in checkpoints if step in (None, checkpoint.step)]):
        steps = sorted({checkpoint.step for checkpoint in checkpoints})
        raise CheckpointNotFoundError(f"{storage.url} has no checkpoint of step {step}. It has steps {steps}")
    return chosen


def open_reader(storage: Storage, checkpoint: Checkpoint) -> Reader:
    manifest = repository.read_manifest(storage, checkpoint)
    return Reader(manifest, stored_sources(storage, checkpoint, manifest))


def verify(
    url: Url, step: int | None = None, storage_options: Mapping[str, Any] | None = None
) -> dict[Checkpoint, list[str]]:
    """Read every byte of every checkpoint, or of one step's. Gives what is wrong with each, oldest first."""
    storage = storage_at(url, storage_options)
    return {checkpoint: _problems(storage, checkpoint) for checkpoint in reversed(select(storage, step))}


def _problems(storage: Storage, checkpoint: Checkpoint) -> list[str]:
    try:
        reader = open_reader(storage, checkpoint)
    except CheckpointCorruptError as error:
        return [str(error)]
    sizes = storage.list(repository.path_of(storage, checkpoint, "").rstrip("/"))
    problems = []
    for rank, shard in enumerate(reader.manifest.shards):
        try:
            reader.check(rank)
        except CheckpointCorruptError as error:
            problems.append(str(error))
        if sizes.get(shard_name(rank), 0) > shard.size:
            problems.append(f"{checkpoint.url}/{shard_name(rank)} is longer than its {shard.size} bytes")
    return problems
