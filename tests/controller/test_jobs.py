"""The life of a job, through the client on one side and the supervisor's contract on the other."""

import io
import math
import sqlite3
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from outlast.client import JobNotFound, Refused
from outlast.contract import LogLines
from outlast.controller.capacity import Amount, Capacity
from outlast.controller.jobs import Jobs
from outlast.controller.queue import Queue
from outlast.controller.schema import StoreError
from outlast.controller.store import Store
from outlast.records import Event, TimeSpent
from outlast.spec import JobSpec


def lose_supervisor(served, job):
    served.act(
        lambda: served.core.jobs.lose_supervisor(served.core.jobs.find(job.id), time.time(), "Killed.")
    )


def change_node(served, name, **seen):
    served.act(lambda: setattr(served.nodes[name], "ray", replace(served.nodes[name].ray, **seen)))


def test_a_job_from_submission_to_success(served):
    job = served.submit(workers=3, env={"KEY": "hunter2"})
    assert served.launched == [(job.id, 1)]
    assert job.status().state == "STARTING"

    supervisor = served.supervisor(job.id)
    assert supervisor.assignment.spec.env == {"KEY": "hunter2"}
    assert supervisor.assignment.directive.slots == {"a": 1, "b": 1, "c": 1}
    assert supervisor.assignment.checkpoint_path == str(served.home.checkpoints / "job" / job.id)
    assert zipfile.ZipFile(io.BytesIO(supervisor.http.get("/code").content)).namelist() == ["train.py"]

    supervisor.report(state="RUNNING", logs=[LogLines(rank=0, lines=["one", "two"])])
    supervisor.report(
        state="SUCCEEDED",
        time_spent=TimeSpent(productive=3, starting=1),
        events=[Event(time=1, type="succeeded", message="Done.")],
    )
    assert (job.wait().state, job.status().goodput) == ("SUCCEEDED", 0.75)
    assert job.logs() == "[0] one\n[0] two\n"
    assert [event.type for event in job.events()] == ["submitted", "succeeded"]
    for path in ("/api/jobs", f"/api/jobs/{job.id}/updates?logs=0&events=0"):
        assert "hunter2" not in served.http.get(path).raise_for_status().text


def test_a_name_stands_for_its_newest_run(served):
    first, second = served.submit(), served.submit()
    assert served.client.job("job").id == second.id != first.id
    assert [job.id for job in served.client.jobs()] == [second.id, first.id]
    for unknown in ("other", "", "..", "job/events", "job?x", "job#"):
        with pytest.raises(JobNotFound):
            served.client.job(unknown)


def test_the_queue_goes_by_priority_and_then_by_age(served):
    first = served.submit(workers=3, priority=5)
    waiting = [served.submit(workers=3, priority=priority) for priority in (0, 0, 5)]
    assert "other jobs" in waiting[0].status().reason
    assert [job.status().queue_position for job in (first, *waiting)] == [None, 2, 3, 1]
    for _ in waiting:
        served.supervisor(served.launched[-1][0]).report(state="SUCCEEDED")
    assert [id for id, _ in served.launched] == [first.id, waiting[2].id, waiting[0].id, waiting[1].id]


def test_a_job_that_no_node_fits_says_so_and_starts_when_one_joins(served):
    job = served.submit(resources={"gpu": 1})
    assert "No node can ever fit" in job.status().reason
    served.act(lambda: served.add_node("gpu", Amount(cpu=1, gpu=1)))
    assert (job.status().state, job.status().reason) == ("STARTING", "")


def test_gpu_auto_is_settled_once(served):
    on_cpu = served.submit(resources={"gpu": "auto"})
    served.act(lambda: served.add_node("gpu", Amount(cpu=1, gpu=1)))
    on_gpu = served.submit(resources={"gpu": "auto"})
    assert [served.supervisor(job.id).assignment.gpus_per_worker for job in (on_cpu, on_gpu)] == [0, 1]


