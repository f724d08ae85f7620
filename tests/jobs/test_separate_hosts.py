"""What only hosts with their own network and disks can show."""

import pytest

from support.hosts import hosts
from support.training import LONG, Trial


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
