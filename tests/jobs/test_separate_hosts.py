"""What only hosts with their own network and disks can show."""

import re

import pytest

from outlast import JobSpec
from support.hosts import hosts
from support.training import LONG, Trial
from support.waiting import wait_until


@pytest.fixture(scope="module")
def two_hosts():
    with hosts(cpus=[2, 1]) as made:
        yield made


def test_a_checkpoint_folder_that_hosts_do_not_share_is_found_before_training(two_hosts, tmp_path):
    trial = Trial(tmp_path).submit(
        two_hosts.cluster, workers=3, checkpoint={"path": str(two_hosts.local_disk)}
    )
    assert trial.finish("FAILED").failure.kind == "checkpoint_path_not_shared"
    assert trial.trace("start") == []


def test_a_run_does_not_start_over_on_a_host_that_lacks_its_checkpoints(two_hosts, tmp_path):
    cluster = two_hosts.cluster
    spec = JobSpec(name="one", run="false", workdir=tmp_path, checkpoint={"path": str(two_hosts.local_disk)})
    job = cluster.client.submit(spec)
    first = cluster.client.node(job.wait(timeout=60).failure.node)
    first.cordon()
    job.retry()
    assert job.wait(timeout=60).failure.kind == "checkpoint_path_not_shared"
    assert first.release().state == "HEALTHY"


def test_a_job_resumes_by_itself_once_a_killed_head_is_back(two_hosts, tmp_path):
    trial = Trial(tmp_path, **LONG, exact=True)
    trial.submit(two_hosts.cluster, workers=3, checkpoint={"every": "5 steps"})
    stored = wait_until(lambda: trial.job.status().checkpoint_step, "a checkpoint")
    daemon = two_hosts.main_process(0, "controller")

    two_hosts.crash(0, "head")
    wait_until(lambda: trial.job.status().state != "RUNNING", "the job to stop reading RUNNING", timeout=20)
    trial.release("hurry")
    two_hosts.start(0, "head")

    assert trial.finish().checkpoint_path.startswith(str(two_hosts.shared_disk))
    assert int(re.search(r"\d+", trial.events("restored")[0])[0]) >= stored
    trial.assert_undisturbed()
    assert daemon.is_running()


def test_a_host_that_is_cut_off_costs_no_step(two_hosts, tmp_path):
    trial = Trial(tmp_path, **LONG, exact=True, leader_hook=True)
    trial.submit(two_hosts.cluster, workers={"min": 1, "max": 3})
    trial.until_training(3)
    two_hosts.cut_off(2)
    trial.until_training(2)
    assert trial.finish().restarts == 1
    trial.assert_undisturbed()
    trial.assert_no_step_ran_twice()
    assert "node_lost" in trial.events("failure")[0]
