"""The loop's pure parts: sample order, the summation tree, shares and digests."""

import random
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.training.balance import Balancer
from outlast.training.order import Schedule
from outlast.training.replicas import compare
from outlast.training.tracked import digest
from outlast.training.tree_sum import TreeSum, subtrees_of

seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def epoch_of(schedule, epoch):
    steps = range(epoch * schedule.steps_per_epoch, (epoch + 1) * schedule.steps_per_epoch)
    return [
        each
        for step in steps
        for micro in range(schedule.micro_batches(step))
        for each in schedule.indices(step, micro)
    ]


@seeded
@given(st.integers(1, 10_000), st.integers(20, 5000), st.integers(7, 5000), st.integers(-5, 2**70))
def test_each_sample_is_used_once_in_an_epoch(samples, batch_size, micro_batch_size, seed):
    assert sorted(epoch_of(Schedule(samples, batch_size, micro_batch_size, seed), 3)) == list(range(samples))


def test_the_shuffle_is_even_and_new_each_epoch():
    schedule = Schedule(5, 5, 5, seed=0)
    orders = [tuple(epoch_of(schedule, epoch)) for epoch in range(500)]
    assert len(set(orders)) > 110  # of 120
    assert all(70 < [order[0] for order in orders].count(sample) < 130 for sample in range(5))


def test_a_huge_dataset_needs_no_permutation_in_memory():
    indices = Schedule(10**15, 256, 256, seed=0).indices(10**12, 0)
    assert len(set(indices)) == 256
    assert min(indices) < 10**14 and 9 * 10**14 < max(indices) < 10**15


@seeded
@given(st.integers(1, 70), st.lists(st.integers(0, 70), max_size=8))
def test_the_tree_adds_in_one_order_for_any_division(leaves, cuts):
    def total(cuts):
        whole = TreeSum(leaves, lambda *pair: pair)
        for start, stop in pairwise(sorted([0, leaves, *(min(cut, leaves) for cut in cuts)])):
            mine = TreeSum(leaves, lambda *pair: pair)
            for leaf in range(start, stop):
                mine.push(leaf, 1, leaf)
            assert [(each.start, each.span) for each in mine.subtrees] == subtrees_of(
                range(start, stop), leaves
            )
            assert len(mine.subtrees) <= 2 * leaves.bit_length()
            for subtree in mine.subtrees:
                whole.push(subtree.start, subtree.span, subtree.value)
        (root,) = whole.subtrees
        return root.value

    assert total(cuts) == total([])


def observe(balancer, paces, steps, micro_batches=12, noise=0.0):
    generator, changes = random.Random(0), []
    for step in range(steps):
        shares = balancer.shares(micro_batches)
        inner = [
            len(share) * pace * (1 + generator.expovariate(1) * noise)
            for share, pace in zip(shares, paces, strict=True)
        ]
        changes += [(step, *change[:2]) for change in balancer.observe(shares, inner, [0.001] * len(paces))]
    return changes


def test_a_slow_rank_is_found_within_20_steps_and_relieved_until_it_recovers():
    balancer = Balancer(3)
    assert observe(balancer, [0.03, 0.06, 0.03], 20, noise=0.05) == [(11, "slow", 1)]
    assert [len(share) for share in balancer.shares(12)] == [5, 2, 5]
    assert observe(balancer, [0.03] * 3, 20) == [(11, "not_slow", 1)]
    assert [len(share) for share in balancer.shares(12)] == [4, 4, 4]


@pytest.mark.parametrize(
    ("pace", "micro_batches", "verdicts"), [(0.06, 48, []), (0.055, 3, ["too_slow"]), (0.5, 12, ["a_drag"])]
)
def test_a_slow_rank_is_replaced_only_when_that_pays(pace, micro_batches, verdicts):
    changes = observe(Balancer(3), [0.03, 0.03, pace], 100, micro_batches)
    assert [kind for _, kind, _ in changes] == ["slow", *verdicts]


def test_a_noisy_healthy_run_flags_nobody():
    assert observe(Balancer(8), [0.03] * 8, 1000, micro_batches=20, noise=0.5) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float8_e4m3fn])
def test_any_flipped_bit_changes_the_digest(dtype):
    tensor = torch.randn(7).to(dtype)
    clean = int(digest([tensor]))
    for bit in range(8 * tensor.nbytes):
        flipped = tensor.clone()
        flipped.view(torch.uint8)[bit // 8] ^= 1 << bit % 8
        assert int(digest([flipped])) != clean


def test_only_replicas_with_the_same_arithmetic_outvote_each_other():
    assert compare([1, 2, 1, None], ["a"] * 4, "")[:2] == ("corrupt", [1])
    assert compare([1, 2], ["a"] * 2, "").kind == "diverged"
    assert compare([1, 1, 2], ["a", "a", "b"], "") is None
