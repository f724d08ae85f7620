"""The main programs of the two kinds of template.

Forked children leave these functions by returning, so a script ends through the interpreter's own shutdown.
"""

import contextlib
import fcntl
import os
import shlex
import signal
import socket
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import psutil
from setproctitle import setproctitle

from outlast.launch import channel, keeper, script
from outlast.launch.command import PythonCommand, execute, interpreter_running
from outlast.launch.prologue import read_prologue
from outlast.launch.warmth import Warmth, apply_thread_count


def run_node_template() -> None:
    owner, warmth = _warm_up("outlast node template")
    listener = channel.new_socket()
    address = f"outlast-template-{os.urandom(12).hex()}"
    listener.bind(channel.socket_name(address))
    listener.listen(socket.SOMAXCONN)
    old_handler = signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps for us.
    channel.send(owner, {"address": address})
    while owner.fileno() not in keeper.wait_for_any(owner, listener):
        worker, _ = listener.accept()
        if channel.is_same_user(worker) and os.fork() == 0:
            os.setsid()  # Ray kills the process group of an actor that dies.
            signal.signal(signal.SIGCHLD, old_handler)
            owner.close()
            listener.close()
            return _serve_slot(worker, warmth, inherited=True)
        worker.close()
    os._exit(0)


def run_template() -> None:
    _serve_slot(*_warm_up("outlast template"), inherited=False)


def _warm_up(title: str) -> tuple[socket.socket, Warmth]:
    owner = socket.socket(fileno=int(sys.argv[1]))
    owner.set_inheritable(False)
    os.environ["SPT_NOENV"] = "1"  # Leave /proc/PID/environ readable.
    setproctitle(title)
    del os.environ["SPT_NOENV"]
    # Blocked and ignored signals are inherited from whoever started us.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warmth = Warmth()
    warmth.import_torch()
    return owner, warmth


def _serve_slot(worker: socket.socket, warmth: Warmth, inherited: bool) -> None:
    request = channel.receive(worker)
    if request is None:
        os._exit(0)
    job, (output,) = request
    _redirect_output(output)
    channel.send(worker, {"pid": os.getpid()})
    os.chdir(job["cwd"])
    if inherited and not _take_over(job, warmth):
        _give_up()
    warmth.adopt(job["env"])
    setproctitle("outlast template")
    slot = _Slot(job, warmth)
    with _ending_with(worker):
        for statement in slot.imports_to_preload():
            channel.send(worker, {"preloading": statement})
            if not warmth.preload(statement):
                _give_up()
    slot.keep_import_output()
    channel.send(worker, {"ready": True, "cold_reason": slot.cold_reason})

    body, (fd,) = _fork_on_request(worker)
    if body["kind"] == "store":
        _host_store(fd)
    slot.run(body["env"], fd)


def _take_over(job: dict[str, Any], warmth: Warmth) -> bool:
    """Move from the node's `sys.path` to the job's, unless the job needs an interpreter of its own."""

    def entries(pythonpath: str | None) -> list[str]:
        return [os.path.abspath(entry) for entry in pythonpath.split(os.pathsep)] if pythonpath else []

    ours = entries(os.environ.get("PYTHONPATH"))
    installed = [entry for entry in sys.path if entry not in ours]
    path = list(dict.fromkeys([*entries(job["env"].get("PYTHONPATH")), *installed]))
    if job["executable"] != sys.executable or warmth.conflicts(job["env"]) or script.displaced_by(path):
        return False
    sys.path[:] = path
    return True


