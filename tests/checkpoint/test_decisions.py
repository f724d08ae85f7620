"""The pure parts: who writes what, who holds whose copy, and which checkpoints may go."""

from collections import Counter

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast_checkpoint.boxes import Box
from outlast_checkpoint.catalog import Checkpoint, debris, expired, newest_first
from outlast_checkpoint.group import partners
from outlast_checkpoint.keeper.save import differing
from outlast_checkpoint.layout import SPLIT_ABOVE, Entry, divide
from outlast_checkpoint.replication import Samples

quick = settings(derandomize=True, deadline=None, max_examples=100, database=None)


def checkpoint(step, era=(0, 0, 0), stamp="20270101T000000.000000Z", session="a" * 12):
    return Checkpoint(step, era, stamp, f"{session}.{step}")


@quick
@given(st.lists(st.lists(st.integers(1, 2000), max_size=2), max_size=12), st.integers(1, 9))
def test_replicas_write_every_row_once_in_fair_shares(shapes, size):
    held = [Entry(str(index), torch.float32, Box.whole(shape), None) for index, shape in enumerate(shapes)]
    shares = [list(divide(held, place, size)) for place in range(size)]
    for whole in held:
        boxes = [entry.box for share in shares for entry in share if entry.name == whole.name]
        assert sum(box.volume for box in boxes) == whole.box.volume
        assert all(not a.overlap(b).volume for index, a in enumerate(boxes) for b in boxes[:index])
    weights = [sum(entry.box.volume * 4 for entry in share) for share in shares]
    assert max(weights) <= sum(weights) / size + SPLIT_ABOVE


@quick
@given(st.lists(st.integers(1, 5), max_size=4), st.integers(1, 50))
def test_chunks_are_bounded_runs_in_order(shape, limit):
    whole = Box.whole(shape)
    numbers = torch.arange(whole.volume).view(shape)
    position = 0
    for chunk in whole.chunks(limit):
        assert chunk.volume <= limit and chunk.run_in(whole) == chunk and chunk.offset_in(whole) == position
        assert numbers[chunk.index_in(whole)].flatten().tolist() == list(
            range(position, position + chunk.volume)
        )
        position += chunk.volume
    assert position == whole.volume


@quick
@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=12))
def test_a_partner_is_on_another_node_and_holds_as_few_copies_as_can_be(nodes):
    chosen = partners(nodes)
    largest = max(Counter(nodes).values())
    if largest == len(nodes):
        assert chosen == [None] * len(nodes)
    else:
        assert all(nodes[partner] != node for partner, node in zip(chosen, nodes, strict=True))
        assert max(Counter(chosen).values()) == -(-largest // (len(nodes) - largest))


@quick
@given(st.sets(st.tuples(st.integers(0, 9), st.integers(0, 2)), min_size=1), st.integers(1, 4), st.data())
def test_retention_spares_the_saved_and_everything_newer(known, keep, data):
    committed = [checkpoint(step, (0, 0, branch)) for step, branch in sorted(known)]
    saved = data.draw(st.sampled_from(committed))
    assert all(other.order < saved.order for other in expired(committed, saved, keep))


def test_abandoned_checkpoints_are_tried_last_and_deleted_first():
    saved = checkpoint(25, (0, 0, 1))
    committed = [checkpoint(10), checkpoint(20), checkpoint(30), saved]
    assert [(c.step, c.abandoned) for c in newest_first(committed)] == [
        (25, False),
        (20, False),
        (10, False),
        (30, True),
    ]
    assert [c.step for c in expired(committed, saved, keep=3)] == [30]


def test_an_upload_that_another_writer_began_since_we_started_is_not_debris():
    began, later = "20270102T000000.000000Z", "20270103T000000.000000Z"
    old, ours, theirs = (
        checkpoint(1, session="b" * 12),
        checkpoint(2, stamp=later),
        checkpoint(3, stamp=later, session="b" * 12),
    )
    assert debris([old, ours, theirs, checkpoint(9)], checkpoint(5, stamp=later), began) == [old, ours]


def test_only_folders_that_we_would_have_named_are_ours():
    ours = checkpoint(5, (1, 2, 3))
    assert Checkpoint.parse(ours.folder) == ours
    for name in (f"{ours.folder}.bak", ours.folder.replace("00000005", "5"), "step-00000005"):
        assert Checkpoint.parse(name) is None


def test_samples_tell_different_tensors_from_rounding_and_strides():
    def sums(seed, change=lambda tensor: tensor):
        generator = torch.Generator().manual_seed(seed)
        base = torch.rand(50, 3, 40, generator=generator) * 100
        names = "bfloat16 float16 float32 float64 complex64 float8_e4m3fn int8 uint16 int64"
        tensors = {name: change(base.to(getattr(torch, name))) for name in names.split()}
        tensors |= {"bool": base > 50, "scalar": base[0, 0, 0], "mask": base.where(base > 50, -torch.inf)}
        return Samples(tensors, [(name, name) for name in tensors], turn=0, durable=True).sums()

    assert differing(sums(0), sums(1)) == list(sums(0))
    assert not differing(sums(0), sums(0, lambda tensor: tensor.mT.contiguous().mT))
    assert not differing(sums(0), sums(0, lambda t: t * (1 + 1e-6) if t.dtype == torch.float32 else t))


def test_successive_saves_sample_all_of_many_tensors():
    tensors = {str(index): torch.ones(1) for index in range(100)}
    turns = [
        Samples(tensors, [(name, name) for name in tensors], turn, durable=False).sums() for turn in range(4)
    ]
    assert sorted(name for sums in turns for name in sums) == sorted(tensors)
