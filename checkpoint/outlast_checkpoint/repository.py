"""The checkpoints under one URL: finding, committing and deleting them."""

import posixpath
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from outlast_checkpoint import catalog
from outlast_checkpoint.catalog import Checkpoint
from outlast_checkpoint.errors import CheckpointCorruptError, CheckpointError
from outlast_checkpoint.manifest import FILE_NAME, Manifest, shard_name
from outlast_checkpoint.storage import Storage

LISTINGS_AT_ONCE = 8


class Contents(NamedTuple):
    committed: list[Checkpoint]
    uncommitted: list[Checkpoint]


def scan(storage: Storage) -> Contents:
    """The URL may also be that of one checkpoint's own folder."""
    names = storage.list()
    found = [checkpoint for name in names if (checkpoint := Checkpoint.parse(name))]
    with ThreadPoolExecutor(LISTINGS_AT_ONCE) as pool:
        listings = list(pool.map(lambda checkpoint: storage.list(checkpoint.folder), found))
    contents = Contents([], [])
    for checkpoint, files in zip(found, listings, strict=True):
        located = replace(
            checkpoint, url=posixpath.join(storage.url, checkpoint.folder), size=sum(files.values())
        )
        (contents.committed if FILE_NAME in files else contents.uncommitted).append(located)
    if FILE_NAME in names and (itself := _own_folder(storage, names)):
        contents.committed.append(replace(itself, url=storage.url, size=sum(names.values())))
    if not contents.committed and shard_name(0) in names:
        raise CheckpointCorruptError(f"{storage.url} holds a checkpoint's shards, but no {FILE_NAME}")
    if not contents.committed and ".metadata" in names and any(name.endswith(".distcp") for name in names):
        raise CheckpointError(
            f"{storage.url} holds a DCP checkpoint. Convert it with `platform checkpoint import`"
        )
    return contents


def _own_folder(storage: Storage, names: dict[str, int]) -> Checkpoint | None:
    itself = Checkpoint.parse(posixpath.basename(storage.url))
    if itself is None and shard_name(0) in names:  # copied under another name
        where = posixpath.join(storage.url, FILE_NAME)
        return Checkpoint.parse(Manifest.decode(storage.read(FILE_NAME), where).folder)
    return itself


def path_of(storage: Storage, checkpoint: Checkpoint, name: str) -> str:
    return name if checkpoint.url == storage.url else posixpath.join(checkpoint.folder, name)


def read_manifest(storage: Storage, checkpoint: Checkpoint) -> Manifest:
    where = posixpath.join(checkpoint.url, FILE_NAME)
    try:
        return Manifest.decode(storage.read(path_of(storage, checkpoint, FILE_NAME)), where)
    except FileNotFoundError:
        raise CheckpointCorruptError(f"{where} is missing") from None


def commit(storage: Storage, checkpoint: Checkpoint, manifest: Manifest) -> None:
    """The one moment at which a checkpoint comes to exist. No other writer has a folder of this name."""
    manifest.check_coverage()
    sizes = storage.list(checkpoint.folder)
    for rank, shard in enumerate(manifest.shards):
        if sizes.get(shard_name(rank)) != shard.size:
            raise CheckpointError(
                f"Rank {rank} wrote its shard under {storage.url}, but rank 0 cannot see it there. "
                "The checkpoint path must be one that all nodes share, such as an S3 URL or a network disk"
            )
    storage.write(
        path_of(storage, checkpoint, FILE_NAME), replace(manifest, folder=checkpoint.folder).encode()
    )


def tidy(storage: Storage, saved: Checkpoint, keep: int | None, session_began: str) -> None:
    committed, uncommitted = scan(storage)
    for checkpoint in catalog.expired(committed, saved, keep) + catalog.debris(
        uncommitted, saved, session_began
    ):
        delete(storage, checkpoint)


def discard(storage: Storage, failed: Checkpoint, session_began: str) -> None:
    for checkpoint in [failed, *catalog.debris(scan(storage).uncommitted, failed, session_began)]:
        delete(storage, checkpoint)


def delete(storage: Storage, checkpoint: Checkpoint) -> None:
    """The manifest goes first, so that a crash leaves debris and not a damaged checkpoint."""
    ours = {name for name in storage.list(checkpoint.folder) if catalog.OUR_FILES.fullmatch(name)}
    if FILE_NAME in ours:
        storage.remove(path_of(storage, checkpoint, FILE_NAME))
    with ThreadPoolExecutor(LISTINGS_AT_ONCE) as pool:
        list(pool.map(storage.remove, [path_of(storage, checkpoint, name) for name in ours - {FILE_NAME}]))
    storage.remove_if_empty(checkpoint.folder)
