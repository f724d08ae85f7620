"""Preemption, backoff and timeouts as the controller sees them, and what it asks of the autoscaler."""

import time
from dataclasses import replace

from outlast.controller.capacity import Amount, Capacity, Claim
from outlast.controller.demand import demand
from outlast.records import TimeSpent

ALL = {"a": 1, "b": 1, "c": 1}
CPU, GPU = Amount(cpu=1), Amount(cpu=1, gpu=1)


def running(served, **keys):
    job = served.submit(workers=3, **keys)
    supervisor = served.supervisor(job.id)
    supervisor.report(state="RUNNING", step=5, held=ALL)
    return job, supervisor


def test_a_preempted_job_leaves_before_the_urgent_one_starts_and_returns_ahead_of_newer_ones(served):
    low, supervisor = running(served)
    newer, urgent = served.submit(workers=3), served.submit(workers=2, priority=1)
    served.restart()
    directive = supervisor.report(held=ALL)
    assert (directive.slots, directive.preempt) == ({}, True)
    assert urgent.status().state == "QUEUED"

    supervisor.report(state="QUEUED", held={})
    assert low.status().reason.startswith(f"Preempted for {urgent.id}.")
    served.supervisor(urgent.id).report(state="SUCCEEDED")
    directive = supervisor.report()
    assert (directive.slots, directive.preempt, directive.shortfall) == (ALL, False, "")
    assert (low.status().restarts, newer.status().state) == (0, "QUEUED")
    assert [event.type for event in low.events()] == ["submitted", "preempted"]


def test_losing_the_supervisor_of_a_preempted_job_is_no_restart(served):
    low, supervisor = running(served, retry={"max": 0})
    urgent = served.submit(workers=3, priority=1)
    supervisor.report(state="QUEUED", held={})
    served.act(lambda: served.core.jobs.lose_supervisor(served.core.jobs.find(low.id), time.time(), ""))
    assert (low.status().state, low.status().restarts) == ("QUEUED", 0)
    served.supervisor(urgent.id).report(state="SUCCEEDED")
    assert served.launched[-1] == (low.id, 2)


def test_a_job_that_backs_off_lets_others_run_meanwhile(served):
    _, supervisor = running(served)
    other = served.submit(workers=3)
    assert supervisor.report(rest="backoff", held=ALL).slots == {}
    supervisor.report(rest="backoff")
    assert other.status().state == "STARTING"
    assert "other jobs" in supervisor.report().shortfall


def test_a_job_that_the_cluster_has_become_too_small_for_waits_ever_longer_until_a_node_joins(served):
    job, supervisor = running(served, retry={"backoff": "10s"})
    served.act(lambda: setattr(served.nodes["c"], "ray", replace(served.nodes["c"].ray, death="gone")))
    assert supervisor.report().slots == {"a": 1, "b": 1}
    assert supervisor.report(rest="capacity").slots == {}
    first = job.status().next_attempt_at
    assert 9 < first - time.time() <= 12.5

    usable = dict.fromkeys("ab", Capacity(CPU))
    served.act(lambda: served.core.queue.schedule(usable, {"a", "b"}, first))
    assert 20 <= job.status().next_attempt_at - first <= 25
    assert "room for 2" in job.status().reason

    served.act(lambda: served.add_node("d"))
    assert supervisor.report(rest="capacity").slots == {"a": 1, "b": 1, "d": 1}
    assert job.status().next_attempt_at is None


def test_a_job_that_loses_its_supervisor_and_a_node_frees_the_rest(served):
    job, _ = running(served)
    small = served.submit()

    def lose_both():
        served.nodes["c"].ray = replace(served.nodes["c"].ray, death="gone")
        served.core.jobs.lose_supervisor(served.core.jobs.find(job.id), time.time(), "")

    served.act(lose_both)
    served.act()
    assert job.status().state == "WAITING_TO_RETRY" and job.status().next_attempt_at
    assert small.status().state == "STARTING"


def test_an_outage_of_the_cluster_costs_a_job_neither_its_timeout_nor_a_retry(served):
    job, _ = running(served, timeout="12h", retry={"max": 0})
    jobs = served.core.jobs
    jobs.find(job.id).run.accounted_until -= 13 * 3600
    served.act(lambda: jobs.lose_supervisor(jobs.find(job.id), time.time(), "", with_cluster=True))
    served.act()
    assignment = served.supervisor(job.id).assignment
    assert assignment.progress.time_spent.queued > 13 * 3600 and not assignment.directive.preempt


def test_the_timeout_counts_no_time_in_the_queue_and_starts_again_on_a_retry(served):
    job, supervisor = running(served, timeout="1h")
    supervisor.report(time_spent=TimeSpent(queued=9999, productive=3000), held=ALL)
    served.act()
    assert not supervisor.report(time_spent=TimeSpent(productive=3601), held=ALL).preempt
    served.act()
    assert supervisor.report(held=ALL).preempt
    supervisor.report(state="STARTING", held={})
    assert (job.status().state, job.status().failure.kind) == ("FAILED", "time_limit")

    job.retry()
    served.act()
    assert not served.supervisor(job.id).report(state="RUNNING", held=ALL).preempt


def test_the_autoscaler_is_asked_for_minimums_first_and_for_nothing_that_it_cannot_give():
    claims = [
        Claim("too large", GPU, 9, 9),
        Claim("elastic", GPU, 1, 99, granted={"a": 2}),
        Claim("impossible", Amount(cpu=64), 1, 1),
        Claim("fixed", Amount(cpu=1, gpu=2), 2, 2),
        Claim("cpu", CPU, 1, 3),
    ]
    groups = [(Amount(cpu=4, gpu=4), 2), (Amount(cpu=2), 1)]
    assert demand(claims, [], groups) == {GPU: 4, Amount(cpu=1, gpu=2): 2, CPU: 3}
    assert demand(claims[3:], [], []) == {Amount(cpu=1, gpu=2): 2, CPU: 3}


def test_a_quarantined_node_is_made_up_for_only_while_a_job_lacks_workers():
    node = Amount(cpu=8, gpu=8)
    assert demand([Claim("x", GPU, 8, 8)], [node], [(node, 2)]) == {node: 1, GPU: 8}
    assert demand([Claim("x", GPU, 8, 8, granted={"a": 8})], [node], [(node, 2)]) == {GPU: 8}
