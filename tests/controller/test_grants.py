from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.controller.capacity import Amount, Capacity, Claim
from outlast.controller.grants import grant

CPU = Amount(cpu=1)


def nodes(**cpus):
    return {name: Capacity(Amount(cpu=count)) for name, count in cpus.items()}


def running(job, fewest, most, priority=0, **slots):
    return Claim(job, CPU, fewest, most, admitted=True, granted=slots, held=slots, priority=priority)


def slots(claims, cluster):
    return {job: granted.slots for job, granted in grant(claims, cluster).items()}


def is_in(claim, given):
    return not given.shortfall or (claim.admitted and bool(given.slots or not given.yielded_to))


def settle(claims, cluster):
    for _ in range(8):
        claims = advance(claims, cluster)
    return {claim.job: sum(claim.granted.values()) for claim in claims}


def advance(claims, cluster):
    """One pass, after which every job starts and ends workers as it was told."""
    grants = grant(claims, cluster)
    return [
        replace(claim, granted=given.slots, held=given.slots, admitted=is_in(claim, given))
        for claim, given in ((claim, grants[claim.job]) for claim in claims)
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
    claims = [Claim("x", CPU, 1, 4, priority=1), Claim("y", CPU, 1, 4)]
    assert slots(claims, nodes(a=4)) == {"x": {"a": 3}, "y": {"a": 1}}


def test_spare_capacity_is_shared_evenly_and_what_one_cannot_use_goes_to_the_others():
    claims = [running("x", 1, 12, a=6, b=6), Claim("y", CPU, 1, 12), Claim("modest", CPU, 1, 2)]
    assert settle(claims, nodes(a=6, b=6)) == {"x": 5, "y": 5, "modest": 2}


def test_gpus_are_shared_evenly_however_many_cpu_jobs_there_are():
    cluster = {"g": Capacity(Amount(cpu=8, gpu=8))} | nodes(c=4)
    on_gpus = [Claim(name, Amount(cpu=1, gpu=1), 1, 8) for name in "xy"]
    on_cpus = [Claim(name, CPU, 1, 99) for name in "pq"]
    assert settle(on_cpus + on_gpus, cluster) == {"x": 4, "y": 4, "p": 2, "q": 2}


def test_an_urgent_job_shrinks_others_before_it_preempts_any():
    others = [running("fixed", 2, 2, a=2), running("elastic", 1, 4, a=4)]
    assert settle([*others, Claim("urgent", CPU, 3, 3, priority=1)], nodes(a=6)) == {
        "fixed": 2,
        "elastic": 1,
        "urgent": 3,
    }


def test_a_job_gives_up_whichever_of_its_slots_is_in_the_way():
    cluster = {"g": Capacity(Amount(cpu=1, gpu=1))} | nodes(c=1)
    claims = [running("elastic", 1, 2, g=1, c=1), Claim("urgent", Amount(cpu=1, gpu=1), 1, 1, priority=1)]
    assert slots(claims, cluster)["elastic"] == {"c": 1}


def test_preemption_takes_the_lowest_and_newest_and_no_more_than_it_needs():
    others = [running("old", 2, 2, a=2), running("large", 4, 4, a=4), running("new", 1, 1, a=1)]
    others.append(running("valued", 4, 4, priority=1, a=4))
    grants = grant([*others, Claim("urgent", CPU, 4, 4, priority=2)], nodes(a=11))
    assert [job for job, given in grants.items() if given.yielded_to] == ["large"]
    assert grants["large"].shortfall == "Preempted for urgent."
    assert grants["urgent"].slots == {} and "to leave" in grants["urgent"].shortfall


def test_nobody_is_disturbed_for_a_job_that_would_still_not_fit():
    others = [running("peer", 2, 2, priority=1, a=2), running("low", 1, 2, a=2)]
    granted = slots([*others, Claim("urgent", CPU, 3, 3, priority=1)], nodes(a=4))
    assert granted == {"peer": {"a": 2}, "low": {"a": 2}, "urgent": {}}


def test_rays_lag_makes_no_second_victim():
    claims = [running("low", 1, 1, b=1), Claim("urgent", CPU, 1, 1, priority=1)]
    cluster = {name: Capacity(CPU, used=CPU) for name in "ab"}
    assert grant(claims, cluster, released={"a": CPU})["low"].slots == {"b": 1}


def test_a_job_with_large_workers_is_not_starved_by_jobs_with_small_ones():
    cluster, large = nodes(a=4, b=4), Claim("large", Amount(cpu=4), 1, 1)
    claims = [running(f"first {n}", 1, 1, **{"ab"[n % 2]: 1}) for n in range(8)] + [large]
    for newcomer in range(8):
        oldest = next(claim for claim in claims if claim.admitted and claim.job != "large")
        claims = [claim for claim in claims if claim is not oldest] + [Claim(f"later {newcomer}", CPU, 1, 1)]
        claims = advance(claims, cluster)
    assert settle(claims, cluster)["large"] == 1


def test_a_job_that_waits_for_gpus_holds_up_no_cpu_job():
    cluster, gpu = {"g": Capacity(Amount(cpu=4, gpu=1))}, Amount(cpu=1, gpu=1)
    claims = [Claim("first", gpu, 1, 1), Claim("second", gpu, 1, 1), Claim("cpu", CPU, 2, 2)]
    assert settle(claims, cluster) == {"first": 1, "second": 0, "cpu": 2}


def test_a_job_that_waits_for_a_cordoned_node_holds_up_nobody():
    cluster = nodes(a=1) | {"b": Capacity(CPU, open=False, cordoned=True)}
    assert slots([Claim("x", CPU, 2, 2), Claim("y", CPU, 1, 1)], cluster) == {"x": {}, "y": {"a": 1}}


def test_a_job_is_kept_to_the_smallest_domain_that_holds_it():
    racks = {"a": "1", "b": "2", "c": "1", "d": "2", "e": "2", "f": "3", "g": "2"}
    cluster = {name: Capacity(Amount(cpu=2), labels={"outlast/rack": rack}) for name, rack in racks.items()}
    assert slots([Claim("x", CPU, 4, 4)], cluster)["x"] == {"a": 2, "c": 2}
    assert {racks[name] for name in slots([Claim("x", CPU, 2, 6)], cluster)["x"]} == {"2"}
    assert {racks[name] for name in slots([running("x", 4, 4, e=2, gone=2)], cluster)["x"]} == {"2"}
    for name in "eg":
        cluster[name].labels["outlast/nvlink-domain"] = "nvl"
    assert slots([Claim("x", CPU, 4, 4)], cluster)["x"] == {"e": 2, "g": 2}


def test_a_remainder_goes_where_it_splits_no_empty_node():
    assert slots([Claim("x", CPU, 9, 9)], nodes(a=8, b=8, c=1))["x"] == {"a": 8, "c": 1}


def test_tensor_parallel_replicas_are_kept_on_one_node_where_they_fit():
    assert slots([Claim("x", CPU, 8, 8, together=4)], nodes(a=6, b=5, c=2))["x"] == {"a": 4, "b": 4}
    assert slots([Claim("x", CPU, 4, 4, together=4)], nodes(a=3, b=1))["x"] == {"a": 3, "b": 1}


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


def test_capacity_held_back_for_a_waiting_job_is_lent_until_that_can_start():
    claims = [Claim("large", CPU, 3, 3), running("elastic", 1, 4, a=1), running("other", 1, 1, a=1)]
    claims = advance([*claims, Claim("small", CPU, 1, 1)], nodes(a=4))
    assert settle(claims, nodes(a=4)) == {"large": 0, "elastic": 3, "other": 1, "small": 0}
    del claims[2]
    assert settle(claims, nodes(a=4)) == {"large": 3, "elastic": 1, "small": 0}


def test_a_job_below_its_minimum_keeps_its_slots_and_has_first_call():
    claims = [Claim("urgent", CPU, 1, 1), running("x", 3, 3, a=1, b=1, gone=1)]
    assert slots(claims, nodes(a=1, b=1)) == {"urgent": {}, "x": {"a": 1, "b": 1}}
    assert slots(claims, nodes(a=1, b=1, new=1)) == {"urgent": {}, "x": {"a": 1, "b": 1, "new": 1}}


def test_two_jobs_below_their_minimum_do_not_wait_for_each_other():
    claims, cluster = [running("x", 3, 3, a=2, gone=1), running("y", 3, 3, b=2, gone=1)], nodes(a=2, b=2)
    assert slots(claims, cluster) == {"x": {"a": 2}, "y": {}}

    still_held = [claims[0], replace(claims[1], granted={}, admitted=False)]
    assert slots(still_held, cluster) == {"x": {"a": 2}, "y": {}}
    assert slots(advance(claims, cluster), cluster) == {"x": {"a": 2, "b": 1}, "y": {}}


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
    wishes=st.lists(
        st.tuples(needs, st.integers(1, 4), st.integers(0, 6), st.integers(0, 2)), min_size=1, max_size=6
    ),
    outages=st.lists(st.sets(st.integers(0, 4)), min_size=1, max_size=4),
)
def test_grants_never_overfill_a_node_and_come_to_rest(sizes, wishes, outages):
    arriving = [
        Claim(str(n), need, fewest, fewest + extra, priority=priority)
        for n, (need, fewest, extra, priority) in enumerate(wishes)
    ]
    claims = []
    for down in outages:
        claims, arriving = claims + arriving[:2], arriving[2:]
        cluster = {str(n): Capacity(size) for n, size in enumerate(sizes) if n not in down}
        for turn in range(12):
            if turn == 4:  # By now, a job that is below its minimum has given up its slots.
                claims = [
                    replace(c, granted={}, admitted=False) if sum(c.granted.values()) < c.fewest else c
                    for c in claims
                ]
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
        whole = [claim for claim in claims if sum(claim.granted.values()) >= claim.fewest]
        top = max(claim.priority for claim in claims)
        if len(urgent := [claim for claim in claims if claim.priority == top]) == 1:
            room = sum(node.total.fits(urgent[0].need) for node in cluster.values())
            assert (urgent[0] in whole) == (room >= urgent[0].fewest)
        could_run = any(
            sum(n.total.fits(c.need) for n in cluster.values()) >= c.fewest for c in claims if c.admitted
        )
        assert not could_run or whole
