"""How to run the workload on each system. The other systems get the best settings that we could find."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import psutil
from processes import kill_family
from timeline import RANKS

WORKLOAD = Path(__file__).parent / "workload"
# A collective's timeout is the only way in which the other systems notice a frozen rank. No real job could
# use one so short, since it also bounds every checkpoint, evaluation and compilation.
SHORT_TIMEOUT = ("--timeout", "2")


class System:
    name: str
    has_nodes = False
    outlives_trials = True
    """Whether one job can take fault after fault and treat each like the first."""
    fault_options: Sequence[str] = ()

    def __init__(self, folder: Path, peers: Path) -> None:
        self._folder, self._peers = folder, peers

    def cluster(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def job(self, folder: Path, options: Sequence[str]) -> AbstractContextManager[None]:
        raise NotImplementedError

    def check_job(self) -> None:
        """Raise if the job is known to have ended."""

    def raylet_of(self, trainer: int) -> int:
        return next(parent.pid for parent in psutil.Process(trainer).parents() if parent.name() == "raylet")

    def replace_node(self) -> None:
        raise NotImplementedError


@contextlib.contextmanager
def running(
    command: Sequence[str | Path], log: Path, env: Mapping[str, str], **options: Any
) -> Iterator[subprocess.Popen]:
    with log.open("a") as output:
        options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output} | options
        with subprocess.Popen(
            command, env={**os.environ, **env}, start_new_session=True, **options
        ) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    kill_family(process.pid)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class OutlastLoop(System):
    name = "outlast-loop"
    script = "loop.py"
    has_nodes = True
    outlives_trials = False  # It stops a job that keeps failing, and waits out capacity that flaps.
    job_id = ""

    def platform(self, *arguments: str) -> Any:
        command = [str(Path(sys.executable).with_name("platform")), *arguments, "--json"]
        env = {**os.environ, "PLATFORM_HOME": str(self._folder / "home")}
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=180)
        if not done.stdout:
            raise RuntimeError(f"platform {' '.join(arguments)}: {done.stderr}")
        return json.loads(done.stdout)

    def up(self) -> Any:
        return self.platform("up", "--nodes", str(RANKS), "--cpus", "1")

    @contextlib.contextmanager
    def cluster(self) -> Iterator[None]:
        try:
            self.replace_node()
            yield
        finally:
            self.platform("down")

    @contextlib.contextmanager
    def job(self, folder: Path, options: Sequence[str]) -> Iterator[None]:
        spec = {
            "name": "recovery",
            "run": ["python", self.script, str(folder), *options],
            "workdir": str(WORKLOAD),
            "workers": {"min": RANKS - 1, "max": RANKS},
        }
        (folder / "job.yaml").write_text(json.dumps(spec))
        self.job_id = self.platform("submit", str(folder / "job.yaml"), "--detach")["id"]
        try:
            yield
        finally:
            self.platform("cancel", self.job_id)

    def check_job(self) -> None:
        if failure := self.platform("status", self.job_id)["failure"]:
            raise RuntimeError(f"{self.job_id} failed: {failure['message']}")

    def raylet_of(self, trainer: int) -> int:
        workers = self.platform("status", self.job_id)["workers"]
        node = next(worker["node"] for worker in workers if worker["pid"] == trainer)
        return next(each["pid"] for each in self.platform("nodes") if each["id"] == node)

    def replace_node(self) -> None:
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            self.up()
            healthy = [node for node in self.platform("nodes") if node["state"] == "HEALTHY"]
            if sum(psutil.pid_exists(node["pid"]) for node in healthy) == RANKS:
                return
        raise TimeoutError("the cluster did not return to its full size")


class OutlastScript(OutlastLoop):
    name = "outlast-ddp"
    script = "ddp.py"
    fault_options = ("--save-every", "1")


class Torchrun(System):
    """It gives a frozen rank 30 s to obey SIGTERM, whatever `--shutdown-timeout` says."""

    name = "torchrun"
    fault_options = ("--save-every", "1", *SHORT_TIMEOUT)

    @contextlib.contextmanager
    def job(self, folder: Path, options: Sequence[str], script: str = "ddp.py") -> Iterator[None]:
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
        command += [
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{free_port()}",
            "--local-addr=127.0.0.1",
        ]
        command += ["--max-restarts=1000", "--monitor-interval=0.01"]
        command += [f"--log-dir={folder}", str(WORKLOAD / script), str(folder), *options]
        # With the shared store, restarted ranks read the addresses of their dead predecessors.
        with running(command, folder / "output", {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}):
            yield


class RayTrain(System):
    name = "ray-train"
    has_nodes = True
    fault_options = ("--save-every", "1", *SHORT_TIMEOUT)

    @contextlib.contextmanager
    def cluster(self) -> Iterator[None]:
        # Without this file in HOME, Ray asks three clouds' metadata services where it is.
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        self._env = {
            "HOME": str(self._folder),
            "PYTHONPATH": str(WORKLOAD),
            "RAY_AUTH_MODE": "token",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps it on loopback.
            "RAY_TMPDIR": str(self._folder.parent),  # Socket paths must be short.
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
            "TORCH_PROCESS_GROUP_SHUTDOWN_TIMEOUT_S": "0",
        }
        command = [self._peers, WORKLOAD / "ray_cluster.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        with running(command, self._folder / "output", self._env, **pipes) as self._cluster:
            for _ in range(RANKS + 1):  # With a spare, it need not wait for a lost node's replacement.
                self.replace_node()
            yield

    def job(self, folder: Path, options: Sequence[str]) -> AbstractContextManager[Any]:
        command = [self._peers, WORKLOAD / "ray_train_driver.py", folder, *options]
        return running(command, folder / "output", self._env)

    def replace_node(self) -> None:
        self._cluster.stdin.write("\n")
        answer = next((line for line in self._cluster.stdout if line.startswith("address ")), None)
        if answer is None:
            raise RuntimeError(f"Ray did not start: see {self._folder / 'output'}")
        self._env["RAY_ADDRESS"] = answer.split()[1]


class Torchft(System):
    name = "torchft"
    fault_options = SHORT_TIMEOUT

    @contextlib.contextmanager
    def job(self, folder: Path, options: Sequence[str]) -> Iterator[None]:
        address, log, finished = f"127.0.0.1:{free_port()}", folder / "output", threading.Event()
        lighthouse = [self._peers.with_name("torchft_lighthouse"), f"--bind={address}"]
        lighthouse += [f"--min_replicas={RANKS - 1}", "--quorum_tick_ms=10", "--heartbeat_timeout_ms=300"]
        lighthouse += ["--join_timeout_ms=300"]
        replica = [self._peers, WORKLOAD / "torchft_replica.py", folder, *options]

        def keep_running(index: int) -> None:
            """torchft leaves restarts to a scheduler. This one is instant."""
            env = {"REPLICA": str(index), "TORCHFT_LIGHTHOUSE": f"http://{address}"}
            while not finished.is_set():
                with running(replica, log, env) as process:
                    while process.poll() is None and not finished.wait(0.01):
                        pass

        keepers = [threading.Thread(target=keep_running, args=[index]) for index in range(RANKS)]
        with running(lighthouse, log, {}):
            for keeper in keepers:
                keeper.start()
            try:
                yield
            finally:
                finished.set()
                for keeper in keepers:
                    keeper.join()


SYSTEMS = {system.name: system for system in (OutlastLoop, OutlastScript, Torchrun, RayTrain, Torchft)}
