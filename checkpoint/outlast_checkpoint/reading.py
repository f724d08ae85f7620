"""Verified reads of parts of shards, each block from the nearest place that has it intact."""

import ctypes
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from outlast_checkpoint import repository
from outlast_checkpoint.catalog import Checkpoint
from outlast_checkpoint.errors import CheckpointCorruptError, CheckpointError
from outlast_checkpoint.manifest import Manifest, checksum, shard_name
from outlast_checkpoint.storage import Storage

logger = logging.getLogger("outlast_checkpoint")

BLOCKS_PER_REQUEST = 8
REQUESTS_AT_ONCE = 8


class Span(NamedTuple):
    """Bytes of a shard, and the memory that they go to."""

    offset: int
    length: int
    address: int


@dataclass
class Source:
    name: str
    open: Callable[[int, int], AbstractContextManager[Any]]
    """From an offset and a length to something with `readinto`."""
    has_failed: bool = False


def stored_sources(storage: Storage, checkpoint: Checkpoint, manifest: Manifest) -> list[list[Source]]:
    def source(name: str) -> Source:
        path = repository.path_of(storage, checkpoint, name)
        return Source(f"{checkpoint.url}/{name}", partial(storage.open_range, path))

    return [[source(shard_name(rank))] for rank in range(len(manifest.shards))]


class Reader:
    def __init__(self, manifest: Manifest, sources: Sequence[Sequence[Source]]) -> None:
        """`sources` has, for each shard, the places that hold it, nearest first."""
        self.manifest = manifest
        self._sources = sources
        self._scratch = threading.local()

    def read(self, spans: Mapping[int, Iterable[Span]]) -> None:
        """Fill the spans of each shard. After an error, their memory holds anything."""
        self._run({rank: self._by_block(wanted) for rank, wanted in spans.items()})

    def check(self, rank: int) -> None:
        self._run({rank: {block: [] for block in range(len(self.manifest.shards[rank].checksums))}})

    def _by_block(self, spans: Iterable[Span]) -> dict[int, list[Span]]:
        size = self.manifest.block_size
        blocks = defaultdict(list)
        for offset, length, address in spans:
            while length:
                block, within = divmod(offset, size)
                step = min(length, size - within)
                blocks[block].append(Span(within, step, address))
                offset, length, address = offset + step, length - step, address + step
        return blocks

    def _run(self, wanted: Mapping[int, Mapping[int, list[Span]]]) -> None:
        requests = [(rank, run, blocks) for rank, blocks in wanted.items() for run in _runs(sorted(blocks))]
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            list(pool.map(lambda request: self._request(*request), requests))

    def _request(self, rank: int, run: range, blocks: Mapping[int, list[Span]]) -> None:
        *nearer, last = self._sources[rank]
        for source in nearer:
            try:
                if not source.has_failed:
                    return self._read_run(source, rank, run, blocks)
            except CheckpointError as error:
                if not source.has_failed:
                    source.has_failed = True
                    logger.warning("%s. Reading from the next place that has it", error)
        self._read_run(last, rank, run, blocks)

    def _read_run(self, source: Source, rank: int, run: range, blocks: Mapping[int, list[Span]]) -> None:
        shard, size = self.manifest.shards[rank], self.manifest.block_size
        try:
            with source.open(run.start * size, min(run.stop * size, shard.size) - run.start * size) as stream:
                for block in run:
                    length, spans = min(size, shard.size - block * size), blocks[block]
                    # A block that belongs to one tensor is read straight into it, and hashed while cached.
                    direct = len(spans) == 1 and spans[0].length == length
                    address = spans[0].address if direct else self._scratch_address()
                    view = memoryview((ctypes.c_ubyte * length).from_address(address)).cast("B")
                    if not _read_fully(stream, view):
                        raise CheckpointCorruptError(f"{source.name} is shorter than its {shard.size} bytes")
                    if checksum(view) != shard.checksums[block]:
                        raise CheckpointCorruptError(f"{source.name} fails its checksum in block {block}")
                    for span in () if direct else spans:
                        ctypes.memmove(span.address, address + span.offset, span.length)
        except FileNotFoundError:
            raise CheckpointCorruptError(f"{source.name} is missing") from None
        except OSError as error:
            raise CheckpointCorruptError(f"{source.name} could not be read: {error}") from error

    def _scratch_address(self) -> int:
        if not hasattr(self._scratch, "block"):
            self._scratch.block = ctypes.create_string_buffer(self.manifest.block_size)
        return ctypes.addressof(self._scratch.block)


class MemoryStream(AbstractContextManager["MemoryStream"]):
    """Reads another process's shared memory without mapping it."""

    def __init__(self, fd: int, offset: int) -> None:
        self._fd, self._offset = fd, offset

    def readinto(self, view: memoryview) -> int:
        count = os.preadv(self._fd, [view], self._offset)
        self._offset += count
        return count

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)


def _read_fully(stream: Any, view: memoryview) -> bool:
    while view and (count := stream.readinto(view)):
        view = view[count:]
    return not view


def _runs(blocks: list[int]) -> Iterator[range]:
    for _, group in groupby(enumerate(blocks), key=lambda pair: pair[1] - pair[0]):
        consecutive = [block for _, block in group]
        end = consecutive[-1] + 1
        for first in range(consecutive[0], end, BLOCKS_PER_REQUEST):
            yield range(first, min(first + BLOCKS_PER_REQUEST, end))
