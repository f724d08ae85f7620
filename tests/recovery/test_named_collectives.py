"""`outlast.parallel.Collectives` in a loop job, whose members change under it."""

import pytest

from support.training import Trial


def test_a_block_follows_the_members_and_a_lost_or_hung_rank_is_no_bug(cluster, tmp_path):
    faults = [
        {"at": "forward", "step": 3, "rank": 1},
        {"at": "outer", "step": 7, "rank": 2},
        {"at": "outer", "step": 12, "rank": 1, "do": "sleep", "seconds": 600},
    ]
    trial = Trial(tmp_path, "named.py", steps=16, faults=faults).submit(cluster, workers=3, hang_timeout=3)
    assert trial.finish().restarts == 3, trial.story()
    leader = {each["step"]: each["pid"] for each in trial.trace("step") if each["rank"] == 0}
    assert leader[2] == leader[4], "The first loss was not recovered from in place"
    assert "never arrived at all_reduce" in trial.story()


@pytest.mark.parametrize(
    ("fault", "kind"), [({"at": "outer", "do": "bug"}, "exception"), ({"at": "shape"}, "collective_mismatch")]
)
def test_a_bug_costs_one_attempt(cluster, tmp_path, fault, kind):
    trial = Trial(tmp_path, "named.py", steps=5, faults=[{"step": 2, "rank": 2, **fault}])
    status = trial.submit(cluster, workers=3).finish("FAILED")
    assert (status.failure.kind, status.restarts) == (kind, 0)
    assert status.failure.rank == 2 or "rank 2 gave [2]" in status.failure.message
