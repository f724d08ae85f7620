"""The process beside a trainer that holds its snapshots, copies them to a partner and uploads them."""

import logging
import os
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from outlast_checkpoint.keeper.wire import Channel, listen

logger = logging.getLogger("outlast_checkpoint")

OnEvent = Callable[[dict[str, Any]], None]

_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from outlast_checkpoint.keeper.server import main; main(*map(int, sys.argv[2:]))"
)


class Keeper:
    """A running keeper. It ends with the process that started it, and its memory goes with it."""

    def __init__(self, address: str, control: Channel, process: Any, on_event: OnEvent | None) -> None:
        self.address = address
        self.pid: int = process.pid if process else os.getpid()
        self._control = control
        self._process = process
        self._on_event = on_event
        self._numbers = count()
        self._flushes: dict[int, Future[bool]] = {}
        self._ended = threading.Event()
        self._closing = False
        threading.Thread(target=self._listen, name="keeper-events", daemon=True).start()

    @classmethod
    def start(
        cls,
        host: str,
        node: str,
        token: str,
        on_event: OnEvent | None = None,
        *,
        port: int = 0,
        name: str = "",
        in_thread: bool = False,
    ) -> "Keeper":
        """Returns at once: the address accepts connections before the process is ready for them.

        `on_event` is called from a thread with a dict of `type` ("committed", "failed", "warning", or
        "exited" if the keeper dies), `step` and `message`. `port` and `name` take over a dead keeper's
        address. `in_thread` is for filesystems that exist only in this process.
        """
        if not token:
            raise ValueError("A keeper needs a token: it serves snapshots to whoever presents it")
        address, listeners = listen(node, host, port, name)
        ours, theirs = socket.socketpair()
        control = Channel(ours)
        control.send({"address": str(address), "token": token})
        if in_thread:
            from outlast_checkpoint.keeper.server import serve

            threading.Thread(target=serve, args=(theirs, listeners), name="keeper", daemon=True).start()
            return cls(str(address), control, None, on_event)
        fds = [theirs.fileno(), *(listener.fileno() for listener in listeners)]
        home = str(Path(__file__).parents[2])
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, home, str(os.getpid()), *map(str, fds)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=fds,
                env={**os.environ, "MALLOC_ARENA_MAX": "2"},  # or each thread keeps an upload part's worth
            )
        finally:
            for end in (theirs, *listeners):
                end.close()
        return cls(str(address), control, process, on_event)

    @property
    def alive(self) -> bool:
        return not self._ended.is_set()

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until no save is in flight. False if the time ran out or the keeper has died."""
        number = next(self._numbers)
        flushed = self._flushes[number] = Future()
        try:
            self._control.send({"flush": number})
            return self.alive and flushed.result(timeout)
        except OSError:
            return False
        finally:
            del self._flushes[number]

    def close(self) -> None:
        """End it now, whatever it is doing: a save that is cut short leaves no checkpoint."""
        self._closing = True
        if self._process:
            self._process.kill()
            self._process.wait()
        with suppress(OSError):
            self._control.socket.shutdown(socket.SHUT_RDWR)
        self._ended.wait()

    def __enter__(self) -> "Keeper":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _listen(self) -> None:
        with suppress(OSError), self._control:
            while self._control.is_ready(select.POLLIN, None):
                fields = self._control.receive().fields
                if "flushed" not in fields:
                    self._report(fields)
                elif flushed := self._flushes.get(fields["flushed"]):
                    flushed.set_result(True)
        if self._process:
            self._process.wait()
        self._ended.set()
        for flushed in list(self._flushes.values()):
            if not flushed.done():
                flushed.set_result(False)
        if not self._closing:
            self._report({"type": "exited", "step": None, "message": f"The keeper (pid {self.pid}) has died"})

    def _report(self, event: dict[str, Any]) -> None:
        try:
            if self._on_event:
                self._on_event(event)
        except Exception:
            logger.exception("on_event failed")
