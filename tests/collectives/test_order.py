"""The hub's decisions, with no processes."""

import random

import pytest

from outlast.parallel.collectives.errors import Fault
from outlast.parallel.collectives.order import Order, Start

SUM = {"operation": "all_reduce", "shape": [1]}


def history(seed):
    """Each rank's program: submissions and waits, shuffled so that many programs deadlock."""
    rng = random.Random(seed)
    groups = [sorted(rng.sample(range(5), rng.randint(1, 4))) for _ in range(rng.randint(1, 6))]
    programs = []
    for rank in range(5):
        mine = [("x", group) for group in groups if rank in group]
        rng.shuffle(mine)
        programs.append([(name, group, rng.random() < 0.4) for name, group in mine])
    return rng, programs


def test_a_deadlock_is_reported_exactly_when_nobody_can_move():
    deadlocks = 0
    for seed in range(3000):
        rng, programs = history(seed)
        order, done, waiting, fault = Order(5), [0] * 5, {}, None
        while movable := [r for r in range(5) if r not in waiting and done[r] < len(programs[r])]:
            rank = rng.choice(movable)
            name, group, waits = programs[rank][ticket := done[rank]]
            done[rank] += 1
            if waits:
                waiting[rank] = ticket
            if start := order.submit(rank, ticket, name, group, SUM):
                assert sorted(start.tickets) == group
                waiting = {r: t for r, t in waiting.items() if start.tickets.get(r) != t}
            if waits:  # Also when the report crosses the start on its way.
                fault = fault or order.wait(rank, [ticket], True)
        assert bool(fault) == bool(waiting), seed
        deadlocks += bool(fault)
    assert 300 < deadlocks < 2700


def test_a_name_pairs_turn_by_turn_however_far_one_rank_runs_ahead():
    order = Order(2)
    assert not any(order.submit(0, ticket, "x", None, SUM) for ticket in range(3))
    starts = [order.submit(1, 10 + ticket, "x", None, SUM) for ticket in range(3)]
    assert starts == [Start({0: ticket, 1: 10 + ticket}) for ticket in range(3)]


def test_a_name_given_with_another_group_is_pointed_out():
    order = Order(3)
    order.submit(0, 0, "x", [0, 1], SUM)
    order.submit(1, 0, "x", None, SUM)
    assert "its group is ranks 0, 1, but rank 1 gave that name with ranks 0, 1, 2" in order.close(1, False)[1]


@pytest.mark.parametrize(("is_exiting", "kind"), [(False, "deadlock"), (True, "raised")])
def test_leaving_early_is_a_bug_unless_the_rank_was_told_to_stop(is_exiting, kind):
    order = Order(2)
    assert order.close(1, is_exiting) is None
    assert order.submit(0, 0, "x", None, SUM).kind == kind


def test_splits_must_meet():
    order = Order(2)
    order.submit(0, 0, "x", None, {"operation": "all_to_all", "splits": [[1, 2], [1, 1]]})
    fault = order.submit(1, 0, "x", None, {"operation": "all_to_all", "splits": [[1, 1], [3, 1]]})
    words = "Ranks disagree on the shape of all_to_all 'x': rank 0 sends 2 rows to rank 1, which expects 3"
    assert fault == Fault("mismatch", words)


def test_a_cycle_that_other_threads_might_have_broken_is_a_bug_once_time_is_up():
    order = Order(2)
    for rank, name in enumerate("ab"):
        order.submit(rank, 0, name, None, SUM)
        assert order.wait(rank, [0], False) is None
    assert order.give_up(0, 0, 60).kind == "deadlock"