@contextlib.contextmanager
def _ending_with(worker: socket.socket) -> Iterator[None]:
    """While imports keep us from watching the socket, the kernel answers its closing with a fatal SIGIO."""
    flags = fcntl.fcntl(worker, fcntl.F_GETFL)
    fcntl.fcntl(worker, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(worker, fcntl.F_SETFL, flags | os.O_ASYNC)
    yield
    fcntl.fcntl(worker, fcntl.F_SETFL, flags)


def _give_up() -> NoReturn:
    """The worker sees how far we came, and tries again with less."""
    os.killpg(0, signal.SIGKILL)  # With whatever an import started.
    os._exit(1)


class _Slot:
    """One job's command, and the way to start it."""

    def __init__(self, job: dict[str, Any], warmth: Warmth) -> None:
        self._job, self._warmth = job, warmth
        self._command = PythonCommand.parse(job["argv"])
        self._imports: list[str] = []
        self._import_output = b""
        self.cold_reason = self._prepare(self._command) if self._command else "it is not a Python script"

    def _prepare(self, command: PythonCommand) -> str:
        """Returns why the script cannot be forked, if so."""
        if shadowed := script.displaced_by(script.import_path(command)):
            return f"it has its own module named {shadowed[0]}"
        script.prepare(command)
        prologue = read_prologue(command)
        for assignment in prologue.before_torch:
            name = assignment.name
            matters = name is None or name == "OMP_NUM_THREADS" or self._warmth.depends_on(name)
            if matters and assignment.changes(os.environ):
                return f"it sets {name or 'environment variables'} before importing torch"
        self._imports = prologue.imports
        return ""

    def imports_to_preload(self) -> list[str]:
        # What follows an unsafe import may depend on having come after it.
        unsafe = self._job["unsafe_import"]
        return self._imports[: self._imports.index(unsafe)] if unsafe in self._imports else self._imports

    def keep_import_output(self) -> None:
        """What imports have printed belongs at the top of every process's output."""
        sys.stdout.flush()
        sys.stderr.flush()
        self._import_output = os.pread(2, os.fstat(2).st_size, 0)

    def run(self, variables: dict[str, str], output: int) -> None:
        _redirect_output(output)
        env = self._job["env"] | variables
        if self._command is None:
            execute(self._job["argv"], {"PYTHONUNBUFFERED": "1"} | env)
        if self.cold_reason or self._warmth.conflicts(env):
            execute(interpreter_running(script.__name__, "run_cold", *self._job["argv"]), env)
        self._warmth.adopt(env)
        setproctitle(shlex.join(self._job["argv"]))
        apply_thread_count()
        script.forget_template()
        sys.stderr.buffer.write(self._import_output)
        sys.stderr.flush()
        script.run(self._command)


def _fork_on_request(worker: socket.socket) -> channel.Message:
    """Serve the worker for as long as it is there. Returns in each new process, with its request."""
    exits = keeper.ChildExits()
    lifeline, our_end = os.pipe()
    keepers: set[int] = set()
    while True:
        if worker.fileno() not in keeper.wait_for_any(worker, exits):
            _reap(exits, keepers)
            continue
        if (request := channel.receive(worker)) is None:
            break
        reply, *attached = request.fds
        if (pid := os.fork()) == 0:
            exits.close()
            worker.close()
            os.close(our_end)
            setproctitle("outlast keeper")
            keeper.fork_kept(socket.socket(fileno=reply), lifeline, attached)
            return channel.Message(request.body, attached)
        keepers.add(pid)
        for fd in request.fds:
            os.close(fd)

    os.close(our_end)
    for pid in keepers:
        os.kill(pid, signal.SIGCONT)
    _reap(exits, keepers)
    while exits.any_children:
        keeper.wait_for_any(exits, timeout=0.1)
        _reap(exits, keepers)
    os._exit(0)


def _reap(exits: keeper.ChildExits, keepers: set[int]) -> None:
    ended = exits.reap()
    # A keeper that did its work exits 0. Any other news means that one was killed and we inherit its charge.
    orphans_likely = any(pid not in keepers or code != 0 for pid, code in ended.items())
    keepers -= ended.keys()
    if orphans_likely:
        # Their own children become ours in turn, and go in the next round.
        orphans = [child for child in psutil.Process().children() if child.pid not in keepers]
        keeper.kill_all(orphans, spare_janitors=True)


def _host_store(listening_fd: int) -> NoReturn:
    from torch.distributed import TCPStore

    setproctitle("outlast store")
    listener = socket.socket(fileno=listening_fd)
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)  # The server is also its own first client.
    _store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    while True:
        signal.pause()


def _redirect_output(fd: int) -> None:
    os.dup2(fd, 1)
    os.dup2(fd, 2)
    os.close(fd)
