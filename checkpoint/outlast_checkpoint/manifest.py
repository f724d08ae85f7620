"""The manifest, which says what a checkpoint holds and where each byte is. See docs/checkpoint-format.md."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import xxhash

from outlast_checkpoint.boxes import Box
from outlast_checkpoint.errors import CheckpointCorruptError, CheckpointError

FORMAT = "outlast-checkpoint"
VERSION = 1
FILE_NAME = "manifest.json"
BLOCK_SIZE = 1 << 20

_OPENING = b'{"checksum":"%s",'
_OPENING_SIZE = len(_OPENING % bytes(16))


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64(data).hexdigest()


def block_checksums(data: memoryview) -> list[str]:
    return [checksum(data[start : start + BLOCK_SIZE]) for start in range(0, len(data), BLOCK_SIZE)]


def shard_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def compact_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False, check_circular=False).encode()


class Piece(NamedTuple):
    rank: int
    offset: int
    """Of its first byte in that rank's shard."""
    box: Box | None
    """None for the whole tensor."""


@dataclass
class Shard:
    size: int
    checksums: list[str]
    pieces: dict[str, list[Any]]
    state: dict[str, Any]
    """The names whose skeleton on this rank differs from rank 0's."""


@dataclass
class Manifest:
    step: int
    state: dict[str, Any]
    tensors: dict[str, list[Any]]
    shards: list[Shard]
    block_size: int = BLOCK_SIZE
    folder: str = ""
    """The name under which it was committed."""

    @classmethod
    def assemble(cls, step: int, parts: list[tuple[dict[str, Any], bytes]]) -> "Manifest":
        """From each rank's size and checksums, which its keeper found, and its own description."""
        manifest = cls(step, {}, {}, [])
        for rank, (measured, text) in enumerate(parts):
            described = json.loads(text)
            if rank == 0:
                manifest.state, manifest.tensors = described["state"], described["tensors"]
            own = {
                name: node
                for name, node in described["state"].items()
                if name not in manifest.state or manifest.state[name] != node
            }
            manifest.shards.append(Shard(measured["size"], measured["checksums"], described["pieces"], own))
        return manifest

    def encode(self) -> bytes:
        fields = {
            "format": FORMAT,
            "version": VERSION,
            "step": self.step,
            "folder": self.folder,
            "block_size": self.block_size,
            "state": self.state,
            "tensors": self.tensors,
            "shards": [vars(shard) for shard in self.shards],
        }
        rest = compact_json(fields)[1:]
        return _OPENING % checksum(rest).encode() + rest

    @classmethod
    def decode(cls, data: bytes, where: str) -> "Manifest":
        if data[:_OPENING_SIZE] != _OPENING % checksum(memoryview(data)[_OPENING_SIZE:]).encode():
            raise CheckpointCorruptError(f"{where} does not match its checksum")
        fields = json.loads(data)
        if (fields["format"], fields["version"]) != (FORMAT, VERSION):
            raise CheckpointError(
                f"{where} has format version {fields['version']}, and this release reads version {VERSION}. "
                "Upgrade outlast"
            )
        shards = [Shard(**shard) for shard in fields["shards"]]
        return cls(
            fields["step"], fields["state"], fields["tensors"], shards, fields["block_size"], fields["folder"]
        )

    def skeleton_for(self, rank: int) -> dict[str, Any]:
        return self.state | self.shards[rank % len(self.shards)].state

    def pieces_for(self, name: str, rank: int) -> list[Piece]:
        """Of a tensor that several ranks wrote whole, a rank gets its own copy."""
        rank %= len(self.shards)
        own = self.shards[rank].pieces.get(name, ())
        return [Piece(rank, own[0], None)] if len(own) == 1 else self._pieces.get(name, [])

    @cached_property
    def _pieces(self) -> dict[str, list[Piece]]:
        """Where each tensor's parts are. Of a part that several ranks wrote, the first."""
        found: dict[str, dict[Box | None, Piece]] = defaultdict(dict)
        for rank, shard in enumerate(self.shards):
            for name, fields in shard.pieces.items():
                for first in range(0, len(fields), 3):
                    offset, *where = fields[first : first + 3]
                    box = Box(tuple(where[0]), tuple(where[1])) if where else None
                    found[name].setdefault(box, Piece(rank, offset, box))
        return {name: list(pieces.values()) for name, pieces in found.items()}

    def check_coverage(self) -> None:
        for name, (_, shape) in self.tensors.items():
            size = math.prod(shape)
            held = sum(piece.box.volume if piece.box else size for piece in self._pieces.get(name, ()))
            if held != size:
                raise CheckpointError(
                    f"The ranks saved {held} elements of {name}, which has {size}. "
                    "Every rank that holds a part of it must be in the group that saves"
                )
