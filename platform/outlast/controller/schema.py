"""The controller's database: its tables, and how one from an earlier release is brought up to date."""

import sqlite3
from pathlib import Path

_MIGRATIONS = [
    """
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
    CREATE TABLE nodes (identity TEXT PRIMARY KEY, record TEXT NOT NULL);
    """,
    """
    ALTER TABLE jobs ADD COLUMN finished_at REAL;
    ALTER TABLE jobs ADD COLUMN code TEXT;  -- NULL once pruned
    UPDATE jobs SET finished_at = json_extract(run, '$.finished_at'), code = json_extract(run, '$.code');
    CREATE INDEX finished_jobs ON jobs (number, id) WHERE finished;
    CREATE INDEX jobs_by_end ON jobs (finished_at, id) WHERE finished AND code NOT NULL;
    CREATE INDEX jobs_by_code ON jobs (code);
    ALTER TABLE events ADD COLUMN failure TEXT;
    CREATE TABLE schedules (name TEXT PRIMARY KEY, spec TEXT NOT NULL, record TEXT NOT NULL);
    CREATE TABLE outbox (number INTEGER PRIMARY KEY, job TEXT, url TEXT NOT NULL, body TEXT NOT NULL);
    """,
]
"""Each takes the database to the next version, and never changes once it is released."""
SCHEMA_VERSION = len(_MIGRATIONS)


class StoreError(Exception):
    pass


def open_database(path: Path) -> sqlite3.Connection:
    try:
        database = sqlite3.connect(path, check_same_thread=False)
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            raise StoreError(
                f"{path} has schema version {version}, and this release reads up to {SCHEMA_VERSION}. "
                "Upgrade outlast, or use another PLATFORM_HOME."
            )
        database.execute("PRAGMA journal_mode = WAL")
        if due := "".join(_MIGRATIONS[version:]):
            database.executescript(f"BEGIN; {due} PRAGMA user_version = {SCHEMA_VERSION}; COMMIT;")
    except sqlite3.DatabaseError as error:
        raise StoreError(f"{path} cannot be opened: {error}. Restore it, or move it away.") from error
    return database
