"""The plain hosts of docs/deploy.md, as network namespaces with their own addresses, names and disks.

They run the units of deploy/systemd. The calling thread moves to one more host, a user's, for the duration.
Nothing here has a route out of the namespaces.
"""

import ctypes
import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from outlast.client import Client, ClusterUnavailable
from support import units
from support.cluster import Cluster
from support.waiting import wait_until

_USER = "10.231.0.254"


def _ip(command):
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True).stdout


def _address(number):
    return f"10.231.0.{number + 1}"


class Hosts:
    """Host 0 is the head."""

    def __init__(self, cluster, switch, namespaces):
        self.cluster, self._switch, self._namespaces = cluster, switch, namespaces
        self.local_disk = cluster.folder / "d"
        """Each host has another folder under this name. It is short because Ray's sockets are inside."""
        self.shared_disk = cluster.folder / "shared"
        self.local_disk.mkdir()
        self._token = secrets.token_hex(16)
        self._managers = {}
        self._env = {name: value for name, value in cluster.env.items() if name != "GLOO_SOCKET_IFNAME"}
        address = f"http://{_address(0)}:8400"
        cluster.env |= {"PLATFORM_ADDRESS": address, "PLATFORM_TOKEN": self._token}
        cluster.client.close()
        cluster.client = Client(address, self._token)

    def disk_of(self, number):
        return self.cluster.folder / f"host{number}"

    def install(self, number, ray_options, **variables):
        disk = self.disk_of(number)
        (disk / "home").mkdir(parents=True, exist_ok=True)
        (disk / "home" / "token").write_text(self._token)
        variables |= {
            "HEAD_ADDRESS": _address(0),
            "NODE_ADDRESS": _address(number),
            "RAY_OPTIONS": f"--object-store-memory 80000000 {ray_options}",
            "CHECKPOINTS": self.shared_disk,
        }
        (disk / "outlast.env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
        places = {
            "/opt/outlast": Path(sys.executable).parents[1],
            "/var/lib/outlast": self.local_disk / "home",
            "/var/cache/outlast": self.local_disk,
            "/etc/outlast": self.local_disk,
        }
        for unit in units.UNITS.glob("*.service"):
            text = unit.read_text()
            for real, ours in places.items():
                text = text.replace(real, str(ours))
            (disk / unit.name).write_text(text)

    def start(self, number, service):
        disk = self.disk_of(number)
        script = f'hostname host{number} && mount --bind "$0" "$1" && shift && exec "$@"'
        enter = ["ip", "netns", "exec", self._namespaces[number], "unshare", "--uts", "sh", "-c", script]
        manager = [
            sys.executable,
            units.__file__,
            disk / f"outlast-{service}.service",
            disk / f"{service}.pid",
        ]
        with (disk / f"{service}.log").open("a") as log:
            self._managers[number, service] = subprocess.Popen(
                [*enter, disk, self.local_disk, *manager],
                env=self._env | {"HOME": str(self.local_disk / "home")},
                stdout=log,
                stderr=log,
            )

    def stop(self, number, service):
        """As `systemctl stop`."""
        manager = self._managers.pop((number, service))
        manager.terminate()
        manager.wait()

    def main_process(self, number, service):
        return psutil.Process(int((self.disk_of(number) / f"{service}.pid").read_text()))

    def processes_of(self, number, service):
        return psutil.Process(self._managers[number, service].pid).children(recursive=True)

    def crash(self, number, service):
        """Kill all of the service's processes. It stays down until it is started."""
        victims, manager = self.processes_of(number, service), self._managers.pop((number, service))
        manager.kill()
        manager.wait()
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.kill()

    def cut_off(self, number):
        """Packets vanish. Nobody is told."""
        _ip(f"-n {self._switch} link set to{number} nomaster")

    def wait_for_healthy(self, count):
        def are_healthy():
            with suppress(ClusterUnavailable):
                return [node.state for node in self.cluster.client.nodes()] == ["HEALTHY"] * count

        try:
            wait_until(are_healthy, "healthy hosts", timeout=150)
        except AssertionError as error:
            for log in sorted(self.cluster.folder.glob("host*/*.log")):
                error.add_note(f"{log}:\n{log.read_text(errors='replace')[-1500:]}")
            raise


@contextmanager
def bare_hosts(count):
    """Wired together, with nothing installed."""
    switch, *namespaces = [f"outlast-{secrets.token_hex(4)}" for _ in range(count + 1)]
    with ExitStack() as stack:
        cluster = Cluster(nodes=0)
        stack.callback(shutil.rmtree, cluster.folder, ignore_errors=True)
        for name in (switch, *namespaces):
            try:
                _ip(f"netns add {name}")
            except (OSError, subprocess.CalledProcessError):
                pytest.skip("This user may not make network namespaces")
            stack.callback(_remove, name)
            _ip(f"-n {name} link set lo up")
        _wire(switch, namespaces)
        stack.enter_context(_inside(switch))
        made = Hosts(cluster, switch, namespaces)
        stack.callback(cluster.client.close)
        yield made


@contextmanager
def hosts(cpus):
    """A head, and a worker host for each entry of `cpus`, numbered from 1."""
    with bare_hosts(len(cpus) + 1) as made:
        made.install(0, "")
        made.start(0, "head")
        made.start(0, "controller")
        for number, count in enumerate(cpus, 1):
            made.install(number, f"--num-cpus {count}")
            made.start(number, "worker")
        made.wait_for_healthy(len(cpus))
        yield made


def _wire(switch, namespaces):
    _ip(f"-n {switch} link add switch up type bridge")
    _ip(f"-n {switch} address add {_USER}/24 dev switch")
    for number, name in enumerate(namespaces):
        _ip(f"-n {switch} link add to{number} type veth peer name eth0 netns {name}")
        _ip(f"-n {switch} link set to{number} master switch up")
        _ip(f"-n {name} address add {_address(number)}/24 dev eth0")
        _ip(f"-n {name} link set eth0 up")


@contextmanager
def _inside(namespace):
    def enter(file):
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0

    with open("/proc/thread-self/ns/net") as outside, open(f"/run/netns/{namespace}") as inside:
        enter(inside)
        try:
            yield
        finally:
            enter(outside)


def _remove(namespace):
    """Every process in it is one that this module started."""

    def is_empty():
        pids = {int(pid) for pid in _ip(f"netns pids {namespace}").split()} - {os.getpid()}
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return not pids

    wait_until(is_empty, "the host's processes to end")
    _ip(f"netns delete {namespace}")
