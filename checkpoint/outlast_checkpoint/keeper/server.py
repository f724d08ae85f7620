"""The keeper's process: a thread for each connection, and one for each save in flight."""

import gc
import hmac
import json
import os
import select
import signal
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from outlast_checkpoint import errors
from outlast_checkpoint.catalog import session_of
from outlast_checkpoint.errors import CheckpointError, SaveInterruptedError
from outlast_checkpoint.keeper.holdings import Holdings, Part
from outlast_checkpoint.keeper.save import Board, Save
from outlast_checkpoint.keeper.wire import TICK_S, Address, Channel, Message
from outlast_checkpoint.memory import SharedMemory

if TYPE_CHECKING:
    from outlast_checkpoint.storage import Storage

GREETING_LIMIT = 4096
BOARDS_KEPT = 64
PARENT_CHECK_S = 0.5


@dataclass(eq=False)
class Trainer:
    channel: Channel
    url: str
    session: str = ""
    parts: dict[int, Part] = field(default_factory=dict)
    """The latest in each of its slots."""
    gone: threading.Event = field(default_factory=threading.Event)


class Server:
    def __init__(self, control: Channel, address: Address, token: str, owns_environment: bool) -> None:
        self._control = control
        self._address = address
        self._token = token
        self._owns_environment = owns_environment
        self._holdings: dict[str, Holdings] = defaultdict(Holdings)
        self._storages: dict[str, Storage] = {}
        self._trainers: list[Trainer] = []
        self._boards: dict[str, Board] = {}
        self._last_to_storage: dict[str, Board] = {}
        self._in_flight: set[Part] = set()
        self._next_save: dict[str, float] = {}
        """For each session, the lowest number that a save here can still have."""
        self._changed = threading.Condition()

    def flush(self, number: int) -> None:
        self._catch_up()
        with self._changed:
            self._changed.wait_for(lambda: not self._in_flight)
        self._control.send({"flushed": number})

    def converse(self, connection: socket.socket) -> None:
        with suppress(OSError, ValueError, RecursionError), Channel(connection) as channel:
            if not self._is_welcome(channel):
                return
            while True:
                message = channel.receive()
                if message.fields["op"] == "attach" and channel.is_local:
                    self._serve_trainer(Trainer(channel, message.fields["url"]))
                    return
                try:
                    self._answer(channel, message)
                except CheckpointError as error:
                    channel.send({"error": errors.to_json(error)})

    def _is_welcome(self, channel: Channel) -> bool:
        if channel.is_local:
            return channel.is_own_user()
        greeting = channel.receive(GREETING_LIMIT).fields
        expected = {"token": self._token, "keeper": self._address.name}
        return hmac.compare_digest(json.dumps(greeting), json.dumps(expected))

    def _answer(self, channel: Channel, message: Message) -> None:
        request = message.fields
        if request["op"] == "board":
            channel.send(self._read_board(request["snapshot"], request["rank"], request["phase"]))
            return
        holdings = self._holdings[request["url"]]
        match request["op"]:
            case "inventory":
                self._catch_up()
                channel.send({"heads": holdings.heads()})
            case "hold":
                self._hold_copy(channel, message, holdings)
            case "describe":
                part = holdings.find(request["snapshot"], request["rank"])
                channel.send(part.measured(), part.description)
            case "share" if channel.is_local:
                channel.send({}, fd=holdings.find(request["snapshot"], request["rank"]).memory.fd)
            case "read":
                part = holdings.find(request["snapshot"], request["rank"])
                channel.send({})
                channel.send_memory(part.memory.fd, request["offset"], request["length"])
            case unknown:
                raise CheckpointError(f"A keeper does not know the request {unknown!r}")

    def _read_board(self, snapshot: str, rank: int, phase: str) -> dict[str, Any]:
        session, _, number = snapshot.partition(".")

        def is_never_coming() -> bool:
            return int(number) < self._next_save.get(session, 0)

        with self._changed:
            self._changed.wait_for(lambda: snapshot in self._boards or is_never_coming(), TICK_S)
            board = self._boards.get(snapshot)
            if board is None and is_never_coming():
                raise SaveInterruptedError(f"Rank {rank} left or went on without making this snapshot")
        return board.read(phase, TICK_S) if board else {"arrived": False}

    def _hold_copy(self, channel: Channel, message: Message, holdings: Holdings) -> None:
        offer, size = message.fields, message.fields["head"]["size"]
        with ThreadPoolExecutor(1) as pool:  # claiming many gigabytes outlasts the sender's patience
            allocation = pool.submit(holdings.memory_for_copy, offer["source"], offer["still_held"], size)
            while not wait([allocation], 1).done:
                channel.send({"busy": True})
        part = Part(
            offer["head"], message.data, allocation.result(), offer["source"], checksums=offer["checksums"]
        )
        channel.send({})
        channel.readinto(part.memory.view[:size])
        part.hashed.set()
        holdings.add(part)
        channel.send({})

    def _catch_up(self) -> None:
        """A trainer that has just died may have handed over a snapshot that is still in its socket."""
        for trainer in self._trainers:
            with suppress(ValueError):  # already closed
                if trainer.channel.is_ready(select.POLLHUP, 0):
                    trainer.gone.wait()

    def _serve_trainer(self, trainer: Trainer) -> None:
        trainer.channel.patience = lambda: float("inf")
        with self._changed:
            self._trainers = [*self._trainers, trainer]
        try:
            _tell(trainer.channel, {"type": "attached", "token": self._token})
            while trainer.channel.is_ready(select.POLLIN, None):
                self._obey(trainer, trainer.channel.receive())
        finally:
            with self._changed:
                self._trainers = [other for other in self._trainers if other is not trainer]
                if all(other.session != trainer.session for other in self._trainers):
                    self._advance(trainer.session, float("inf"))
                trainer.gone.set()
                for part in trainer.parts.values():
                    part.in_use = part in self._in_flight
                trainer.parts.clear()
            self._holdings[trainer.url].prune()

    def _obey(self, trainer: Trainer, message: Message) -> None:
        request, holdings = message.fields, self._holdings[trainer.url]
        match request["op"]:
            case "ping":
                _tell(trainer.channel, {"type": "pong", "number": request["number"]})
            case "join":
                with self._changed:
                    self._advance(trainer.session, float("inf"))
                    trainer.session = holdings.session = request["session"]
                    if request.get("again"):  # it gave this keeper up for lost, and has come back
                        self._next_save.pop(trainer.session, None)
                    self._advance(trainer.session, request["next_save"])
            case "skip":
                self._advance(trainer.session, request["next_save"])
            case "overwriting" if request["slot"] in trainer.parts:
                holdings.drop(trainer.parts[request["slot"]])
                if not request["same_memory"]:
                    del trainer.parts[request["slot"]]
            case "restored":
                holdings.note_newest(request["snapshot"], time.monotonic())
            case "save":
                self._begin_save(trainer, message, holdings)

    def _advance(self, session: str, next_save: float) -> None:
        with self._changed:
            self._next_save[session] = max(next_save, self._next_save.get(session, 0))
            self._changed.notify_all()

    def _begin_save(self, trainer: Trainer, message: Message, holdings: Holdings) -> None:
        request, fd = message.fields, message.fd
        assert fd is not None, "a save comes with its memory"
        earlier = trainer.parts.get(request["slot"])
        if earlier and earlier.memory.inode == os.fstat(fd).st_ino:
            os.close(fd)
            memory = earlier.memory  # mapping it again would fault in every page again
        else:
            memory = SharedMemory(fd)
        part = Part(request["head"], message.data, memory, in_use=True)
        save = Save(part, request, holdings, self._token, lambda event: self._report(trainer, event))
        number = int(part.snapshot.partition(".")[2])
        with self._changed:
            if number < self._next_save[session_of(part.snapshot)]:
                save.refuse("This generation has already ended here. Give each new Group a later generation")
                return
            trainer.parts[request["slot"]] = part
            holdings.add(part)
            self._in_flight.add(part)
            self._boards[part.snapshot] = save.board
            for snapshot in [key for key, board in self._boards.items() if board.closed.is_set()][
                :-BOARDS_KEPT
            ]:
                del self._boards[snapshot]
            self._advance(trainer.session, number + 1)
            previous = self._last_to_storage.get(trainer.url)
            if request["durable"]:
                self._last_to_storage[trainer.url] = save.board

        def run() -> None:
            try:
                save.run(lambda: self._storage(trainer.url, request["storage"]), previous)
            finally:
                with self._changed:
                    part.in_use = not trainer.gone.is_set()
                    holdings.prune()
                    self._in_flight.remove(part)
                    self._changed.notify_all()
                if save.board.error:
                    gc.collect()  # tracebacks refer to the snapshot's memory, in cycles

        _spawn(run)

    def _storage(self, url: str, settings: dict[str, Any]) -> "Storage":
        # Credentials are the trainer's, and it may renew them.
        renewed = self._owns_environment and settings["environment"] != os.environ
        if renewed:
            for name in os.environ.keys() - settings["environment"].keys():
                os.environ.pop(name, None)
            os.environ.update(settings["environment"])
        from outlast_checkpoint.storage import storage_at

        storage = self._storages.get(url)
        if storage is None or storage.options != settings["options"]:
            storage = self._storages[url] = storage_at(url, settings["options"])
        storage.retry_for = settings["retry_for"]
        if renewed:
            storage.disconnect()
        return storage

    def _report(self, trainer: Trainer, event: dict[str, Any]) -> None:
        if event["message"]:
            _tell(self._control, event)
        _tell(trainer.channel, event)


