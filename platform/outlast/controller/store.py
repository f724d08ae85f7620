"""What the controller keeps: jobs, events and nodes in SQLite, code archives and logs as files beside it."""

import json
import shutil
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel

from outlast.contract import LogLines
from outlast.controller.messages import LogLine
from outlast.health.node_record import NodeRecord
from outlast.records import Event, Progress
from outlast.spec import JobSpec

SCHEMA_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    request_id TEXT NOT NULL UNIQUE,
    checkpoint_root TEXT NOT NULL,
    finished INTEGER NOT NULL,
    spec TEXT NOT NULL,
    run TEXT NOT NULL
);
CREATE INDEX jobs_by_name ON jobs (name);
CREATE INDEX jobs_by_checkpoint_root ON jobs (checkpoint_root);
CREATE INDEX unfinished_jobs ON jobs (finished) WHERE NOT finished;
CREATE TABLE events (
    number INTEGER PRIMARY KEY,
    job TEXT NOT NULL,
    time REAL NOT NULL,
    type TEXT NOT NULL,
    message TEXT NOT NULL
);
CREATE INDEX events_by_job ON events (job, number);
CREATE TABLE nodes (
    identity TEXT PRIMARY KEY,
    record TEXT NOT NULL
);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
_LINES_PER_RECORD = 200


class StoreError(Exception):
    pass


class Run(BaseModel):
    """Everything about a job but its spec. Stored as JSON, so a field added later needs a default."""

    id: str
    code: str
    checkpoint_root: str
    resume_from: str | None = None
    notices: list[str] = []
    submitted_at: float
    queued_at: float
    started_at: float | None = None
    finished_at: float | None = None
    progress: Progress = Progress()
    accounted_until: float
    """`progress.time_spent` covers the job's life up to here."""
    log_bytes: int = 0
    """The log file's committed length. Anything beyond it belongs to a report that will be sent again."""

    size: int | None = None
    """Set by `platform resize`."""
    cancelled_at: float | None = None
    retry_request: str = ""
    useful_workers: int | None = None
    gpus_per_worker: int = 0

    admitted: bool = False
    slots: dict[str, int] = {}
    held: dict[str, int] = {}
    newly_held: dict[str, int] = {}
    newly_held_at: float = 0.0
    shortfall: str = ""
    nodes_used: list[str] = []
    lost_nodes: list[str] = []

    epoch: int = 0
    supervised: bool = False
    """The supervisor of `epoch` has been ordered, and has not ended."""
    cluster: str = ""
    """The mark of the local cluster in which it runs."""
    attached: bool = False
    """It has fetched its assignment, and keeps the time from then on."""
    attached_at: float = 0.0
    sequence: int = 0
    deaths_in_a_row: int = 0
    furthest_step: int = 0


class Job:
    def __init__(self, spec: JobSpec, run: Run) -> None:
        self.spec, self.run = spec, run

    @property
    def checkpoint_path(self) -> str:
        return f"{self.run.checkpoint_root.rstrip('/')}/{self.run.id}"

    @property
    def worker_range(self) -> tuple[int, int]:
        size = self.run.size
        return (size, size) if size else (self.spec.workers.min, self.spec.workers.max)


