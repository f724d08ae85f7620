"""The thread, in one rank, that hears what every rank submits and tells the members when to start."""

import json
import secrets
import selectors
import socket
import threading
from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from outlast.parallel.collectives.errors import Fault
from outlast.parallel.collectives.order import Order, Start
from outlast.parallel.collectives.wire import Line

FAULT_KEY = "fault"
_LONGEST_GREETING = 1024


class Hub:
    """Serves until the first fault. A rank's going is one."""

    def __init__(
        self, listener: socket.socket, token: str, store: dist.Store, rank: int, world_size: int
    ) -> None:
        self._listener, self._token, self._store, self._rank = listener, token, store, rank
        self._order = Order(world_size)
        self._ranks: dict[Line, int] = {}
        self._lines: dict[int, Line] = {}
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._starts: defaultdict[int, list[int]] = defaultdict(list)
        self.thread = threading.Thread(target=self._serve, name="outlast-collectives-hub", daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        try:
            while not (fault := self._take_turn()):
                pass
            if fault.kind != "lost":
                with suppress(RuntimeError):  # For ranks that have yet to connect.
                    self._store.set(FAULT_KEY, json.dumps(fault))
            for rank in self._own_last(self._lines):
                self._lines[rank].send(fault)
        finally:
            for key in self._selector.get_map().values():
                (key.data.socket if key.data else self._listener).close()
            self._selector.close()

    def _take_turn(self) -> Fault | None:
        fault = None
        for key, _ in self._selector.select():
            if key.data is None:
                with suppress(ConnectionError):
                    line = Line(self._listener.accept()[0])
                    self._selector.register(line.socket, selectors.EVENT_READ, line)
            elif fault := self._hear(key.data):
                break
        for rank in self._own_last(self._starts):
            self._lines[rank].send(*self._starts.pop(rank))
        return fault

    def _own_last(self, ranks: dict[int, Any]) -> list[int]:
        """This process may end as soon as it is told."""
        return sorted(ranks, key=self._rank.__eq__)

    def _hear(self, line: Line) -> Fault | None:
        messages = line.receive() if line in self._ranks else self._greet(line)
        if (rank := self._ranks.get(line)) is None:
            return None
        if messages is None:
            return Fault("lost", f"Rank {rank} is gone")
        for verb, *details in messages:
            outcome = Fault(*details) if verb == "fail" else getattr(self._order, verb)(rank, *details)
            if isinstance(outcome, Start):
                for member, ticket in outcome.tickets.items():
                    self._starts[member].append(ticket)
            elif outcome:
                return outcome
        return None

    def _greet(self, line: Line) -> list[Any]:
        """Admit a rank, which knows the token from the store, and drop anybody else."""
        with suppress(ValueError, TypeError, RecursionError):
            messages = line.receive()
            if messages == [] and len(line.unread) < _LONGEST_GREETING:
                return []
            (token, rank), *rest = messages or []
            if secrets.compare_digest(token, self._token):
                self._ranks[line], self._lines[rank] = rank, line
                return rest
        self._selector.unregister(line.socket)
        line.socket.close()
        return []
