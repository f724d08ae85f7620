"""PLATFORM_HOME: where everything local is kept."""

import fcntl
import os
import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel

HOME_VARIABLE = "PLATFORM_HOME"
MARK_VARIABLE = "OUTLAST_CLUSTER"
"""Inherited by every process of a cluster, so that they can be found whatever became of their parents."""
NO_HEAD = "no head"
"""`Home.ray_life` while an existing Ray cluster has none."""
MOST_CPUS = 4096
"""Logical CPUs of one local node."""
IDLE_EXIT_CODE = 75
"""How the controller tells the daemon that an automatic cluster is no longer needed."""


class NodeOrder(BaseModel):
    name: str
    cpus: int
    seat: int = 1
    """Stands for a machine. A dead node's successor takes its seat, and so its health record."""


class ClusterRequest(BaseModel):
    """What is fixed when a cluster starts."""

    host: str = "127.0.0.1"
    port: int = 0
    existing_ray: str | None = None
    """The address of someone else's Ray cluster. None when the daemon runs Ray itself."""
    automatic: bool = False
    """Started by a command that needed a cluster, so it stops once idle."""
    checkpoints: str | None = None
    """Where jobs that name no `checkpoint.path` write, if not in the home."""


class ClusterPlan(ClusterRequest):
    """What the commands have asked for. Written only while holding `Home.plan_lock`."""

    mark: str
    temp_dir: Path
    daemon_pid: int = 0
    foreground: bool = False
    """The daemon belongs to a terminal or a service manager, so no command starts another in its place."""
    nodes: list[NodeOrder] = []
    """Every node ever ordered. The daemon starts each one once."""

    @property
    def address(self) -> str:
        return f"http://{'127.0.0.1' if self.host == '0.0.0.0' else self.host}:{self.port}"


class DaemonReport(BaseModel):
    """What came of the plan. Written only by the daemon."""

    ray_address: str | None = None
    """None while Ray has no head."""
    ray_cluster_id: str | None = None
    """Of an existing cluster."""
    ended_nodes: list[str] = []


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def from_environment(cls) -> Self:
        return cls(Path(os.environ.get(HOME_VARIABLE) or "~/.outlast").expanduser().resolve())

    @property
    def token_file(self) -> Path:
        return self.root / "token"

    @property
    def state(self) -> Path:
        """The database, code archives and logs. They hold users' secrets, so only the owner may enter."""
        return self.root / "state"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def fleet_file(self) -> Path:
        return self.root / "fleet.yaml"

    @property
    def settings_file(self) -> Path:
        return self.root / "settings.yaml"

    @property
    def recipe_file(self) -> Path:
        return self.root / "recipe.json"

    @property
    def log_file(self) -> Path:
        return self.state / "cluster.log"

    @property
    def plan_file(self) -> Path:
        return self.state / "plan.json"

    @property
    def report_file(self) -> Path:
        return self.state / "daemon.json"

    @property
    def plan_lock(self) -> Path:
        return self.state / "plan.lock"

    @property
    def daemon_lock(self) -> Path:
        """Locked for as long as the daemon lives."""
        return self.state / "daemon.lock"

    def create(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.state.mkdir(mode=0o700, exist_ok=True)

    def create_token(self) -> None:
        """An operator may have put one there. A blank one would let everybody in."""
        if not self.token_file.exists():
            write_privately(self.token_file, secrets.token_hex(32))
        if not re.fullmatch(rb"[!-~]{16,}", self.token_file.read_bytes().strip()):
            raise OSError(
                f"{self.token_file} must hold only a token: 16 or more ASCII characters, with no spaces or "
                "byte order mark. `openssl rand -hex 32` makes one."
            )

    def token(self) -> str:
        return self.token_file.read_text().strip()

    def checkpoint_root(self, job_name: str) -> str:
        """For a job that names no `checkpoint.path`."""
        plan = self.plan()
        return f"{(plan and plan.checkpoints) or self.checkpoints}/{job_name}"

    def ray_life(self) -> str:
        """Changes when Ray's head has ended, and every supervisor with it."""
        plan = self.plan()
        if plan is None:
            return ""
        return (self.report().ray_cluster_id or NO_HEAD) if plan.existing_ray else plan.mark

    def plan(self) -> ClusterPlan | None:
        """The plan of the cluster that runs, or of one that ended without `platform down`."""
        try:
            return ClusterPlan.model_validate_json(self.plan_file.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None

    def running_plan(self) -> ClusterPlan | None:
        return self.plan() if self.daemon_is_alive() else None

    def report(self) -> DaemonReport:
        try:
            return DaemonReport.model_validate_json(self.report_file.read_bytes())
        except FileNotFoundError:
            return DaemonReport()

    def daemon_is_alive(self) -> bool:
        try:
            with self.daemon_lock.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except (FileNotFoundError, NotADirectoryError):
            pass
        return False


def write_privately(path: Path, text: str) -> None:
    """Replace `path` in one step with a file that only its owner can read."""
    draft = path.with_name(f".{path.name}.new")
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
    draft.replace(path)
