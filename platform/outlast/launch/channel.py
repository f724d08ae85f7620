"""Messages, with open files attached, between processes of one user on one machine."""

import asyncio
import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

MOST_ATTACHMENTS = 4


class Message(NamedTuple):
    body: dict[str, Any]
    fds: list[int]


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def new_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def socket_name(address: str) -> str:
    """An abstract name leaves no file behind. It has no permissions either: see `is_same_user`."""
    return f"\0{address}"


def is_same_user(channel: socket.socket) -> bool:
    credentials = struct.Struct("iII")
    _, uid, _ = credentials.unpack(
        channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    )
    return uid == os.geteuid()


def send(channel: socket.socket, body: dict[str, Any], fds: Sequence[int] = ()) -> None:
    # The body travels as a file in memory, so that one of any size goes in one piece and without blocking.
    with open(os.memfd_create("message"), "w") as file:
        file.write(json.dumps(body))
        file.seek(0)
        socket.send_fds(channel, [b"."], [file.fileno(), *fds])


def receive(channel: socket.socket) -> Message | None:
    """The next message, or None once the other side has gone."""
    try:
        _, fds, _, _ = socket.recv_fds(channel, 1, 1 + MOST_ATTACHMENTS)
    except ConnectionResetError:
        # The other side left mail unread. What it sent before going can still be read.
        return receive(channel)
    if not fds:
        return None
    for fd in fds:
        os.set_inheritable(fd, False)
    with open(fds[0]) as file:
        return Message(json.load(file), fds[1:])


async def next_body(channel: socket.socket) -> dict[str, Any] | None:
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(channel.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(channel.fileno())
    message = receive(channel)
    return message.body if message else None