def test_slots_follow_the_nodes(served):
    supervisor = served.supervisor(served.submit(workers={"min": 2, "max": 3}).id)
    change_node(served, "a", draining=True)
    directive = supervisor.report()
    assert (directive.slots, directive.lost_nodes, directive.shortfall) == ({"b": 1, "c": 1}, [], "")

    change_node(served, "b", death="gone")
    directive = supervisor.report()
    assert (directive.slots, directive.lost_nodes) == ({"c": 1}, ["b"])
    assert "room for 1" in directive.shortfall

    served.act(lambda: served.add_node("d"))
    assert supervisor.report().slots == {"c": 1, "d": 1}


def test_a_job_gets_no_more_than_it_can_use_plus_its_spares(served):
    job = served.submit(workers={"min": 1, "max": 3}, spares=1)
    assert sum(served.supervisor(job.id).report(useful_workers=1).slots.values()) == 2
    with pytest.raises(Refused, match="at most 1"):
        job.resize(2)


def test_a_node_on_which_a_job_lost_contact_gets_nothing_new(served):
    served.supervisor(served.submit().id).report(silent_nodes=["b", "never heard of"])
    assert served.supervisor(served.submit(workers={"max": 3}).id).assignment.directive.slots == {"c": 1}


def test_a_new_worker_is_not_mistaken_for_what_another_user_of_ray_holds(served):
    change_node(served, "a", total=Amount(cpu=2), used=Amount(cpu=1))
    supervisor = served.supervisor(served.submit(workers={"max": 4}).id)
    slots = supervisor.assignment.directive.slots
    assert supervisor.report(held=slots).slots == slots == {"a": 1, "b": 1, "c": 1}


def test_resize(served):
    job = served.submit(workers={"min": 2, "max": 3})
    supervisor = served.supervisor(job.id)
    job.resize(1)
    directive = supervisor.report()
    assert (directive.min_workers, directive.max_workers, directive.slots) == (1, 1, {"a": 1})
    with pytest.raises(Refused, match="room for 3"):
        job.resize(4)
    with pytest.raises(Refused):
        job.resize(0)
    supervisor.report(state="SUCCEEDED")
    with pytest.raises(Refused, match="has ended"):
        job.resize(2)


def test_cancel_goes_through_the_supervisor_and_retry_resumes_in_the_same_folder(served):
    job = served.submit()
    first = served.supervisor(job.id)
    first.report(state="RUNNING", step=7)
    with pytest.raises(Refused, match="RUNNING"):
        job.retry()
    with ThreadPoolExecutor() as pool:
        cancelling = pool.submit(job.cancel)
        while not first.report().cancel:
            assert not cancelling.done()
        first.report(state="CANCELLED")
        assert cancelling.result().state == "CANCELLED"

    assert job.retry().state == "STARTING"
    second = served.supervisor(job.id).assignment
    assert (second.checkpoint_path, second.progress.step) == (first.assignment.checkpoint_path, 7)
    assert not second.directive.cancel


def test_a_queued_job_is_cancelled_at_once(served):
    assert served.submit(workers=4).cancel().state == "CANCELLED"
    assert served.launched == []


def test_a_report_sent_again_is_applied_once_even_across_a_restart(served):
    job = served.submit()
    supervisor = served.supervisor(job.id)
    news = {"logs": [LogLines(rank=0, lines=["once"])], "events": [Event(time=1, type="x", message="x")]}
    supervisor.report(state="FAILED", **news)
    served.restart()
    supervisor.report(again=True, **news)
    assert job.logs() == "[0] once\n"
    assert len(job.events()) == 2


def test_log_lines_written_but_never_committed_do_not_show(served):
    job = served.submit()
    supervisor = served.supervisor(job.id)
    supervisor.report(logs=[LogLines(rank=0, lines=["kept"])])
    with (served.home.state / "logs" / f"{job.id}.jsonl").open("a") as log:
        log.write('[0, false, ["torn')
    assert job.logs() == "[0] kept\n"
    supervisor.report(logs=[LogLines(rank=1, lines=["next"])])
    assert job.logs() == "[0] kept\n[1] next\n"


