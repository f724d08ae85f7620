"""Handles on templates and their processes, for use in an asyncio program."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import psutil

from outlast.launch import channel
from outlast.launch.command import interpreter_running, path_with_interpreter

PRELOAD_TIMEOUT_SECONDS = 120.0
"""An import that takes longer may be waiting for something, so the script is left to make it."""
TITLE_ROOM = " " * 256
"""A process can show only as long a title in `ps` as the command line that it started with."""


class TemplateLost(RuntimeError):
    """A template has died, or could not be started."""


class _Server:
    """A template process and the socket to it. It ends when the socket closes, and the reverse."""

    def __init__(self, connection: socket.socket, child: subprocess.Popen[bytes] | None = None) -> None:
        self.connection = connection
        self.process = _find(child.pid) if child else None
        self._child = child
        self._ended: asyncio.Task[None] | None = None

    @classmethod
    def start(
        cls, function: str, env: Mapping[str, str], cwd: Path, output: IO[bytes] | None = None
    ) -> "_Server":
        ours, theirs = channel.new_pair()
        with theirs:
            child = subprocess.Popen(
                interpreter_running("outlast.launch.server", function, str(theirs.fileno()), TITLE_ROOM),
                cwd=cwd,
                env={name: value for name, value in env.items() if name != "PYTHONUNBUFFERED"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return cls(ours, child)

    @classmethod
    def fork(cls, address: str) -> "_Server | None":
        connection = channel.new_socket()
        connection.setblocking(False)
        if connection.connect_ex(channel.socket_name(address)) == 0 and channel.is_same_user(connection):
            connection.setblocking(True)
            return cls(connection)
        connection.close()
        return None

    @property
    def alive(self) -> bool:
        return self._ended is not None and not self._ended.done()

    def watch(self) -> asyncio.Task[None]:
        self._ended = self._ended or asyncio.create_task(self._wait())
        return self._ended

    async def _wait(self) -> None:
        while await channel.next_body(self.connection) is not None:
            pass
        self.connection.close()
        await _until_dead(self.process)
        if self._child:
            self._child.wait()

    async def close(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_WR)
        _signal(self.process, signal.SIGCONT)
        await asyncio.shield(self.watch())

    async def abandon(self) -> None:
        """End one that is still starting, and so is not listening to us."""
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # With whatever an import started.
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        await asyncio.shield(self.watch())


class NodeTemplate:
    """A process with torch imported, from which the templates of this node are forked."""

    def __init__(self, server: _Server, address: str) -> None:
        self._server = server
        self.address = address

    @classmethod
    async def start(cls) -> "NodeTemplate":
        env = {**os.environ, "PATH": path_with_interpreter(os.environ.get("PATH"))}
        server = _Server.start("run_node_template", env, Path("/"))
        try:
            if (reply := await channel.next_body(server.connection)) is None:
                raise TemplateLost(
                    "The node's template died while importing torch. Its error is logged above."
                )
        except BaseException:
            await server.abandon()
            raise
        server.watch()
        return cls(server, reply["address"])

    @property
    def alive(self) -> bool:
        return self._server.alive

    async def close(self) -> None:
        """Templates that were forked from it live on."""
        await self._server.close()


class Process:
    """A process started by a template. Its descendants end when it does."""

    def __init__(self, connection: socket.socket, pid: int, keeper: int) -> None:
        self.pid = pid
        self._connection = connection
        self._process, self._keeper = _find(pid), _find(keeper)
        self._exit_code: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._cleaned_up = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        with self._connection:
            report = await channel.next_body(self._connection)
            if report is None:  # The keeper was killed, and the kernel does the same to its child.
                await _until_dead(self._process)
            self._exit_code.set_result(report["exit_code"] if report else -signal.SIGKILL)
            await channel.next_body(self._connection)
        await _until_dead(self._keeper)

    async def wait(self) -> int:
        """The exit code, negative for a signal."""
        return await asyncio.shield(self._exit_code)

    def send_signal(self, number: int) -> None:
        if not self._exit_code.done():
            _signal(self._process, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        _signal(self._keeper, signal.SIGCONT)


class Template:
    """A process that is ready to become one job's command, as often as asked."""

    def __init__(self, server: _Server, from_node: bool, cold_reason: str) -> None:
        self._server = server
        self._processes: set[Process] = set()
        self.from_node = from_node
        """Whether it was forked from the node's template."""
        self.cold_reason = cold_reason
        """Why the command is executed rather than forked, as a clause about "it". Empty if it is forked."""

    @classmethod
    async def start(
        cls, argv: Sequence[str], *, cwd: Path, env: Mapping[str, str], node_template: str | None = None
    ) -> "Template":
        env = {**env, "PATH": path_with_interpreter(env.get("PATH"))}
        job = {"argv": list(argv), "cwd": os.path.abspath(cwd), "env": env, "executable": sys.executable}
        unsafe_import = None
        while True:
            with open(os.memfd_create("template output"), "r+b") as output:
                forked = _Server.fork(node_template) if node_template else None
                server = forked or _Server.start("run_template", env, cwd, output)
                try:
                    news = await _prepare(server, job | {"unsafe_import": unsafe_import}, output)
                except BaseException:
                    await server.abandon()
                    raise
                if "ready" in news:
                    server.watch()
                    return cls(server, forked is not None, news["cold_reason"])
                await server.abandon()
                if "preloading" in news:
                    unsafe_import = news["preloading"]
                elif forked:
                    node_template = None
                else:
                    output.seek(0)
                    last_words = output.read().decode(errors="replace")
                    raise TemplateLost(f"The process that imports torch for this job died.\n{last_words}")

    @property
    def alive(self) -> bool:
        return self._server.alive

    @property
    def pid(self) -> int | None:
        return self._server.process.pid if self._server.process else None

    async def spawn(self, *, env: Mapping[str, str], output_fd: int) -> Process:
        """Start the command with `env` added. The caller may close `output_fd` afterwards."""
        return await self._fork({"kind": "command", "env": dict(env)}, output_fd)

    async def host_store(self, listening_socket: socket.socket) -> Process:
        """Serve a c10d TCPStore on the socket, which the caller should close afterwards."""
        return await self._fork({"kind": "store"}, listening_socket.fileno())

    async def _fork(self, request: dict[str, Any], fd: int) -> Process:
        ours, theirs = channel.new_pair()
        try:
            with theirs, contextlib.suppress(ConnectionError):
                if self._server.connection.fileno() >= 0:
                    channel.send(self._server.connection, request, [theirs.fileno(), fd])
            if (started := await channel.next_body(ours)) is None:
                raise TemplateLost("The process from which this job's trainers are forked has ended.")
        except BaseException:
            ours.close()  # Ends the process, if it was started.
            raise
        process = Process(ours, started["pid"], started["keeper"])
        self._processes.add(process)
        process._cleaned_up.add_done_callback(lambda _: self._processes.discard(process))
        return process

    async def close(self) -> None:
        """Everything that it started is gone on return."""
        for process in self._processes:
            process.kill()
        await self._server.close()
        await asyncio.shield(asyncio.gather(*(process._cleaned_up for process in self._processes)))


async def _prepare(server: _Server, job: dict[str, Any], output: IO[bytes]) -> dict[str, Any]:
    """Hand a new template its job, and gather what it says until it is ready or has given up."""
    news: dict[str, Any] = {}
    with contextlib.suppress(ConnectionError, TimeoutError):
        channel.send(server.connection, job, [output.fileno()])
        while "ready" not in news:
            async with asyncio.timeout(PRELOAD_TIMEOUT_SECONDS if "preloading" in news else None):
                reply = await channel.next_body(server.connection)
            if reply is None:
                break
            if "pid" in reply:
                server.process = _find(reply["pid"])
            news |= reply
    return news


def _find(pid: int) -> psutil.Process | None:
    """A handle that stays with this process when its pid is used again."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid)
    return None


def _signal(process: psutil.Process | None, number: int) -> None:
    if process:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


async def _until_dead(process: psutil.Process | None) -> None:
    """For a process that is already on its way out."""
    with contextlib.suppress(psutil.NoSuchProcess):
        while process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            await asyncio.sleep(0.002)
