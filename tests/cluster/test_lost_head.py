import sqlite3
from contextlib import closing, suppress

import psutil

from support.cluster import Cluster
from support.training import LONG, Trial
from support.waiting import wait_until


def test_jobs_and_schedules_come_back_after_every_process_is_killed(waiter, tmp_path):
    with Cluster(nodes=1, cpus=2) as cluster:
        trial = Trial(tmp_path, **LONG, exact=True).submit(
            cluster, workers=2, checkpoint={"every": "3 steps"}
        )
        queued = cluster.client.submit(waiter.spec())
        cluster.run("submit", waiter.spec(name="nightly", schedule="0 0 29 2 *"))
        wait_until(lambda: trial.job.status().checkpoint_step, "a checkpoint")

        for process in (everything := cluster.processes()):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: not cluster.processes(), f"{len(everything)} processes to die")
        stepped = len(trial.trace("step"))
        with closing(sqlite3.connect(cluster.home / "state" / "controller.db")) as database, database:
            database.execute("UPDATE schedules SET record = json_set(record, '$.next_at', 1.0)")

        assert cluster.json("status", trial.job.id)["state"] in ("RECOVERING", "WAITING_TO_RETRY")
        waiter.release()
        assert trial.finish().restarts == 1
        assert trial.trace("step")[stepped]["step"] >= 3
        trial.assert_undisturbed()
        assert queued.wait(60).state == cluster.client.job("nightly").wait(60).state == "SUCCEEDED"
        (schedule,) = cluster.json("schedules")
        assert [job.id for job in cluster.client.jobs() if job.name == "nightly"] == [schedule["last_run"]]