def test_a_long_log_comes_in_pages_and_a_follower_outlasts_a_restart(served):
    job = served.submit()
    lines = [f"{number:0100}" for number in range(10_000)]
    supervisor = served.supervisor(job.id)
    supervisor.report(logs=[LogLines(rank=0, lines=lines)])
    updates = job.updates()
    first_page = next(updates).logs
    assert 0 < len(first_page) < len(lines) / 2

    served.restart()
    supervisor.report(state="SUCCEEDED", logs=[LogLines(rank=0, lines=["end"])])
    rest = [line for update in updates for line in update.logs]
    assert [line.text for line in first_page + rest] == [*lines, "end"]


def test_a_loss_that_is_not_a_number_harms_nothing(served):
    job = served.submit()
    served.supervisor(job.id).report(step=3, loss=math.nan, metrics={"norm": math.inf, "lr": 0.1})
    served.restart()
    assert (job.status().step, job.status().metrics["lr"]) == (3, 0.1)


def test_the_step_is_a_number_even_when_the_script_reports_none(served):
    job = served.submit()
    assert job.status().step == 0
    served.supervisor(job.id).report(state="RUNNING")
    status = served.http.get(f"/api/jobs/{job.id}").json()
    assert (status["step"], status["total_steps"]) == (0, None)
    lose_supervisor(served, job)
    assert served.supervisor(job.id).assignment.progress.step is None


def test_wait_can_time_out(served):
    with pytest.raises(TimeoutError, match="still STARTING"):
        served.submit().wait(timeout=0.05)


def test_a_lost_supervisor_is_replaced_and_fenced(served):
    job = served.submit(workers=2)
    old = served.supervisor(job.id)
    old.report(state="RUNNING", step=5, world_size=2)
    lose_supervisor(served, job)
    assert (job.status().state, job.status().restarts) == ("RECOVERING", 1)
    assert job.events()[-1].type == "supervisor_lost"

    assert old.send(state="FAILED").status_code == old.http.get("/assignment").status_code == 409
    new = served.supervisor(job.id).assignment
    assert (new.progress.step, new.directive.slots) == (5, old.assignment.directive.slots)


def test_supervisors_that_die_without_progress_fail_the_job(served):
    job = served.submit()
    for step in range(1, 7):
        served.supervisor(job.id).report(step=step)
        lose_supervisor(served, job)
    for _ in range(3):
        assert job.status().state == "RECOVERING"
        lose_supervisor(served, job)
    assert (job.status().state, job.status().failure.kind) == ("FAILED", "supervisor_lost")


def test_every_second_without_a_supervisor_is_accounted_for(tmp_path):
    with closing(Store(tmp_path)) as store:
        jobs, nodes = Jobs(store), {"a": Capacity(Amount(cpu=1))}
        job = jobs.submit(JobSpec(name="x", run="true"), 100, code="", request_id="1", checkpoint_root="/x")
        assert jobs.status(job, 104).time_spent == TimeSpent(queued=4)
        Queue(jobs).schedule(nodes, {"a"}, 110)
        assert jobs.attach(job, 1, 112).progress.time_spent == TimeSpent(queued=10, starting=2)
        jobs.lose_supervisor(job, 112, "")
        Queue(jobs).schedule(nodes, {"a"}, 113)
        assert jobs.attach(job, 2, 115).progress.time_spent == TimeSpent(queued=11, starting=2, recovering=2)


def test_a_new_local_cluster_knows_that_the_old_ones_jobs_do_not_run(tmp_path):
    with closing(Store(tmp_path)) as store:
        old = Jobs(store, "old")
        old.submit(JobSpec(name="x", run="true"), 0, code="", request_id="1", checkpoint_root="/x")
        Queue(old).schedule({"a": Capacity(Amount(cpu=1))}, {"a"}, 0)
        for cluster, state in [("old", "STARTING"), ("new", "RECOVERING")]:
            jobs = Jobs(store, cluster)
            jobs.lose_earlier_cluster(1)
            assert jobs.find("x").run.progress.state == state


def test_a_database_from_a_later_release_is_refused_untouched(tmp_path):
    with closing(sqlite3.connect(tmp_path / "controller.db")) as database:
        database.execute("PRAGMA user_version = 999")
        with pytest.raises(StoreError, match="Upgrade"):
            Store(tmp_path)
        assert database.execute("SELECT * FROM sqlite_master").fetchall() == []
