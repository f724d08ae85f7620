from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.controller.grants import Amount, Capacity, Claim, grant

CPU = Amount(cpu=1)


def nodes(**cpus):
    return {name: Capacity(Amount(cpu=count)) for name, count in cpus.items()}


def running(job, fewest, most, **slots):
    return Claim(job, CPU, fewest, most, admitted=True, granted=slots, held=slots)


def slots(claims, cluster):
    return {job: granted.slots for job, granted in grant(claims, cluster).items()}


def advance(claims, cluster):
    """One pass, after which every job starts and ends workers as it was told."""
    grants = grant(claims, cluster)
    return [
        replace(claim, granted=given.slots, held=given.slots, admitted=claim.admitted or not given.shortfall)
        for claim, given in zip(claims, grants.values(), strict=True)
    ]


def test_three_workers_on_three_small_nodes_get_one_each():
    assert slots([Claim("x", CPU, 3, 3)], nodes(a=1, b=1, c=1)) == {"x": {"a": 1, "b": 1, "c": 1}}


def test_a_job_spans_as_few_nodes_as_it_can():
    assert slots([Claim("x", CPU, 2, 4)], nodes(a=1, b=4, c=2)) == {"x": {"b": 4}}


def test_a_new_job_gets_its_minimum_or_nothing():
    granted = grant([Claim("x", CPU, 3, 5)], nodes(a=1, b=1))["x"]
    assert granted.slots == {}
    assert "room for 2" in granted.shortfall


def test_minimums_come_before_anyones_spare_capacity():
    assert slots([Claim("x", CPU, 1, 4), Claim("y", CPU, 1, 4)], nodes(a=4)) == {"x": {"a": 3}, "y": {"a": 1}}


def test_small_jobs_do_not_overtake_a_large_one_that_waits():
    grants = grant(
        [running("x", 2, 2, a=2), Claim("large", CPU, 3, 3), Claim("small", CPU, 1, 1)], nodes(a=3)
    )
    assert grants["large"].slots == grants["small"].slots == {}
    assert "other jobs" in grants["small"].shortfall


def test_a_job_that_can_never_fit_says_so_and_blocks_nobody():
    grants = grant([Claim("x", Amount(cpu=1, gpu=2), 1, 1), Claim("y", CPU, 1, 1)], nodes(a=2))
    assert "can ever fit" in grants["x"].shortfall and "2 GPUs" in grants["x"].shortfall
    assert grants["y"].slots == {"a": 1}


def test_a_running_job_grows_only_past_jobs_that_wait_behind_it():
    elastic, waiting = running("x", 2, 3, a=2), Claim("y", CPU, 2, 2)
    assert slots([elastic, waiting], nodes(a=3))["x"] == {"a": 3}
    assert slots([waiting, elastic], nodes(a=3))["x"] == {"a": 2}


def test_a_job_below_its_minimum_keeps_its_slots_and_has_first_call():
    claims = [Claim("urgent", CPU, 1, 1), running("x", 3, 3, a=1, b=1, gone=1)]
    assert slots(claims, nodes(a=1, b=1)) == {"urgent": {}, "x": {"a": 1, "b": 1}}
    assert slots(claims, nodes(a=1, b=1, new=1)) == {"urgent": {}, "x": {"a": 1, "b": 1, "new": 1}}


def test_two_jobs_below_their_minimum_do_not_wait_for_each_other():
    claims, cluster = [running("x", 3, 3, a=2, gone=1), running("y", 3, 3, b=2, gone=1)], nodes(a=2, b=2)
    assert slots(claims, cluster) == {"x": {"a": 2}, "y": {"b": 1}}

    still_held = [claims[0], replace(claims[1], granted={"b": 1})]
    assert slots(still_held, cluster) == {"x": {"a": 2}, "y": {"b": 1}}
    assert slots(advance(claims, cluster), cluster) == {"x": {"a": 2, "b": 1}, "y": {"b": 1}}


def test_a_stranded_job_that_cannot_be_made_whole_yields_to_one_that_can():
    claims, cluster = [running("x", 5, 5, a=2), running("y", 3, 3, b=2)], nodes(a=2, b=2)
    assert slots(advance(claims, cluster), cluster)["y"] == {"b": 2, "a": 1}


def test_capacity_taken_from_a_job_is_free_only_once_it_lets_go():
    claims = [running("x", 1, 1, a=2), Claim("y", CPU, 1, 1)]
    assert slots(claims, nodes(a=2)) == {"x": {"a": 1}, "y": {}}
    assert slots(advance(claims, nodes(a=2)), nodes(a=2))["y"] == {"a": 1}


def test_shrinking_gives_up_empty_slots_and_then_the_newest():
    claim = Claim("x", CPU, 1, 1, True, granted={"a": 1, "b": 1, "c": 1}, held={"b": 1, "c": 1})
    assert slots([claim], nodes(a=1, b=1, c=1)) == {"x": {"b": 1}}


def test_other_users_of_ray_keep_what_they_hold():
    cluster = {"a": Capacity(Amount(cpu=4), used=Amount(cpu=3))}
    assert slots([running("x", 1, 4, a=1)], cluster) == {"x": {"a": 2}}
    assert "other work" in grant([Claim("y", CPU, 2, 2)], cluster)["y"].shortfall


def test_a_node_under_suspicion_keeps_its_workers_and_takes_no_more():
    assert slots([running("x", 1, 2, a=1)], {"a": Capacity(Amount(cpu=2), open=False)}) == {"x": {"a": 1}}


def test_fractions_of_a_cpu_add_up():
    assert slots([Claim("x", Amount(cpu=0.1), 1, 99)], nodes(a=3)) == {"x": {"a": 30}}


amounts = st.builds(Amount, st.integers(1, 4), st.integers(0, 2), st.integers(1, 8))
needs = st.builds(Amount, st.sampled_from([0.5, 1, 2]), st.integers(0, 1), st.integers(0, 3))


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(
    sizes=st.lists(amounts, min_size=1, max_size=5),
    wishes=st.lists(st.tuples(needs, st.integers(1, 4), st.integers(0, 3)), min_size=1, max_size=4),
    outages=st.lists(st.sets(st.integers(0, 4)), min_size=1, max_size=4),
)
def test_grants_never_overfill_a_node_and_come_to_rest(sizes, wishes, outages):
    claims = [Claim(str(n), need, fewest, fewest + extra) for n, (need, fewest, extra) in enumerate(wishes)]
    for down in outages:
        cluster = {str(n): Capacity(size) for n, size in enumerate(sizes) if n not in down}
        for _ in range(6):
            before, claims = claims, advance(claims, cluster)
            for name, node in cluster.items():
                load = Amount()
                for old, new in zip(before, claims, strict=True):
                    load = load.plus(new.need, max(old.held.get(name, 0), new.granted.get(name, 0)))
                assert all(used <= total for used, total in zip(load, node.total, strict=True))
            for claim in claims:
                assert claim.granted.keys() <= cluster.keys()
                assert sum(claim.granted.values()) <= (claim.most if claim.admitted else 0)
        assert claims == before
        could_run = any(
            sum(n.total.fits(c.need) for n in cluster.values()) >= c.fewest for c in claims if c.admitted
        )
        assert not could_run or any(sum(claim.granted.values()) >= claim.fewest for claim in claims)
