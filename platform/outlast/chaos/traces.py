"""What the probe has recorded of one job, and the switches that it obeys."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from pydantic import BaseModel, ValidationError

_PROBE = Path(__file__).with_name("probe")


class Process(BaseModel):
    """One process that has stepped an optimizer."""

    pid: int
    rank: int
    steps: int
    first_at: float
    last_at: float
    first_count: int | None
    """The optimizer's own count of steps, before this process took any."""
    counts: bool
    """Whether the optimizer keeps such a count. Plain SGD does not."""
    first_schedulers: dict[str, int]
    learning_rate: float | None


def search_path(environment: Mapping[str, str]) -> str:
    """PYTHONPATH, with the probe first."""
    return os.pathsep.join(filter(None, [str(_PROBE), environment.get("PYTHONPATH")]))


def prepare(folder: Path) -> dict[str, str]:
    """The variables with which a cluster's processes leave their traces in `folder`."""
    (folder / "traces").mkdir()
    return {"OUTLAST_CHAOS_FOLDER": str(folder), "PYTHONPATH": search_path(os.environ)}


@contextmanager
def _switched_on(switch: Path) -> Iterator[None]:
    switch.touch()
    try:
        yield
    finally:
        switch.unlink()


def jitter(folder: Path) -> AbstractContextManager[None]:
    """Jobs that start meanwhile round their gradients differently."""
    return _switched_on(folder / "traces" / "all.jitter")


class Traces:
    def __init__(self, folder: Path, job: str) -> None:
        self._folder, self._job = folder / "traces", job
        self._known: dict[Path, Process] = {}

    def _file(self, name: str) -> Path:
        return self._folder / f"{self._job}.{name}"

    def processes(self) -> list[Process]:
        """In the order of their first steps."""
        for path in self._folder.glob(f"{self._job}.*.steps"):
            try:
                self._known[path] = Process.model_validate_json(path.read_bytes())
            except ValidationError:  # It is being written.
                continue
        return sorted(self._known.values(), key=lambda process: process.first_at)

    def attempts(self) -> list[Process]:
        """Rank 0 of each start."""
        return [process for process in self.processes() if process.rank == 0]

    def final_weights(self) -> Path | None:
        attempts = self.attempts()
        return path if attempts and (path := self._file(f"{attempts[-1].pid}.weights")).exists() else None

    @contextmanager
    def outage(self) -> Iterator[None]:
        self._file("refused").unlink(missing_ok=True)
        with _switched_on(self._file("outage")):
            yield

    @property
    def met_outage(self) -> bool:
        return self._file("refused").exists()

    @property
    def read_checkpoint(self) -> bool:
        return self._file("read").exists()
