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

from outlast.cluster import processes
from outlast.cluster.home import HOME_VARIABLE, MARK_VARIABLE, ClusterPlan, Home, NodeOrder, write_privately

_LONGEST_TEMP_ROOT = 32
"""Unix socket paths end at 107 bytes, and Ray puts some deep inside its temporary folder."""
_DAEMON_EXIT_SECONDS = 5.0


@contextmanager
def locked(home: Home) -> Iterator[None]:
    home.create()
    with home.plan_lock.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def start(
    home: Home,
    *,
    automatic: bool = False,
    existing_ray: str | None = None,
    host: str = "127.0.0.1",
    port: int = 0,
) -> ClusterPlan:
    """Start a cluster with no worker nodes. Its address takes connections at once."""
    stop(home)
    home.create_token()
    with socket.create_server((host, port), backlog=1024) as listener, home.daemon_lock.open("w") as lock:
        # The daemon inherits both.
        fcntl.flock(lock, fcntl.LOCK_EX)
        plan = ClusterPlan(
            mark=secrets.token_hex(16),
            host=host,
            port=listener.getsockname()[1],
            temp_dir=_make_temp_dir(),
            existing_ray=existing_ray,
            automatic=automatic,
        )
        inherited = (listener.fileno(), lock.fileno())
        with home.log_file.open("w"), home.log_file.open("a") as log:
            daemon = subprocess.Popen(
                [sys.executable, "-m", "outlast.cluster.daemon", *map(str, inherited)],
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


def stop(home: Home) -> None:
    """End every process of the cluster, or what a crash left of it, and remove its temporary files."""
    if plan := home.plan():
        if home.daemon_is_alive():
            with suppress(ProcessLookupError):
                os.kill(plan.daemon_pid, signal.SIGTERM)
            deadline = time.monotonic() + _DAEMON_EXIT_SECONDS
            while home.daemon_is_alive() and time.monotonic() < deadline:
                time.sleep(0.02)
        processes.kill_marked(plan.mark)
        shutil.rmtree(plan.temp_dir, ignore_errors=True)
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
