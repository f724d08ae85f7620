"""This rank's dealings with the hub. A session lasts for as long as the default group, or until a fault."""

import json
import os
import secrets
import select
import socket
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import torch.distributed as dist

from outlast.parallel.collectives import wire
from outlast.parallel.collectives.errors import Fault
from outlast.parallel.collectives.handle import Books, Handle
from outlast.parallel.collectives.hub import FAULT_KEY, Hub
from outlast.parallel.collectives.launcher import Launcher
from outlast.parallel.collectives.operations import Operation
from outlast.parallel.collectives.threads import are_all_stuck
from outlast.trainer.named_waits import named_waits

_TICK_S = 0.1
_STUCK_S = 0.5
"""A thread that was woken a moment ago may not have moved yet."""
_ANSWER_S = 5.0
_CONNECT_S = 60.0


class Session:
    def __init__(self) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.world = range(self.world_size)
        self.books = Books()
        self.timeout_s: float | None = None
        self._group = weakref.ref(dist.distributed_c10d._get_default_group())
        self._tickets = count()
        self._pending: dict[int, tuple[Handle, Sequence[int]]] = {}
        self._submitters: set[int] = set()
        self._sending = threading.RLock()
        self._hub: Hub | None = None
        self._host = self.rank
        self._line: wire.Line | None = None
        self._said: list[Any] = []
        self._free_at = self._gave_up_at = time.monotonic()
        self._store: Any = dist.distributed_c10d._get_default_store()
        token = ""
        try:
            token = self._join()
        except (dist.DistError, ConnectionError, TimeoutError) as error:
            self.books.fault = self._stored_fault(
                f"Rank {self._host} or the store cannot be reached: {error}"
            )
        self._launcher = Launcher(dist.PrefixStore(token, self._store), self.rank, self.report)
        self._listener = threading.Thread(target=self._listen, name="outlast-collectives", daemon=True)
        self._listener.start()

    def _join(self) -> str:
        """The first rank to come is the hub, so that no group waits for a rank that is not in it."""
        # torchrun keeps its store from one attempt to the next. The platform does not, and there a newcomer
        # counts more restarts than the survivors.
        restarts = "" if named_waits.watched else os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        attempt = f"outlast/collectives/{restarts}"
        self._store = self._store.clone()
        number = self._store.add(f"{attempt}/sessions/{self.rank}", 1)
        self._store = dist.PrefixStore(f"{attempt}/{number}", self._store)
        listener, host = wire.listen(self._store)
        offer = json.dumps([self.rank, host, listener.getsockname()[1], secrets.token_hex(16)])
        self._host, host, port, token = json.loads(self._store.compare_set("hub", "", offer))
        if self._host == self.rank:
            self._hub = Hub(listener, token, self._store, self.rank, self.world_size)
        else:
            listener.close()
        self._line = wire.Line(socket.create_connection((host, port), _CONNECT_S))
        self._line.send([token, self.rank])
        return str(token)

    def _stored_fault(self, otherwise: str) -> Fault:
        with suppress(RuntimeError):
            if self._store.check([FAULT_KEY]):
                return Fault(*json.loads(self._store.get(FAULT_KEY)))
        return Fault("lost", otherwise)

    @property
    def is_current(self) -> bool:
        group = self._group()
        return group is not None and group is dist.distributed_c10d._world.default_pg

    @property
    def has_lost_peer(self) -> bool:
        return self.books.fault is not None and self.books.fault.kind == "lost"

    def submit(
        self, block: object, name: str, members: Sequence[int], operation: Operation, result: Any
    ) -> Handle:
        handle = Handle(f"{operation.signature['operation']} {name!r}", operation, result, self.books)
        handle._key, thread = (name, members), threading.get_ident()
        with self.books.lock:
            if self.books.senders.get(handle._key, (None, thread))[1] != thread:
                raise ValueError(
                    f"Another thread has submitted {name!r} and nothing has waited for it, so the ranks "
                    "could pair the two differently. Give each its own name"
                )
            self.books.senders[handle._key] = handle, thread
            self.books.unclaimed[handle] = block
        self._submitters.add(thread)
        group = None if members is self.world else members
        return self._enter(handle, members, "submit", name, group, operation.signature)

    def close_block(self, is_exiting: bool) -> None:
        self._say("close", is_exiting)

    def leave(self) -> Handle:
        return self._enter(
            Handle("the end of a Collectives block", None, None, self.books), self.world, "leave"
        )

    def _enter(self, handle: Handle, members: Sequence[int], verb: str, *details: Any) -> Handle:
        with self._sending:
            named_waits.submitted += 1
            handle._ticket = next(self._tickets)
            with self.books.lock:
                if self.books.fault:
                    handle._decide([], self.books.fault)
                    return handle
                self._pending[handle._ticket] = handle, members
            self._say(verb, handle._ticket, *details)
        return handle

    def report(self, fault: Fault) -> None:
        self._say("fail", *fault)

    def _say(self, *message: Any) -> None:
        if self._line:
            with self._sending:
                self._line.send(message)
                self._said = list(message)

    def _listen(self) -> None:
        if not self._line:
            return
        fault = Fault("broken", f"Rank {self.rank} stopped listening for collectives")
        try:
            fault = self._follow_hub(self._line)
        finally:
            with self.books.lock:
                self.books.fault = fault
                for handle, _ in self._pending.values():
                    handle._decide([], fault)
                self._pending.clear()
            self._launcher.stop(fault)
            self._line.hang_up()

    def _follow_hub(self, line: wire.Line) -> Fault:
        poller = select.poll()
        poller.register(line.socket, select.POLLIN)
        look_at = time.monotonic() + _TICK_S
        while True:
            if poller.poll(_TICK_S * 1000):
                if (messages := line.receive()) is None:
                    return self._stored_fault(f"Rank {self._host} is gone")
                for message in messages:
                    if not isinstance(message, int):
                        return Fault(*message)
                    self._launcher.start(*self._pending.pop(message))
            if (now := time.monotonic()) >= look_at:
                look_at = now + _TICK_S
                # A thread that is sending is not stuck, and this one must not wait for it.
                if self._sending.acquire(blocking=False):
                    try:
                        if fault := self._look_at_waits(now):
                            return fault
                    finally:
                        self._sending.release()

    def _look_at_waits(self, now: float) -> Fault | None:
        waiting = self.books.waiting.copy()
        unstarted = sorted((since, ticket) for ticket, since in waiting.values() if ticket in self._pending)
        if not unstarted:
            return None
        waited_s = now - unstarted[0][0]
        self._free_at = max(self._free_at, unstarted[-1][0])
        if len(unstarted) < len(waiting) or not are_all_stuck(waiting, self._submitters):
            self._free_at = now
        if self.timeout_s is not None and waited_s > self.timeout_s:
            if self._said[:2] != ["give_up", unstarted[0][1]]:
                self._say("wait", [ticket for _, ticket in unstarted], False)
                self._say("give_up", unstarted[0][1], self.timeout_s)
                self._gave_up_at = now
            elif now - self._gave_up_at > _ANSWER_S:
                label = self._pending[unstarted[0][1]][0]._label
                return Fault(
                    "timeout",
                    f"Rank {self.rank} waited {self.timeout_s:g} s for {label}, "
                    f"and rank {self._host}, which keeps the order, does not answer",
                )
        elif waited_s > _TICK_S:
            report = ["wait", [ticket for _, ticket in unstarted], now - self._free_at > _STUCK_S]
            if report != self._said:
                self._say(*report)
        return None

    def fail(self, fault: Fault) -> None:
        """The hub may be in this process, and must tell the others before that ends."""
        self.report(fault)
        self._listener.join(_ANSWER_S)

    def close(self) -> None:
        if self._line:
            self._line.hang_up()
            self._listener.join(_ANSWER_S)
            self._line.socket.close()
        if self._hub:
            self._hub.thread.join(_ANSWER_S)
        self._launcher.close(list(self.books.unclaimed), self.has_lost_peer)
