"""Lines of JSON between the ranks and their hub, and where the hub listens."""

import ipaddress
import json
import os
import socket
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import psutil
import torch.distributed as dist

_open: WeakSet[socket.socket] = WeakSet()
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Line:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _open.add(connection)
        self.socket = connection
        self.unread = b""

    def send(self, *messages: Any) -> None:
        """A broken line shows when it is read."""
        with suppress(OSError):
            self.socket.sendall(("\n".join(map(_encode, messages)) + "\n").encode())

    def receive(self) -> list[Any] | None:
        """The messages that one read completes. None at the end."""
        try:
            data = self.socket.recv(1 << 16)
        except OSError:
            return None
        if not data:
            return None
        whole, _, self.unread = (self.unread + data).rpartition(b"\n")
        return json.loads("[" + whole.decode().replace("\n", ",") + "]")

    def hang_up(self) -> None:
        """Also wakes a thread that is reading."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


def listen(store: dist.Store) -> tuple[socket.socket, str]:
    """A listening socket, and the host by which the other ranks can reach it."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        addresses = psutil.net_if_addrs()[interface]
        host = min((each.family, each.address) for each in addresses if each.family != psutil.AF_LINK)[1]
    elif isinstance(store, dist.TCPStore):
        host = store.host
    else:
        host = "127.0.0.1" if isinstance(store, dist.HashStore) else socket.gethostname()
    # Connecting a datagram socket sends nothing, and shows which of our addresses leads there.
    family, _, _, _, place = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(place)
        bound = reachable = probe.getsockname()[0]
    if ipaddress.ip_address(bound).is_loopback and host not in ("localhost", place[0]):
        bound, reachable = "", host  # Debian maps a machine's name to loopback, but only on that machine.
    listener = socket.create_server((bound, 0), family=family, backlog=4096)
    _open.add(listener)
    return listener, reachable


def _close_in_child() -> None:
    """Or a DataLoader's worker would keep the line of a dead rank open."""
    for each in list(_open):
        each.close()


os.register_at_fork(after_in_child=_close_in_child)
