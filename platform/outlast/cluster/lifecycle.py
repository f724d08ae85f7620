"""Starting, growing and stopping the cluster of one PLATFORM_HOME. Call these inside `locked`."""

import fcntl
import itertools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from outlast.cluster import processes
from outlast.cluster.home import (
    HOME_VARIABLE,
    MARK_VARIABLE,
    ClusterPlan,
    ClusterRequest,
    Home,
    NodeOrder,
    write_privately,
)

_LONGEST_TEMP_ROOT = 32
"""Unix socket paths end at 107 bytes, and Ray puts some deep inside its temporary folder."""
_DAEMON_EXIT_SECONDS = 5.0


@contextmanager
def locked(home: Home) -> Iterator[None]:
    home.create()
    with home.plan_lock.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def start(home: Home, request: ClusterRequest) -> ClusterPlan:
    """Start a cluster with no worker nodes. Its address takes connections at once."""
    with (
        _prepared(home, request) as (plan, inherited),
        home.log_file.open("w"),
        home.log_file.open("a") as log,
    ):
        daemon = subprocess.Popen(
            _daemon_command(inherited),
            cwd=plan.temp_dir,
            env=_environment(home, plan),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=inherited,
            start_new_session=True,
        )
        plan.daemon_pid = daemon.pid
        save(home, plan)
    # Closes the daemon's input, which lets it go, and reaps it should this process outlive it.
    threading.Thread(target=daemon.communicate, daemon=True).start()
    return plan


def become_daemon(home: Home, request: ClusterRequest, sizes: list[int]) -> NoReturn:
    """Replace this process with the daemon, so that whoever started it has its signals, log and status."""
    with _prepared(home, request) as (plan, inherited):
        plan.daemon_pid, plan.foreground = os.getpid(), True
        save(home, plan)
        add_nodes(home, plan, sizes)
        home.log_file.write_text("This cluster runs in the foreground, and logs to its standard error.\n")
        for descriptor in inherited:
            os.set_inheritable(descriptor, True)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        environment = _environment(home, plan)
        os.chdir(plan.temp_dir)
        os.execve(sys.executable, _daemon_command(inherited), environment)


@contextmanager
def _prepared(home: Home, request: ClusterRequest) -> Iterator[tuple[ClusterPlan, tuple[int, int]]]:
    """A new plan, and the listening socket and the lock that the daemon inherits."""
    home.create_token()
    stop(home, forget=False)
    with _listen(request) as listener, home.daemon_lock.open("w") as lock:
        plan = ClusterPlan(
            **request.model_dump(include=set(ClusterRequest.model_fields) - {"port"}),
            port=listener.getsockname()[1],
            mark=secrets.token_hex(16),
            temp_dir=_make_temp_dir(),
        )
        # Saved before the lock is taken, or a command could take the earlier plan for the running one.
        save(home, plan)
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield plan, (listener.fileno(), lock.fileno())


def _listen(request: ClusterRequest) -> socket.socket:
    try:
        return socket.create_server((request.host, request.port), backlog=1024)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise OSError(f"cannot listen on {request.host}:{request.port}: {cause}.") from error


def _daemon_command(inherited: tuple[int, int]) -> list[str]:
    return [sys.executable, "-m", "outlast.cluster.daemon", *map(str, inherited)]


def save(home: Home, plan: ClusterPlan) -> None:
    write_privately(home.plan_file, plan.model_dump_json())


def add_nodes(home: Home, plan: ClusterPlan, sizes: list[int], gone: Collection[str] = ()) -> list[str]:
    """Ask the daemon for more nodes, with so many CPUs each, and return their names."""
    taken = {order.seat for order in plan.nodes if order.name not in gone}
    seats = (seat for seat in itertools.count(1) if seat not in taken)
    orders = [
        NodeOrder(name=f"node-{n}", cpus=cpus, seat=next(seats))
        for n, cpus in enumerate(sizes, len(plan.nodes) + 1)
    ]
    if orders:
        plan.nodes += orders
        save(home, plan)
    return [order.name for order in orders]


def stop(home: Home, *, forget: bool = True) -> None:
    """End every process of the cluster, or what a crash left of it, and remove its temporary files.

    Without `forget` the plan stays, so that a start which fails does not lose the port that supervisors know.
    """
    if plan := home.plan():
        if plan.daemon_pid and home.daemon_is_alive():
            with suppress(ProcessLookupError):
                os.kill(plan.daemon_pid, signal.SIGTERM)
            deadline = time.monotonic() + _DAEMON_EXIT_SECONDS
            while home.daemon_is_alive() and time.monotonic() < deadline:
                time.sleep(0.02)
        processes.kill_marked(plan.mark)
        shutil.rmtree(plan.temp_dir, ignore_errors=True)
    if forget:
        home.plan_file.unlink(missing_ok=True)
    home.report_file.unlink(missing_ok=True)


def _make_temp_dir() -> Path:
    root = tempfile.gettempdir()
    short_enough = len(os.fsencode(root)) <= _LONGEST_TEMP_ROOT
    return Path(tempfile.mkdtemp(prefix="outlast-", dir=root if short_enough else "/tmp"))


def _environment(home: Home, plan: ClusterPlan) -> dict[str, str]:
    environment = os.environ | {HOME_VARIABLE: str(home.root), MARK_VARIABLE: plan.mark}
    if search_path := environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search_path.split(os.pathsep)))
    if plan.existing_ray is not None:
        if token_file := environment.get("RAY_AUTH_TOKEN_PATH"):
            environment["RAY_AUTH_TOKEN_PATH"] = os.path.abspath(token_file)
        return environment
    for foreign in ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_REDIS_ADDRESS"):
        environment.pop(foreign, None)
    return environment | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(home.token_file),
        # Despite its name, this is what stops Ray from trading 127.0.0.1 for a routable address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_TMPDIR": str(plan.temp_dir),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray's workers would write their titles over the mark.
        "SPT_NOENV": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
