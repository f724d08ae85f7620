"""A trainer's connection to its keeper."""

import os
import select
import socket
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from outlast_checkpoint.errors import SaveInterruptedError
from outlast_checkpoint.keeper.wire import SILENCE_LIMIT_S, Address, Channel

PING_EVERY_S = 1.0

_links: "weakref.WeakSet[Link]" = weakref.WeakSet()


class Link:
    """`on_event` is called from a thread, last of all with {"type": "lost"}."""

    def __init__(
        self,
        address: Address,
        url: str,
        on_event: Callable[[dict[str, Any]], None],
        is_expecting: Callable[[], bool],
    ) -> None:
        self.address = address
        self.token = ""
        self.is_lost = False
        self._on_event = on_event
        self._is_expecting = is_expecting
        self._numbers = count(1)
        self._answered = 0
        self._awaited = 0
        self._changed = threading.Condition()
        try:
            self._channel = Channel.to_local(address)
        except OSError as error:
            raise self._interrupted(error) from error
        _links.add(self)
        self.send({"op": "attach", "url": url})
        self._listener = threading.Thread(target=self._listen, name="checkpoint-events", daemon=True)
        self._listener.start()

    def send(self, fields: dict[str, Any], data: bytes = b"", fd: int | None = None) -> None:
        try:
            self._channel.send(fields, data, fd)
        except BaseException as error:
            self._hang_up()  # half a message may have gone
            if isinstance(error, OSError | ValueError):
                raise self._interrupted(error) from error
            raise

    def drain(self) -> None:
        """Wait until the keeper has taken in all that was sent, or is lost."""
        number = self._awaited = next(self._numbers)
        with suppress(SaveInterruptedError):
            self.send({"op": "ping", "number": number})
        with self._changed:
            self._changed.wait_for(lambda: self.is_lost or self._answered >= number)

    def close(self) -> None:
        self._hang_up()
        self._listener.join()

    def _hang_up(self) -> None:
        self.is_lost = True
        with suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)

    def _listen(self) -> None:
        try:
            while True:
                self._wait_for_message()
                event = self._channel.receive().fields
                with self._changed:
                    self.token = event.get("token", self.token)
                    self._answered = max(self._answered, event.get("number", 0))
                    self._changed.notify_all()
                self._on_event(event)
        except (OSError, ValueError) as error:
            self.is_lost = True
            self._channel.close()
            self._on_event({"type": "lost", "error": self._interrupted(error)})
        finally:
            with self._changed:
                self.is_lost = True
                self._changed.notify_all()

    def _wait_for_message(self) -> None:
        silence = 0.0
        while not self._channel.is_ready(select.POLLIN, PING_EVERY_S):
            if self._is_expecting() or self._awaited > self._answered:
                self._channel.send({"op": "ping", "number": 0})
                if (silence := silence + PING_EVERY_S) > SILENCE_LIMIT_S:
                    raise TimeoutError(f"no answer for {SILENCE_LIMIT_S:.0f} s")

    def _interrupted(self, error: BaseException) -> SaveInterruptedError:
        return SaveInterruptedError(f"Lost the keeper, the process that holds and uploads snapshots: {error}")


def _let_go_in_child() -> None:
    # Or a DataLoader's processes would hide their trainer's death from its keeper.
    for link in _links:
        link._channel.close()


os.register_at_fork(after_in_child=_let_go_in_child)
