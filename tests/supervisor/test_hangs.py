import pytest

from outlast.supervisor.hangs import find_stuck
from outlast.trainer.messages import Pulse, Wait


def waiting(seconds, group="step", sequence=9, operation="reduce", entered=None):
    entered = {group: sequence, **(entered or {})}
    return Pulse(seconds, Wait(group, sequence, operation, seconds), entered, warmed_up=True)


def absent(seconds, **state):
    return Pulse(seconds, **{"warmed_up": True, "working": False, "stack": "train.py:7\n"} | state)


def test_the_rank_that_never_arrived_is_named_and_not_those_that_waited():
    stuck = find_stuck([waiting(61), absent(61), waiting(60)], None, 0.1)
    assert (stuck.verdict.kind, stuck.ranks) == ("hang", [1])
    assert "train.py:7" in stuck.stacks


@pytest.mark.parametrize(
    ("other", "hang_timeout", "longest_step_s"),
    [
        pytest.param(absent(900, warmed_up=False), None, 0.1, id="a slow first step"),
        pytest.param(absent(900, warmed_up=False, working=True), 5, 0.1, id="a first step at work"),
        pytest.param(absent(900, excused=True), 5, 0.1, id="compiling, or marked busy"),
        pytest.param(absent(900, working=True), None, 0.1, id="a long evaluation, or a busy machine"),
        pytest.param(absent(900), None, 100, id="a job with long steps"),
        pytest.param(absent(2), 5, 0.1, id="still finishing micro-batches"),
        pytest.param(absent(200), None, None, id="a script's upload"),
    ],
)
def test_what_is_only_slow_is_no_hang(other, hang_timeout, longest_step_s):
    assert find_stuck([waiting(900), other], hang_timeout, longest_step_s) is None


def test_ranks_that_are_all_slow_together_wait_for_nobody():
    assert find_stuck([absent(100), absent(100)], 5, 0.1) is None


def test_a_collective_that_all_have_entered_blames_no_rank():
    assert find_stuck([waiting(10), waiting(10)], 5, 0.1).ranks == []


def test_different_operations_in_one_turn_are_a_bug():
    pulses = [waiting(4, "0", operation="all_reduce"), waiting(4, "0", operation="broadcast")]
    assert find_stuck(pulses, None, None).verdict.kind == "collective_mismatch"


def test_waiting_in_different_groups_is_a_bug_only_when_each_waits_for_the_other():
    in_own = waiting(4, "0", 3, "barrier", entered={"step": 8})
    assert find_stuck([waiting(4, entered={"0": 2}), in_own], None, 0.1).verdict.kind == "collective_mismatch"
    assert find_stuck([waiting(4, entered={"0": 3}), in_own], None, 0.1) is None
