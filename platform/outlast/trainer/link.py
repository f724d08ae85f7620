"""A trainer's line to its worker: reports go up, orders come down, and a pulse beats."""

import faulthandler
import os
import queue
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from outlast.failures import capture
from outlast.trainer.messages import CONTROL_VARIABLE, Membership, Message, Pause, Preempted, Raised, decode
from outlast.trainer.named_waits import named_waits
from outlast.trainer.vitals import Vitals

PULSE_S = 0.5
STACK_SIGNAL = signal.SIGRTMAX - 3
"""Makes a trainer print every thread's stack, even while C code holds the interpreter."""


class Link:
    def __init__(self, name: str) -> None:
        self.vitals = Vitals()
        named_waits.watched = True
        self.membership: Membership | None = None
        """The newest one ordered."""
        self.pause_generation = -1
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        """Rung for each order. Whatever else the main thread waits for rings it too."""
        self.on_superseded: Callable[[], None] | None = None
        """Called from another thread, for a main thread that may be unable to hear the bell."""
        self.exits_with_error = False
        self._deferred: Message | None = None
        self._sending = threading.RLock()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(f"\0{name}")
        # The interpreter writes each signal that the script handles here, whoever installed the handler.
        self._signals, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)
        if threading.current_thread() is threading.main_thread():
            signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        faulthandler.register(STACK_SIGNAL, file=2)
        threading.Thread(target=self._serve, name="outlast-link", daemon=True).start()

    def send(self, message: Message) -> None:
        with self._sending:
            messages = filter(None, (self._deferred, message))
            self._deferred = None
            self._socket.sendall("".join(each.encode() + "\n" for each in messages).encode())

    def defer(self, message: Message) -> None:
        """Send with whatever goes next, unless a later deferred message has replaced it by then."""
        with self._sending:
            self._deferred = message

    def has_superseded(self, generation: int) -> bool:
        return self.membership is not None and self.membership.generation > generation

    def await_membership(self, after: int) -> Membership:
        self.vitals.waiting = ("", "a change of members", time.monotonic())
        while not self.has_superseded(after):
            self.bell.get()
        self.vitals.waiting = None
        self.vitals.advance()
        assert self.membership
        return self.membership

    def await_end(self) -> NoReturn:
        """Nothing is left to do but to be stopped by the worker."""
        with self.vitals.excused():
            while True:
                self.bell.get()

    def _serve(self) -> None:
        unread = b""
        pulse_at = time.monotonic() + PULSE_S
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        poller.register(self._signals, select.POLLIN)
        with suppress(ConnectionError):
            while True:
                readable = dict(poller.poll(max(0.0, pulse_at - time.monotonic()) * 1000))
                if self._signals.fileno() in readable and signal.SIGTERM in self._signals.recv(256):
                    named_waits.preempted = True
                    self.send(Preempted())
                if self._socket.fileno() in readable:
                    if not (received := self._socket.recv(1 << 16)):
                        break
                    *lines, unread = (unread + received).split(b"\n")
                    for line in lines:
                        self._obey(decode(line))
                if time.monotonic() >= pulse_at:
                    self.send(self.vitals.read())
                    pulse_at = time.monotonic() + PULSE_S
        # A trainer that nobody supervises must not go on writing checkpoints.
        os.kill(os.getpid(), signal.SIGKILL)

    def _obey(self, order: Membership | Pause) -> None:
        if isinstance(order, Pause):
            self.pause_generation = max(self.pause_generation, order.generation)
        elif self.membership is None or order.generation > self.membership.generation:
            self.membership = order
            if self.on_superseded:
                threading.Thread(target=self.on_superseded, name="outlast-abort", daemon=True).start()
        self.bell.put(None)

    def _disown(self) -> None:
        """A child of the trainer is not the trainer."""
        signal.set_wakeup_fd(-1)
        for end in (self._socket, self._signals, self._signal_writer):
            end.close()


_link: Link | None = None


def connect() -> Link | None:
    """This process's link, or None when it does not run on the platform."""
    global _link
    # Taken out of the environment, so that a script which the trainer starts does not pose as it.
    if _link is None and (name := os.environ.pop(CONTROL_VARIABLE, None)):
        _link = Link(name)
    return _link


def _forget_in_child() -> None:
    global _link
    if _link:
        _link._disown()
        _link = None


os.register_at_fork(after_in_child=_forget_in_child)


@contextmanager
def attended() -> Iterator[None]:
    """Run the user's script, reporting its exception before the process ends and peers notice."""
    connect()
    try:
        yield
    except SystemExit as exit:
        if _link:
            _link.exits_with_error = bool(exit.code)
        raise
    except BaseException as exception:
        if _link:
            exception.__traceback__ = exception.__traceback__ and exception.__traceback__.tb_next
            _link.send(Raised(capture(exception)))
            exception.outlast_reported = True  # type: ignore[attr-defined]
        raise