class Store:
    def __init__(self, folder: Path) -> None:
        self._code_folder, self._log_folder = folder / "code", folder / "logs"
        self.upload_folder = folder / "uploads"
        shutil.rmtree(self.upload_folder, ignore_errors=True)
        for needed in (self._code_folder, self._log_folder, self.upload_folder):
            needed.mkdir(parents=True, exist_ok=True)
        path = folder / "controller.db"
        try:
            self._db = sqlite3.connect(path, check_same_thread=False)
            self._db.execute("PRAGMA journal_mode = WAL")
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
        except sqlite3.DatabaseError as error:
            raise StoreError(f"{path} cannot be opened: {error}. Restore it, or move it away.") from error
        if version > SCHEMA_VERSION:
            raise StoreError(
                f"{path} has schema version {version}, and this release reads up to {SCHEMA_VERSION}. "
                "Upgrade outlast, or use another PLATFORM_HOME."
            )
        if version == 0:
            self._db.executescript(_SCHEMA)

    def close(self) -> None:
        self._db.close()

    def add(self, job: Job, request_id: str, events: Sequence[Event]) -> None:
        self._db.execute("PRAGMA synchronous = FULL")
        run = job.run
        with self._db:
            self._db.execute(
                "INSERT INTO jobs VALUES (NULL, ?, ?, ?, ?, 0, ?, ?)",
                (
                    run.id,
                    job.spec.name,
                    request_id,
                    run.checkpoint_root,
                    job.spec.model_dump_json(exclude_none=True),
                    run.model_dump_json(),
                ),
            )
            self._add_events(run.id, events)

    def save(self, run: Run, events: Sequence[Event] = (), *, durable: bool = True) -> None:
        """What is not `durable` outlasts the controller's death, but perhaps not a power cut."""
        self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        with self._db:
            self._db.execute(
                "UPDATE jobs SET run = ?, finished = ? WHERE id = ?",
                (run.model_dump_json(), run.progress.state.is_final, run.id),
            )
            self._add_events(run.id, events)

    def _add_events(self, job: str, events: Sequence[Event]) -> None:
        rows = [(job, event.time, event.type, event.message) for event in events]
        self._db.executemany("INSERT INTO events VALUES (NULL, ?, ?, ?, ?)", rows)

    def id_of(self, id_or_name: str) -> str | None:
        query = (
            "SELECT id FROM jobs WHERE id = :key OR name = :key ORDER BY id = :key DESC, number DESC LIMIT 1"
        )
        return next((id for (id,) in self._db.execute(query, {"key": id_or_name})), None)

    def id_of_request(self, request_id: str) -> str | None:
        rows = self._db.execute("SELECT id FROM jobs WHERE request_id = ?", (request_id,))
        return next((id for (id,) in rows), None)

    def newest_ids(self, limit: int) -> list[str]:
        return [
            id for (id,) in self._db.execute("SELECT id FROM jobs ORDER BY number DESC LIMIT ?", (limit,))
        ]

    def finished_ids(self, containing: str, skip: int, limit: int) -> tuple[list[str], int]:
        rows = "FROM jobs WHERE finished AND instr(lower(id), lower(?))"
        (total,) = self._db.execute(f"SELECT count(*) {rows}", (containing,)).fetchone()
        page = self._db.execute(
            f"SELECT id {rows} ORDER BY number DESC LIMIT ? OFFSET ?", (containing, limit, skip)
        )
        return [id for (id,) in page], total

    def ids_finished_since(self, since: float, limit: int) -> list[str]:
        return [
            id
            for (id,) in self._db.execute(
                "SELECT id FROM jobs WHERE finished AND json_extract(run, '$.finished_at') >= ? ORDER BY number DESC LIMIT ?",
                (since, limit),
            )
        ]

    def log_record_at(self, run: Run, offset: int) -> int:
        import mmap

        if offset <= 0:
            return 0
        with (self._log_folder / f"{run.id}.jsonl").open("rb") as file:
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as log:
                return log.rfind(b"\n", 0, offset) + 1

    def load(self, id: str) -> Job:
        return self._jobs("WHERE id = ?", id)[0]

    def unfinished(self) -> list[Job]:
        return self._jobs("WHERE NOT finished")

    def _jobs(self, condition: str, *values: object) -> list[Job]:
        rows = self._db.execute(f"SELECT spec, run FROM jobs {condition}", values)
        return [Job(JobSpec.model_validate_json(spec), Run.model_validate_json(run)) for spec, run in rows]

    def has_checkpoints_under(self, checkpoint_root: str) -> bool:
        query = (
            "SELECT 1 FROM jobs WHERE checkpoint_root = ? "
            "AND json_extract(run, '$.progress.checkpoint_step') NOT NULL"
        )
        return self._db.execute(query, (checkpoint_root,)).fetchone() is not None

    def events(self, job: str, after: int = 0, limit: int = -1) -> tuple[list[Event], int]:
        """Events, and the offset from which to ask for later ones."""
        query = (
            "SELECT number, time, type, message FROM events WHERE job = ? AND number > ? ORDER BY 1 LIMIT ?"
        )
        rows = self._db.execute(query, (job, after, limit)).fetchall()
        events = [Event(time=time, type=type, message=message) for _, time, type, message in rows]
        return events, rows[-1][0] if rows else after

    def last_event(self) -> int:
        return self._db.execute("SELECT coalesce(max(number), 0) FROM events").fetchone()[0]

    def node_records(self) -> list[NodeRecord]:
        return [
            NodeRecord.model_validate_json(text) for (text,) in self._db.execute("SELECT record FROM nodes")
        ]

    def save_node(self, record: NodeRecord, *, durable: bool = True) -> None:
        self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        with self._db:
            self._db.execute("REPLACE INTO nodes VALUES (?, ?)", (record.identity, record.model_dump_json()))

    def code_file(self, digest: str) -> Path:
        return self._code_folder / f"{digest}.zip"

    def append_logs(self, run: Run, batches: Iterable[LogLines]) -> None:
        """The lines count as written once `run` is saved."""
        with (self._log_folder / f"{run.id}.jsonl").open("ab") as file:
            end = file.truncate(min(run.log_bytes, file.tell()))
            for batch in batches:
                for start in range(0, len(batch.lines), _LINES_PER_RECORD):
                    record = [batch.rank, batch.traceback, batch.lines[start : start + _LINES_PER_RECORD]]
                    end += file.write(json.dumps(record).encode() + b"\n")
        run.log_bytes = end

    def read_logs(self, run: Run, offset: int, about_bytes: int) -> tuple[list[LogLine], int]:
        """Lines from `offset`, and the offset after them."""
        lines: list[LogLine] = []
        end = min(run.log_bytes, offset + about_bytes)
        if offset >= end:
            return lines, offset
        with (self._log_folder / f"{run.id}.jsonl").open("rb") as file:
            file.seek(offset)
            while file.tell() < end:
                if not (record := file.readline()).endswith(b"\n"):
                    return lines, run.log_bytes  # A power cut took the end of the file.
                rank, traceback, texts = json.loads(record)
                lines += [LogLine(rank=rank, text=text, traceback=traceback) for text in texts]
            return lines, file.tell()
