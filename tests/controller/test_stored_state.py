"""What a released controller stored must open for ever. The folders under stored/ never change."""

import json
import shutil
import sqlite3
import time
from contextlib import closing
from math import inf
from pathlib import Path

import pytest

from outlast.client import Refused
from outlast.contract import LogLines
from outlast.controller import pruning
from outlast.controller.schema import SCHEMA_VERSION

STORED = Path(__file__).parent / "stored"


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    return whole == part


@pytest.mark.parametrize("version", range(1, SCHEMA_VERSION + 1))
def test_every_version_opens_whole_and_its_jobs_go_on(served, version):
    served.stop()
    shutil.rmtree(served.home.state)
    shutil.copytree(STORED / f"version-{version}", served.home.state)
    with closing(sqlite3.connect(served.home.state / "controller.db")) as database:
        database.executescript((served.home.state / "controller.sql").read_text())
        rows = database.execute("SELECT id, spec, run FROM jobs").fetchall()
    served.start()

    for id, spec, run in rows:
        job = served.core.jobs.find(id)
        assert holds(job.spec.model_dump(mode="json"), json.loads(spec))
        assert holds(job.run.model_dump(mode="json"), json.loads(run))
    states = {job.name: job.state for job in served.client.jobs()}
    assert states == {"done": "SUCCEEDED", "buggy": "FAILED", "running": "RUNNING", "queued": "QUEUED"}
    done = served.client.job("done")
    assert done.logs() == "[0] one\n[0] twö\n"
    assert [event.type for event in done.events()] == ["submitted", "succeeded"]
    assert "new fans" in served.core.warden.records["machine-1"].hold_reason
    assert [each.name for each in served.client.schedules()] == ["nightly"] * (version >= 2)

    served.launched.append((served.client.job("running").id, 1))
    supervisor = served.supervisor(served.launched[0][0])
    assert supervisor.http.get("/code").content.startswith(b"PK")
    supervisor.send()
    supervisor.report(state="SUCCEEDED")
    assert served.client.status("queued").state == "STARTING"


@pytest.mark.parametrize(
    ("typed", "days"), [("90d", 90), ("12 hours", 0.5), ("forever", inf), ("30", 0), ("6M", 0)]
)
def test_a_time_to_keep_that_could_be_misread_prunes_nothing(served, typed, days):
    served.home.settings_file.write_text(f"keep_for: {typed}\n")
    keep_for = served.core.settings.read().keep_for
    assert (keep_for if served.core.settings.is_valid else 0) == days * 86400


def test_pruning_takes_only_what_long_ended_jobs_have_left(served):
    def submit(code, **keys):
        (served.workdir / "train.py").write_text(code)
        job = served.submit(**keys)
        supervisor = served.supervisor(job.id)
        supervisor.report(logs=[LogLines(rank=0, lines=[code])])
        return job, supervisor

    def prune(days):
        now, core = time.time() + days * 86400, served.core
        served.act(lambda: pruning.prune_jobs(core.jobs.store, now, 30 * 86400, core.history.forget))
        served.act(lambda: pruning.prune_archives(core.jobs.store, now, []))
        return len(list(core.jobs.store.code_files()))

    (old, first), (_, second), (alive, _) = submit("own"), submit("shared"), submit("shared")
    first.report(state="FAILED")
    second.report(state="SUCCEEDED")
    assert (prune(29), old.logs()) == (2, "[0] own\n")
    assert (prune(31), old.logs(), alive.logs()) == (1, "", "[0] shared\n")
    assert [event.type for event in old.events()] == ["pruned"]
    assert old.status().state == "FAILED"
    assert [path.name for path in served.home.state.rglob(f"{old.id}*")] == []
    with pytest.raises(Refused, match="resume"):
        old.retry()
