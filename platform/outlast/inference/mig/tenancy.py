"""Who has a slice, as its node knows it.

The driver learns of a process only once it starts CUDA, which may be minutes after it was given its slice. So
a worker holds this lock for as long as it lives, and the partitioner while it destroys. The lock is a name
among the kernel's abstract sockets, which no crash can leave behind.
"""

import asyncio
import errno
import socket
from pathlib import Path

_PREFIX = "outlast-slice-"
_RETRY_S = 0.1


def try_to_hold(uuid: str) -> socket.socket | None:
    """The slice is held until the result is closed. None if another holds it."""
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0{_PREFIX}{uuid}")
    except OSError as error:
        lock.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return lock


async def hold(uuid: str) -> socket.socket:
    """Waits for the slice's last holder, which may still be ending."""
    while (lock := try_to_hold(uuid)) is None:
        await asyncio.sleep(_RETRY_S)
    return lock


def held() -> set[str]:
    names = (line.rpartition(b" @")[2] for line in Path("/proc/net/unix").read_bytes().splitlines())
    return {name[len(_PREFIX) :].decode() for name in names if name.startswith(_PREFIX.encode())}
