"""Jobs that give way to others, wait to retry, or run out of time."""

import time
from contextlib import closing

from outlast import JobSpec
from outlast_checkpoint.storage import RETRY_FOR_S
from support import s3
from support.hook import Hook
from support.training import LONG, Trial
from support.waiting import wait_until


def sleeper(cluster, folder, name, **keys):
    """Runs until a file of its name exists."""
    (code := folder / "sleeper").mkdir(exist_ok=True)
    run = ["bash", "-c", f"until [ -e {folder / name} ]; do sleep 0.05; done"]
    return cluster.client.submit(JobSpec(name=name, run=run, workdir=code, **keys))


def until(job, state):
    return wait_until(lambda: (status := job.status()).state == state and status, f"{job.name} to be {state}")


def test_urgent_jobs_shrink_a_job_and_then_preempt_it_at_no_cost_in_steps(cluster, tmp_path):
    trial = Trial(tmp_path, **LONG, exact=True).submit(cluster, workers={"min": 2, "max": 3})
    trial.until_training(3)
    small = sleeper(cluster, tmp_path, "small", priority=1)
    until(small, "RUNNING")
    trial.until_training(2)

    large = sleeper(cluster, tmp_path, "large", priority=1, workers=2)
    until(large, "RUNNING")
    preempted = until(trial.job, "QUEUED")
    assert preempted.checkpoint_step == max(record["step"] for record in trial.trace("step")) + 1
    assert f"Preempted for {large.id}" in cluster.run("status", trial.job.id).stdout

    trial.release("small")
    trial.release("large")
    trial.until_training(3)
    assert (trial.finish().restarts, trial.events("failure")) == (0, [])
    trial.assert_undisturbed()
    trial.assert_no_step_ran_twice()


def test_a_preempted_job_keeps_its_slots_until_storage_has_taken_its_state(cluster, tmp_path):
    with s3.s3_server(tmp_path) as port, closing(s3.Proxy(port)) as proxy:
        env = s3.CREDENTIALS | {"AWS_ENDPOINT_URL": proxy.url}
        trial = Trial(tmp_path, **LONG).submit(cluster, env=env, checkpoint={"path": f"s3://{s3.BUCKET}/x"})
        trial.until_training(1)
        refused = []
        proxy.meddle = lambda method, path: refused.append(time.time()) or (503, "SlowDown")
        urgent = sleeper(cluster, tmp_path, "urgent", priority=1, workers=3)
        wait_until(
            lambda: refused and refused[-1] - refused[0] > RETRY_FOR_S + 1, "an ordinary save's patience"
        )
        assert urgent.status().state == "QUEUED"
        proxy.meddle = lambda method, path: None
        trial.release("urgent")
        assert trial.finish().restarts == 0
    trial.assert_undisturbed()
    trial.assert_no_step_ran_twice()


def test_a_job_that_keeps_failing_frees_its_workers_until_its_next_attempt(cluster, tmp_path):
    fault = {"at": "forward", "step": 7, "do": "infrastructure"}
    faults = [fault, {"at": "start", "after": 0}, {"at": "start", "after": 1, "do": "SIGTERM"}]
    trial = Trial(tmp_path, exact=True, faults=faults)
    trial.submit(cluster, resources={"cpu": 1}, checkpoint={"every": "5 steps"}, retry={"backoff": "6s"})
    waiting = until(trial.job, "WAITING_TO_RETRY")
    assert "Next attempt at" in cluster.run("status").stdout
    wait_until(
        lambda: not any(node.workers or node.cpus_in_use for node in cluster.client.nodes()), "free nodes"
    )
    assert time.time() < waiting.next_attempt_at

    assert trial.finish().restarts == 3
    assert trial.trace("start")[-1]["time"] >= waiting.next_attempt_at
    assert [record["step"] for record in trial.trace("step")].count(0) == 1
    trial.assert_undisturbed()


def test_a_job_that_runs_out_of_time_stores_its_state_and_tells_its_webhook(cluster, tmp_path):
    with Hook() as hook:
        trial = Trial(tmp_path, **LONG, faults=[{"at": "updated", "step": 2, "do": "wait", "for": "late"}])
        trial.submit(cluster, timeout="15s", webhook=hook.url)
        wait_until(lambda: trial.events("timed_out"), "the timeout")
        trial.release("late")
        stopped = until(trial.job, "FAILED")
        assert stopped.failure.kind == "time_limit"
        assert stopped.checkpoint_step == len(trial.trace("step"))

        trial.release("hurry")
        trial.job.retry()
        assert trial.finish().restarts == 0
        wait_until(lambda: len(hook.notices) == 2, "both notices")
    assert [notice["event"] for notice in hook.notices] == ["failed", "finished"]
    trial.assert_undisturbed()
    trial.assert_no_step_ran_twice()
