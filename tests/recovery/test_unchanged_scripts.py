"""Scripts written for torchrun restart together and resume from their own checkpoints."""

import os
import signal
import zipfile

import psutil
import pytest

from support.training import LONG, Trial
from support.waiting import wait_until


def ddp(folder, **plan):
    return Trial(folder, "ddp.py", **plan)


def test_any_rank_may_die_and_another_during_the_restart(cluster, tmp_path):
    faults = [{"at": "forward", "step": 6, "rank": 0}, {"at": "forward", "step": 4, "rank": 2, "after": 0}]
    trial = ddp(tmp_path, faults=faults).submit(cluster, workers=3)
    assert trial.finish().restarts == 2
    trial.assert_undisturbed()


def test_an_executed_command_shrinks_and_grows_with_its_nodes(cluster, tmp_path):
    trial = ddp(tmp_path, **LONG).submit(cluster, run="env python ddp.py", workers={"min": 2, "max": 3})
    node = trial.until_training(3).workers[1].node
    os.kill(next(each.pid for each in cluster.client.nodes() if each.id == node), signal.SIGKILL)
    trial.until_training(2)
    cluster.run("up", "--nodes", 3)
    trial.until_training(3)
    assert trial.finish().restarts == 1
    trial.assert_undisturbed()


def test_exiting_with_0_on_sigterm_is_a_preemption_and_not_success(cluster, tmp_path):
    faults = [{"at": "forward", "step": 6, "do": "SIGTERM"}]
    trial = ddp(tmp_path, exits_politely=True, faults=faults).submit(cluster)
    assert trial.finish().restarts == 1
    trial.assert_undisturbed()


def test_the_flight_recorder_names_a_hung_rank(cluster, tmp_path):
    faults = [{"at": "forward", "step": 6, "rank": 1, "do": "wait", "for": "ever"}]
    trial = ddp(tmp_path, faults=faults).submit(cluster, workers=3, hang_timeout="3s")
    assert trial.finish().restarts == 1
    trial.assert_undisturbed()
    (failure,) = trial.events("failure")
    assert failure.startswith("Rank 1 ") and "all_reduce" in failure and 'strike("forward"' in failure


@pytest.mark.parametrize(
    ("fault", "kind", "shown"),
    [
        ("bug", "exception", ["KeyError"]),
        ("barrier", "collective_mismatch", ["in barrier", ".backward()"]),
        ("quit", "collective_mismatch", [".backward()"]),
    ],
)
def test_a_bug_is_told_from_its_echoes_and_never_restarted(cluster, tmp_path, fault, kind, shown):
    faults = [{"at": "forward", "step": 6, "rank": 1, "do": fault}]
    trial = ddp(tmp_path, faults=faults).submit(cluster, workers=2)
    status = trial.finish("FAILED")
    assert (status.failure.failure_class, status.failure.kind) == ("application", kind)
    assert all(text in status.failure.traceback for text in shown), status.failure.traceback
    assert (status.restarts, len(trial.trace("start"))) == (0, 2)


def test_cancel_leaves_nothing_and_retry_resumes(cluster, tmp_path):
    shared_memory = set(os.listdir("/dev/shm"))
    trial = Trial(tmp_path, **LONG, loaders=2).submit(cluster, workers=2, checkpoint={"every": "3 steps"})
    status = wait_until(lambda: (now := trial.job.status()).checkpoint_step and now, "a checkpoint")
    trainers = [psutil.Process(worker.pid) for worker in status.workers]
    family = [*trainers, *(child for trainer in trainers for child in trainer.children())]
    assert len(family) == 6
    assert trial.job.cancel().state == "CANCELLED"
    assert not any(process.is_running() for process in family)
    assert not {name for name in os.listdir("/dev/shm") if str(family[-1].pid) in name} - shared_memory
    trial.job.retry()
    trial.finish()
    trial.assert_undisturbed()
    assert [record["step"] for record in trial.trace("step")].count(0) == 2


def test_env_values_stay_out_of_status_and_events(cluster, tmp_path):
    run = """python -c "import os; raise ValueError('bad key ' + os.environ['API_KEY'])" """
    trial = Trial(tmp_path).submit(cluster, run=run, env={"API_KEY": "hunter2-hunter2"})
    assert "bad key ***" in trial.finish("FAILED").failure.message
    assert "hunter2" not in trial.story()


def test_pip_packages_come_through_rays_runtime_environment(cluster, tmp_path):
    wheel = tmp_path / "only_here-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("only_here.py", "print('installed for this job')")
        archive.writestr(
            "only_here-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: only_here\nVersion: 1.0\n"
        )
        archive.writestr("only_here-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("only_here-1.0.dist-info/RECORD", "")
    trial = Trial(tmp_path).submit(cluster, run="python -m only_here", pip=[str(wheel)])
    trial.finish()
    assert "installed for this job" in trial.job.logs()
