"""Addresses and messages: JSON, then optional bytes, with an optional file descriptor on a Unix socket."""

import errno
import json
import os
import secrets
import select
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from outlast_checkpoint import errors

T = TypeVar("T")

TICK_S = 0.25
SILENCE_LIMIT_S = 30.0
MESSAGE_LIMIT = 1 << 32

_SIZES = struct.Struct("!IQ")
_CREDENTIALS = struct.Struct("3i")


class Address(NamedTuple):
    node: str
    host: str
    port: int
    name: str

    @classmethod
    def parse(cls, text: str) -> "Address":
        node, _, rest = text.rpartition("@")
        place, _, name = rest.partition("/")
        host, _, port = place.rpartition(":")
        if not (name and port.isdigit()):
            raise ValueError(f"{text!r} is not a keeper's address")
        return cls(node, host, int(port), name)

    def __str__(self) -> str:
        return f"{self.node}@{self.host}:{self.port}/{self.name}"

    @property
    def unix(self) -> str:
        return f"\0outlast-keeper-{self.name}"


def listen(node: str, host: str, port: int = 0, name: str = "") -> tuple[Address, list[socket.socket]]:
    family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
    network = socket.create_server((host, port), family=family, backlog=4096)
    address = Address(node, host, network.getsockname()[1], name or secrets.token_hex(8))
    return address, [network, socket.create_server(address.unix, family=socket.AF_UNIX, backlog=4096)]


class Message(NamedTuple):
    fields: dict[str, Any]
    data: bytes
    fd: int | None


class Channel:
    """Every wait raises TimeoutError once the other side has been silent for `patience()` seconds."""

    def __init__(self, connection: socket.socket, patience: Callable[[], float] = lambda: SILENCE_LIMIT_S):
        connection.setblocking(False)
        self.socket = connection
        self.patience = patience
        self.is_local = connection.family == socket.AF_UNIX
        self._sending = threading.Lock()
        if not self.is_local:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    def to_local(cls, address: Address) -> "Channel":
        channel = cls(socket.socket(socket.AF_UNIX))
        try:
            channel.socket.connect(address.unix)
            if not channel.is_own_user():
                raise ConnectionRefusedError("the keeper belongs to another user")
        except OSError:
            channel.close()
            raise
        return channel

    @classmethod
    def to_remote(cls, address: Address, token: str, patience: Callable[[], float]) -> "Channel":
        family, kind, _, _, place = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0]
        channel = cls(socket.socket(family, kind), patience)
        try:
            if (code := channel.socket.connect_ex(place)) not in (0, errno.EINPROGRESS):
                raise OSError(code, os.strerror(code))
            channel.send({"token": token, "keeper": address.name})
        except OSError:
            channel.close()
            raise
        return channel

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.socket.close()

    def is_own_user(self) -> bool:
        peer = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return _CREDENTIALS.unpack(peer)[1] == os.geteuid()

    def is_ready(self, event: int, timeout: float | None) -> bool:
        poller = select.poll()
        poller.register(self.socket, event)
        return bool(poller.poll(None if timeout is None else timeout * 1000))

    def send(self, fields: dict[str, Any], data: bytes = b"", fd: int | None = None) -> None:
        text = json.dumps(fields).encode()
        opening = _SIZES.pack(len(text), len(data)) + text
        with self._sending:
            if fd is not None:
                sent = self._persist(select.POLLOUT, socket.send_fds, self.socket, [opening], [fd])
                opening = opening[sent:]
            for rest in (memoryview(opening), memoryview(data)):
                while rest:
                    rest = rest[self._persist(select.POLLOUT, self.socket.send, rest, socket.MSG_NOSIGNAL) :]

    def send_memory(self, fd: int, offset: int, length: int) -> None:
        end = offset + length
        while offset < end:
            sent = self._persist(select.POLLOUT, os.sendfile, self.socket.fileno(), fd, offset, end - offset)
            if not sent:
                raise ConnectionError("the snapshot is shorter than the range asked for")
            offset += sent

    def receive(self, limit: int = MESSAGE_LIMIT) -> Message:
        first, fds, _, _ = self._persist(select.POLLIN, socket.recv_fds, self.socket, _SIZES.size, 1)
        try:
            text_size, data_size = _SIZES.unpack(first + self._read(_SIZES.size - len(first)))
            if text_size + data_size > limit:
                raise ConnectionError(f"a message of {text_size + data_size} bytes is over the limit")
            return Message(json.loads(self._read(text_size)), self._read(data_size), fds[0] if fds else None)
        except BaseException:
            for fd in fds:
                os.close(fd)
            raise

    def reply(self) -> Message:
        """The next message, or the error that it carries."""
        message = self.receive()
        if "error" in message.fields:
            raise errors.from_json(message.fields["error"])
        return message

    def ask(self, fields: dict[str, Any], data: bytes = b"") -> Message:
        self.send(fields, data)
        return self.reply()

    def readinto(self, view: memoryview) -> int:
        rest = view
        while rest:
            if not (count := self._persist(select.POLLIN, self.socket.recv_into, rest)):
                raise ConnectionError("the connection was closed")
            rest = rest[count:]
        return len(view)

    def _read(self, size: int) -> bytes:
        data = bytearray(size)
        self.readinto(memoryview(data))
        return bytes(data)

    def _persist(self, event: int, operation: Callable[..., T], *arguments: Any) -> T:
        # Ticks are counted, not the clock: time for which this process was stopped is no one's silence.
        silence = 0.0
        while True:
            try:
                return operation(*arguments)
            except BlockingIOError:
                if not self.is_ready(event, TICK_S):
                    silence += TICK_S
                if silence > self.patience():
                    raise TimeoutError(f"no answer for {silence:.0f} s") from None
