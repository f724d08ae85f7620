"""Where tensors are cut, which slots form a replica, and which plans are refused."""

import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel

from outlast import parallel
from outlast.parallel.tensor.cuts import Cut, common_runs, units_of
from outlast.parallel.tensor.planning import read_plan
from outlast.supervisor.replicas import form_replicas, whole_replicas_first
from outlast.supervisor.roster import Slot
from outlast.training.balance import Balancer
from outlast.training.layout import asked_degrees, degrees_without_supervisor
from outlast_checkpoint.parts import Part, mark


def test_the_parts_of_a_fused_tensor_make_the_whole_at_any_degree():
    for units, degree in itertools.product(range(1, 10), range(1, 9)):
        cut = Cut(1, units, (4 * units, units, 2 * units))
        whole = torch.arange(2 * cut.width).view(2, -1)
        parts = [cut.take(whole, units_of(units, degree, place)) for place in range(degree)]
        assert torch.equal(cut.join(parts), whole)
        assert parts[0].shape[1] - parts[-1].shape[1] <= cut.unit_width


def test_every_unit_is_summed_once_by_the_ranks_that_hold_it():
    for units, degrees in itertools.product([1, 3, 12, 32], [(4, 3), (2, 2, 1), (8, 7, 5, 8)]):
        runs = list(common_runs(units, degrees))
        assert [unit for run, _ in runs for unit in run] == list(range(units))
        for run, places in runs:
            for degree, place in zip(degrees, places, strict=True):
                assert set(run) <= set(units_of(units, degree, place))


def slots_on(nodes):
    return [Slot(number, node, 0.0) for number, node in enumerate(nodes)]


@pytest.mark.parametrize(
    ("nodes", "degree", "room", "expected"),
    [
        ("abababab", 4, {}, "aaaa bbbb"),
        ("aaaabbb", 4, {"b": 4}, "aaaa bbb"),
        ("aaabbbcccddd", 4, dict.fromkeys("abcd", 4), "aaa bbb ccc ddd"),
        ("aaabbbcccddd", 4, {}, "aaab bbcc cddd"),
        ("aaaaaa", 4, {"a": 8}, "aaa aaa"),
        ("aaaaa", 2, {}, "aa aa a"),
        ("abc", 2, {}, "ab c"),
        ("aaaabbbc", 4, {"b": 4}, "aaaa bbbc"),
        ("abab", 1, {}, "a a b b"),
    ],
)
def test_replicas_stay_on_one_node_where_they_fit(nodes, degree, room, expected):
    replicas = form_replicas(slots_on(nodes), degree, room)
    assert " ".join("".join(slot.node for slot in replica) for replica in replicas) == expected


@pytest.mark.parametrize(
    ("nodes", "room", "expected"),
    [("aaaaaa", {"a": 8}, [4]), ("aaaaaaa", {"a": 8}, [4]), ("abcdef", {}, [4]), ("aaabbbb", {"a": 4}, [4])],
)
def test_slots_are_left_out_rather_than_form_a_replica_that_is_too_small(nodes, room, expected):
    assert [len(each) for each in form_replicas(slots_on(nodes), 4, room, least=4)] == expected


def test_a_returning_worker_is_preferred_to_a_spare_elsewhere():
    assert [slot.node for slot in whole_replicas_first(slots_on("aabsb"), 2)] == list("aabbs")


@pytest.mark.parametrize(
    ("costs", "micro_batches", "counts"),
    [([1 / 4, 1 / 3], 14, [8, 6]), ([1, 1 / 2, 1 / 2], 5, [1, 2, 2]), ([1 / 8, 1], 4, [4, 0])],
)
def test_a_reduced_replica_takes_fewer_micro_batches(costs, micro_batches, counts):
    assert [len(share) for share in Balancer(len(costs), costs).shares(micro_batches)] == counts


def test_degrees_without_the_platform(monkeypatch):
    assert degrees_without_supervisor([4], 7) == [4, 3]
    assert degrees_without_supervisor([4], 1) == [1]
    with pytest.raises(ValueError, match="adds up to 7 ranks, but there are 8"):
        degrees_without_supervisor([4, 3], 8)
    for text in ("0", "4,3", "two", "4+"):
        monkeypatch.setenv("OUTLAST_TENSOR_PARALLEL", text)
        with pytest.raises(ValueError, match="a degree such as 4"):
            asked_degrees()


PAIR = {"layers.*.qkv": ColwiseParallel(), "layers.*.out": RowwiseParallel()}


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        ({}, "splits no layer"),
        ({"layers.*.qvk": ColwiseParallel()}, "In place of 'qvk' there is: qkv, out"),
        ({"layers.*.qkv": ColwiseParallel}, "with the parentheses"),
        ({"layers.*.qkv": "columns"}, "not one of colwise"),
        ({"layers.*.qkv": ColwiseParallel()}, "no RowwiseParallel"),
        ({"layers.*.out": RowwiseParallel()}, "no ColwiseParallel"),
        ({"layers.0": ColwiseParallel()}, "layers.0 is a Fused"),
        (PAIR | {"norm": SequenceParallel()}, "SequenceParallel is not supported"),
        (PAIR | {"layers.*.out": RowwiseParallel(output_layouts=Shard(1))}, "sequence parallelism"),
        (PAIR | {"layers.*.qkv": ColwiseParallel(use_local_output=False)}, "not DTensors"),
        (PAIR | {"layers.0.qkv": RowwiseParallel()}, "two different styles"),
        (PAIR | {"layers.*.qkv": parallel.ColwiseParallel(head_dim=5)}, "not whole heads of 5"),
        (PAIR | {"layers.*.qkv": parallel.ColwiseParallel(fused=(24, 24))}, "has 72 outputs"),
        (dict.fromkeys(["embed", "head"], ColwiseParallel(output_layouts=Replicate())), "cuts the two"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(models, plan, words):
    with pytest.raises(parallel.PlanError, match=words):
        read_plan(models.Model(models.Fused), plan, 2)


def test_attention_whose_heads_are_unknown_is_cut_where_torch_would():
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in "qkvo"})
    with pytest.warns(UserWarning, match="size of a head is not known"):
        (stretch,), _ = read_plan(model, {"[qkv]": "colwise", "o": "rowwise"}, 4)
    assert stretch.units == 4


def test_wide_layers_are_cut_at_multiples_that_suit_tensor_cores():
    model = nn.Sequential(nn.Linear(1, 11008), nn.Linear(11008, 1))
    (stretch,), _ = read_plan(model, {"0": "colwise", "1": "rowwise"}, 8)
    assert stretch.layers[0][1].unit_width == 64


def test_a_part_cannot_be_pickled_as_if_it_were_the_whole():
    with pytest.raises(TypeError, match="full_state_dict"):
        pickle.dumps(mark(torch.ones(2), Part((4,), 0, (range(2),), list)))
