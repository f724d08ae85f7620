import math
import random
from itertools import combinations

import pytest

from outlast.health.isolation import diagnose


def simulate(count, bad=(), links=(), noise=0.0, seed=0):
    """Returns the diagnosis and the number of rounds. With `noise`, that share of good groups fails."""
    names, chance = [str(number) for number in range(count)], random.Random(seed)
    bad, links = set(map(str, bad)), [frozenset(map(str, link)) for link in links]
    search, rounds = diagnose(names), 0
    try:
        groups = next(search)
        while True:
            members = [node for group in groups for node in group]
            assert len(members) == len(set(members)) and min(map(len, groups)) >= 2
            rounds += 1
            groups = search.send(
                [
                    not (bad & group or any(link <= group for link in links) or chance.random() < noise)
                    for group in map(set, groups)
                ]
            )
    except StopIteration as end:
        return end.value, rounds


@pytest.mark.parametrize("seed", range(30))
def test_1024_nodes_with_up_to_5_percent_bad(seed):
    chance = random.Random(seed)
    bad = chance.sample(range(1024), 51 if seed < 5 else chance.randint(0, 51))
    found, rounds = simulate(1024, bad)
    assert found.bad_nodes == set(map(str, bad))
    assert not found.bad_links and not found.undecided
    assert rounds <= 5


@pytest.mark.parametrize("seed", range(10))
def test_a_bad_link_among_bad_nodes_blames_neither_end(seed):
    one, other, *bad = random.Random(seed).sample(range(1024), 40)
    found, rounds = simulate(1024, bad, [(one, other)])
    assert found.bad_nodes == set(map(str, bad))
    assert found.bad_links == {frozenset((str(one), str(other)))}
    assert rounds <= 2 * math.log2(1024) + 8


@pytest.mark.parametrize("seed", range(10))
def test_tests_that_fail_by_chance_blame_nobody(seed):
    bad = random.Random(seed).sample(range(1024), 51)
    assert simulate(1024, bad, noise=0.005, seed=seed)[0].bad_nodes == set(map(str, bad))


@pytest.mark.parametrize("count", range(2, 8))
def test_every_small_fleet(count):
    for bad in (chosen for size in range(count + 1) for chosen in combinations(range(count), size)):
        found, _ = simulate(count, bad)
        if count - len(bad) >= 2:
            assert (found.bad_nodes, found.undecided) == (set(map(str, bad)), set()), bad
        else:
            assert not found.bad_nodes and len(found.undecided) == count


@pytest.mark.parametrize("count", range(3, 8))
def test_every_link_of_a_small_fleet(count):
    for link in combinations(range(count), 2):
        found, _ = simulate(count, links=[link])
        assert (found.bad_nodes, found.bad_links) == (set(), {frozenset(map(str, link))})


def test_a_healthy_fleet_takes_two_rounds_and_a_lone_node_none():
    assert simulate(1024)[1] == 2
    assert simulate(1)[1] == 0
