"""Survivors keep their process, and the model comes out as if nothing had happened."""

import pytest

from support.training import LONG, Trial
from support.waiting import wait_until

ELASTIC = {"min": 1, "max": 3}
EXACT = {"exact": True, "dtype": "float32", "autocast": True}


def survivors_kept_their_process(trial):
    steps = trial.trace("step")
    founders = {record["pid"] for record in steps if record["step"] == 0}
    victims = {record["pid"] for record in trial.trace("fault")}
    finishers = {record["pid"] for record in steps if record["step"] == steps[-1]["step"]}
    return founders - victims <= finishers and bool(founders - victims)


@pytest.mark.parametrize("workers", [{"min": 2, "max": 3}, 3], ids=["shrinking", "waiting for a newcomer"])
def test_a_kill_in_any_phase_costs_no_step(cluster, tmp_path, workers):
    phases = ["forward", "reduce", "after reduce", "vote", "after vote", "optimizer", "updated"]
    faults = [{"at": at, "step": 2 + 3 * number, "rank": 1} for number, at in enumerate(phases)]
    faults += [{"at": "evaluate", "step": 23, "rank": 1}, {"at": "run.evaluate", "step": 29, "rank": 1}]
    trial = Trial(tmp_path, **EXACT, steps=36, faults=faults).submit(cluster, workers=workers)
    status = trial.finish()
    trial.assert_undisturbed()
    trial.assert_no_step_ran_twice()
    assert status.restarts == len(faults)
    assert len({record["pid"] for record in trial.trace("step") if record["rank"] == 0}) == 1
    assert min(record["world"] for record in trial.trace("step")) >= 2


def test_a_newcomer_catches_up_through_the_top_of_the_step(cluster, tmp_path):
    faults = [{"at": "forward", "step": 5, "rank": 2}, {"at": "evaluate", "step": 9, "rank": 1}]
    trial = Trial(tmp_path, evaluate_first=True, loaders=1, faults=faults).submit(cluster, workers=3)
    trial.finish()
    trial.assert_undisturbed()
    assert survivors_kept_their_process(trial)
    assert {record["world"] for record in trial.trace("step")} == {3}


def test_a_survivor_with_a_leader_hook_takes_over_from_rank_0(cluster, tmp_path):
    faults = [{"at": "forward", "step": 6, "rank": 0}]
    trial = Trial(tmp_path, leader_hook=True, faults=faults).submit(cluster, workers=ELASTIC)
    trial.finish()
    trial.assert_undisturbed()
    assert survivors_kept_their_process(trial)
    leaders = [record["pid"] for record in trial.trace("step") if record["rank"] == 0]
    assert [record["pid"] for record in trial.trace("leader")] == [leaders[0], leaders[-1]]
    assert len(leaders) == 18


def test_a_second_kill_at_once_or_in_any_phase_of_the_recovery(cluster, tmp_path):
    faults = []
    for step, second in [(2, "forward"), (6, "connect"), (10, "regroup"), (14, "state transfer")]:
        after_the_first = {} if second == "forward" else {"after": len(faults)}
        faults.append({"at": "forward", "step": step, "rank": 2})
        faults.append({"at": second, "step": step, "rank": 1, **after_the_first})
    trial = Trial(tmp_path, **EXACT, faults=faults).submit(cluster, workers=3)
    trial.finish()
    trial.assert_undisturbed()
    trial.assert_no_step_ran_twice()
    assert survivors_kept_their_process(trial)


def test_a_newcomer_killed_while_it_receives_the_state(cluster, tmp_path):
    faults = [{"at": "forward", "step": 4, "rank": 2}, {"at": "state transfer", "step": None, "after": 0}]
    trial = Trial(tmp_path, faults=faults).submit(cluster, workers=3)
    trial.finish()
    trial.assert_undisturbed()
    assert survivors_kept_their_process(trial)


def test_a_kill_in_the_last_step_and_another_after_the_loop(cluster, tmp_path):
    faults = [{"at": "optimizer", "step": 17, "rank": 1}, {"at": "end", "rank": 0}]
    trial = Trial(tmp_path, faults=faults).submit(cluster, workers=ELASTIC)
    assert trial.finish().restarts == 2
    trial.assert_undisturbed()
    trial.assert_no_step_ran_twice()


def test_a_spare_keeps_the_world_size(cluster, tmp_path):
    faults = [
        {"at": "forward", "step": 3, "rank": 0, "do": "wait", "for": "spare"},
        {"at": "forward", "step": 8, "rank": 1},
    ]
    trial = Trial(tmp_path, faults=faults).submit(cluster, workers=2, spares=1)
    wait_until(lambda: len(trial.trace("start")) == 3, "the spare to start")
    trial.release("spare")
    trial.finish()
    trial.assert_undisturbed()
    assert {record["world"] for record in trial.trace("step")} == {2}
    assert trial.trace("start")[2]["pid"] in {record["pid"] for record in trial.trace("step")}


@pytest.mark.parametrize("workers", [ELASTIC, 3], ids=["elastic", "fixed"])
def test_sigterm_is_a_notice_and_no_failure(cluster, tmp_path, workers):
    faults = [{"at": "forward", "step": 3, "rank": 1, "do": "SIGTERM"}]
    trial = Trial(tmp_path, **LONG, faults=faults).submit(cluster, workers=workers)
    wait_until(lambda: len({record["pid"] for record in trial.trace("step")}) == 4, "a successor to train")
    assert trial.finish().restarts == 0
    trial.assert_undisturbed()
    trial.assert_no_step_ran_twice()
    assert survivors_kept_their_process(trial)


def test_a_declared_infrastructure_error_is_survived(cluster, tmp_path):
    faults = [{"at": "forward", "step": 5, "rank": 2, "do": "infrastructure"}]
    trial = Trial(tmp_path, faults=faults).submit(cluster, workers=ELASTIC)
    assert trial.finish().restarts == 1
    trial.assert_undisturbed()
    assert survivors_kept_their_process(trial)


def test_every_second_is_accounted_for(cluster, tmp_path):
    faults = [{"at": "forward", "step": 5, "rank": 2, "do": "SIGSTOP"}]
    trial = Trial(tmp_path, faults=faults).submit(cluster, workers=ELASTIC)
    status = trial.finish()
    trial.assert_undisturbed()
    assert survivors_kept_their_process(trial)
    assert "frozen" in trial.events("failure")[0]
    spent = status.time_spent
    assert spent.total == pytest.approx(status.finished_at - status.submitted_at, abs=0.5)
    assert spent.detecting >= 1
    assert min(spent.productive, spent.starting, spent.recovering, spent.checkpoint_stall) > 0