def _tell(channel: Channel, fields: dict[str, Any]) -> None:
    with suppress(OSError, ValueError):  # its death must not stop what it asked for
        channel.send(fields)


def _spawn(target: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=target, args=arguments, daemon=True).start()


def serve(starter: socket.socket, listeners: list[socket.socket], parent: int | None = None) -> None:
    """Until the starter hangs up or dies. Its forked children may keep its socket open, hence `parent`."""
    control = Channel(starter, lambda: float("inf"))
    settings = control.receive().fields
    server = Server(control, Address.parse(settings["address"]), settings["token"], parent is not None)
    poller = select.poll()
    by_fd = {end.fileno(): end for end in (starter, *listeners)}
    for fd in by_fd:
        poller.register(fd, select.POLLIN)
    with suppress(ConnectionError):
        while parent in (None, os.getppid()):
            for fd, _ in poller.poll(PARENT_CHECK_S * 1000):
                if by_fd[fd] is starter:
                    _spawn(server.flush, control.receive().fields["flush"])
                else:
                    with suppress(OSError):
                        _spawn(server.converse, by_fd[fd].accept()[0])
    for end in by_fd.values():
        end.close()


def main(parent: int, *fds: int) -> None:
    # Ctrl-C and preemption signal the whole process group, and the trainer may answer with a last save.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    starter, *listeners = (socket.socket(fileno=fd) for fd in fds)
    serve(starter, listeners, parent)
    os._exit(0)
