"""One trainer from its start to its exit, as its worker sees it."""

import asyncio
import os
import secrets
import socket
from collections import deque
from contextlib import suppress

from outlast.failures import ExceptionRecord
from outlast.launch import Process, Template
from outlast.launch.channel import is_same_user
from outlast.trainer.messages import CONTROL_VARIABLE, Message, Pulse, Raised, decode
from outlast.worker.news import Exited, Frozen, Outbox, Output, Spawned
from outlast.worker.output import Lines
from outlast.worker.probes import Activity, StopWatch, oom_kills

FROZEN_AFTER_S = 1.4
_UNCOLLECTED_OUTPUT_BYTES = 4 << 20
"""Past this, the trainer's writes block until the supervisor has caught up."""
_READ_BYTES = 1 << 16
_OOM_WINDOW_LOOKS = 12
"""A DataLoader takes up to five seconds to notice that a child has died."""


class Attendant:
    def __init__(self, trainer: int, outbox: Outbox) -> None:
        self.trainer, self._outbox = trainer, outbox
        self._loop = asyncio.get_running_loop()
        self._process: Process | None = None
        self._doomed = self._reported_frozen = False
        self._lines = Lines()
        self._exception: ExceptionRecord | None = None
        self._connection: socket.socket | None = None
        self._unread = b""
        self._output: int | None = None
        self._oom_counts = deque([oom_kills()], maxlen=_OOM_WINDOW_LOOKS)

    async def attend(self, template: Template, env: dict[str, str]) -> None:
        name = f"outlast-{secrets.token_hex(16)}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{name}")  # Abstract, so that nothing is left behind whoever is killed.
            listener.listen()
            listener.setblocking(False)
            self._output, writer = os.pipe()
            os.set_blocking(self._output, False)
            try:
                try:
                    process = await template.spawn(env={**env, CONTROL_VARIABLE: name}, output_fd=writer)
                finally:
                    os.close(writer)
                self._stopped, self._activity = StopWatch(process.pid), Activity(process.pid)
                self._process = process
                self._outbox.put(self.trainer, Spawned(process.pid))
                if self._doomed:
                    process.kill()
                self._loop.add_reader(listener, self._accept, listener)
                self.resume_output()
                exit_code = await process.wait()
                self._accept(listener)
                while self._read_messages():
                    pass
                self._report_exit(exit_code)
            finally:
                self._process = None
                self._loop.remove_reader(listener)
                self._hang_up()
                self._close_output()

    def order(self, order: Message) -> None:
        if self._connection:
            with suppress(ConnectionError):
                self._connection.sendall(order.encode().encode() + b"\n")

    def kill(self, notice: int | None = None, after_s: float = 0.0) -> None:
        if self._process is None:
            self._doomed = True
            return
        if notice:
            self._process.send_signal(notice)
        self._loop.call_later(after_s, self._process.kill)

    def look(self) -> None:
        if self._process is None:
            return
        self._oom_counts.append(oom_kills())
        if (seconds := self._stopped.seconds()) >= FROZEN_AFTER_S and not self._reported_frozen:
            self._reported_frozen = True
            self._outbox.put(self.trainer, Frozen(seconds))

    def resume_output(self) -> None:
        if self._process and self._output is not None:
            self._loop.add_reader(self._output, self._read_output)

    def _accept(self, listener: socket.socket) -> None:
        with suppress(BlockingIOError):
            connection, _ = listener.accept()
            if not is_same_user(connection):
                connection.close()
                return
            self._hang_up()
            self._connection = connection
            self._loop.add_reader(connection, self._read_messages)

    def _hang_up(self) -> None:
        if self._connection:
            self._loop.remove_reader(self._connection)
            self._connection.close()
            self._connection, self._unread = None, b""

    def _read_messages(self) -> bool:
        """Returns whether there may be more."""
        try:
            data = self._connection.recv(_READ_BYTES, socket.MSG_DONTWAIT) if self._connection else b""
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if not data:
            self._hang_up()
            return False
        *lines, self._unread = (self._unread + data).split(b"\n")
        for message in map(decode, lines):
            if isinstance(message, Raised):
                self._exception = message.exception
                self._report_exit(None)
                continue
            if isinstance(message, Pulse) and message.stack:
                message.working = self._activity.is_working()
            self._outbox.put(self.trainer, message)
        return True

    def _read_output(self) -> bool:
        """Returns whether there may be more."""
        if self._output is None:
            return False
        try:
            data = os.read(self._output, _READ_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self._close_output()
            return False
        self._pass_on(self._lines.feed(data))
        self._outbox.output_bytes += len(data)
        if self._outbox.output_bytes > _UNCOLLECTED_OUTPUT_BYTES:
            self._loop.remove_reader(self._output)
            self._outbox.hurry()
        return len(data) == _READ_BYTES

    def _close_output(self) -> None:
        if self._output is not None:
            self._loop.remove_reader(self._output)
            os.close(self._output)
            self._output = None

    def _pass_on(self, lines: list[str]) -> None:
        if lines:
            self._outbox.put(self.trainer, Output(lines))

    def _report_exit(self, exit_code: int | None) -> None:
        while self._read_output():
            pass
        self._pass_on(self._lines.flush())
        oom_killed = oom_kills() > self._oom_counts[0]
        self._outbox.put(self.trainer, Exited(exit_code, self._exception, self._lines.tail, oom_killed))
