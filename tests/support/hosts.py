"""A Ray cluster across network namespaces: hosts with their own addresses, homes and local disks.

Nothing here has a route out of the namespaces. The calling thread moves into the head's for the duration.
"""

import ctypes
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from support.cluster import Cluster
from support.waiting import wait_until

_RAY = str(Path(sys.executable).with_name("ray"))
_HEAD = "10.231.0.1"


def _ip(command):
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True).stdout


class Hosts:
    def __init__(self, cluster, namespaces):
        self.cluster, self._namespaces = cluster, namespaces
        self.local_disk = cluster.folder / "disk"

    def cut_off(self, number):
        """Packets vanish. Nobody is told."""
        _ip(f"-n {self._namespaces[0]} link set to{number} nomaster")

    def start_ray(self, number, options):
        home = self.cluster.folder / f"host{number}"
        home.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        identity = f"--node-ip-address 10.231.0.{number + 1} --node-name host{number}"
        start = f"{_RAY} start {identity} --object-store-memory 80000000 {options}"
        # The head shares Ray's sockets with the controller, which runs outside its mounts.
        private = [self.local_disk, *[self.cluster.folder / "ray"] * (number > 0)]
        script = " && ".join([*(f"mount -t tmpfs disk {shlex.quote(str(each))}" for each in private), start])
        env = self.cluster.env | {"HOME": str(home), "PLATFORM_HOME": str(home)}
        del env["GLOO_SOCKET_IFNAME"]
        command = ["ip", "netns", "exec", self._namespaces[number], "sh", "-c", script]
        return subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)


@contextmanager
def hosts(cpus):
    """A head, and a worker host for each entry of `cpus`, numbered from 1."""
    namespaces = [f"outlast-{secrets.token_hex(4)}" for _ in range(len(cpus) + 1)]
    with ExitStack() as stack:
        cluster = Cluster(nodes=0)
        stack.callback(shutil.rmtree, cluster.folder, ignore_errors=True)
        for name in namespaces:
            try:
                _ip(f"netns add {name}")
            except (OSError, subprocess.CalledProcessError):
                pytest.skip("This user may not make network namespaces")
            stack.callback(_remove, name)
            _ip(f"-n {name} link set lo up")
        _wire(namespaces)
        stack.enter_context(_inside(namespaces[0]))
        stack.callback(cluster.client.close)
        cluster.env |= {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_TMPDIR": str(cluster.folder),
        }
        made = Hosts(cluster, namespaces)
        made.local_disk.mkdir()
        assert made.start_ray(0, "--head --num-cpus 0").wait() == 0
        workers = [
            made.start_ray(number, f"--address {_HEAD}:6379 --num-cpus {count}")
            for number, count in enumerate(cpus, 1)
        ]
        assert [worker.wait() for worker in workers] == [0] * len(cpus)
        cluster.run("up", "--ray", f"{_HEAD}:6379")
        wait_until(
            lambda: [node.state for node in cluster.client.nodes()] == ["HEALTHY"] * len(cpus),
            "healthy hosts",
        )
        yield made


def _wire(namespaces):
    head, *workers = namespaces
    _ip(f"-n {head} link add switch up type bridge")
    _ip(f"-n {head} address add {_HEAD}/24 dev switch")
    for number, name in enumerate(workers, 1):
        _ip(f"-n {head} link add to{number} type veth peer name eth0 netns {name}")
        _ip(f"-n {head} link set to{number} master switch up")
        _ip(f"-n {name} address add 10.231.0.{number + 1}/24 dev eth0")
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
