"""A damaged replica on a real cluster."""

import os
import signal
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.cluster import Cluster
from support.training import LONG, Trial

SPEC = {"workers": {"min": 3, "max": 4}, "tensor_parallel": 2}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(nodes=4) as cluster:
        yield cluster


def test_faults_in_every_phase_lose_no_step_while_one_replica_is_intact(cluster, tmp_path):
    faults = [
        {"at": "forward", "step": 2, "rank": 1},
        {"at": "evaluate", "step": 5, "rank": 2},
        {"at": "after vote", "step": 8, "rank": 0},
        {"at": "loss", "step": 10, "rank": 3},
    ]
    trial = Trial(tmp_path, "split_loop.py", split=True, steps=12, faults=faults).submit(cluster, **SPEC)
    assert trial.finish().restarts == len(faults), trial.story()
    trial.assert_undisturbed()
    trial.assert_no_step_ran_twice()


def test_a_replica_too_small_is_dropped_and_a_lone_one_comes_back_from_a_snapshot(cluster, tmp_path):
    faults = [{"at": "forward", "step": 9, "rank": 1}]
    trial = Trial(tmp_path, "split_loop.py", split=True, steps=12, faults=faults, fits_from=2)
    trial.submit(cluster, workers={"min": 2, "max": 3}, tensor_parallel=2, checkpoint={"every": "4 steps"})
    assert trial.finish().restarts == 2, trial.story()
    assert any("A replica of 1 worker ran out of memory" in each for each in trial.events("notice"))
    assert {tuple(each["replicas"]) for each in trial.trace("step")} == {(2,)}
    trial.assert_undisturbed()


def test_the_shipped_job_under_torchrun_gives_the_weights_of_plain_python(tmp_path):
    script = [
        Path(__file__).parents[2] / "jobs/nonuniform/train.py",
        "--steps=4",
        "--dtype=float64",
        "--save",
    ]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]
    env = os.environ | {"OUTLAST_TENSOR_PARALLEL": "2"}
    subprocess.run([sys.executable, *script, tmp_path / "whole"], check=True)
    said = subprocess.check_output(
        [sys.executable, *torchrun, *script, tmp_path / "split"], env=env, text=True
    )
    assert "step 4 on 2+1" in said
    torch.testing.assert_close(
        load_file(tmp_path / "split"), load_file(tmp_path / "whole"), rtol=0, atol=1e-9
    )


def test_2_2_to_2_1_and_back_ends_with_the_weights_of_one_unsharded_process(cluster, tmp_path):
    trial = Trial(tmp_path / "split", "split_loop.py", split=True, **LONG)
    reference = Trial(tmp_path / "whole", "split_loop.py", steps=LONG["steps"])
    trial.out.mkdir()
    reference.out.mkdir()
    status = trial.submit(cluster, **SPEC).until_training(4)
    assert status.replicas == [2, 2]
    node = next(each for each in cluster.client.nodes() if each.id == status.workers[1].node)
    os.kill(node.pid, signal.SIGKILL)
    assert trial.until_training(3).replicas == [2, 1]
    trial.until_training(3)
    cluster.run("up", "--nodes", 4)
    assert trial.until_training(4).replicas == [2, 2]
    assert trial.finish().restarts == 1

    reference.run_alone()
    torch.testing.assert_close(trial.weights(), reference.weights(), rtol=0, atol=1e-9)
    trial.assert_no_step_ran_twice()
    steps = trial.trace("step")
    assert [key for key, _ in groupby(each["replicas"] for each in steps)] == [[2, 2], [2, 1], [2, 2]]
    reduced = [each for each in steps if each["replicas"] == [2, 1] and each["samples"] == 6]
    assert {each["share"] for each in reduced if each["degree"] == 1} == {1}
    assert "in 2 replicas of 2+1" in trial.events("recovered")[0]
