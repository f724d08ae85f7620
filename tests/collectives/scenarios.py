"""What the ranks do in test_ranks.py. `python scenarios.py NAME...` runs those in turn, under torchrun."""

import json
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import outlast
from outlast.failures import RankExit, capture, judge
from outlast.parallel import Collectives

GROUPS = [(0, 1), (1, 2), (2, 3), (0, 3), (0, 1, 2), (1, 2, 3), (0, 1, 2, 3), (2,)]


def value(rank, salt, length):
    return torch.arange(length) * 7 + (rank + 1) * 1009 + salt * 100_003


def submit(c, rank, name, kind, group, salt):
    """The handle, and what it must give."""
    size, place = len(group), group.index(rank)
    theirs = torch.stack([value(member, salt, 2 * size) for member in group])
    mine = theirs[place].clone()
    if kind == "all_reduce":
        return c.all_reduce(name, mine, group=group), theirs.sum(0)
    if kind == "broadcast":
        return c.broadcast(name, mine, group[salt % size], group), theirs[salt % size]
    if kind == "all_gather":
        return c.all_gather(name, torch.zeros_like(theirs), mine, group), theirs
    share = theirs[:, 2 * place : 2 * place + 2]
    if kind == "reduce_scatter":
        return c.reduce_scatter(name, mine.new_zeros(2), mine, group=group), share.sum(0)
    return c.all_to_all(name, torch.zeros_like(mine), mine, group=group), share.flatten()


def random_orders(rank):
    """Each order is of two to three collectives, whose names recur. A block holds a hundred orders."""
    kinds = ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"]
    shared, own = random.Random(0), random.Random(rank + 1)
    checked = 0
    for block in range(100):
        with Collectives() as c:
            out = []
            for order in range(block * 100, block * 100 + 100):
                plan = [(name, shared.choice(kinds), shared.choice(GROUPS)) for name in "abc"]
                del plan[shared.choice([2, 2, 2, 3]) :]
                own.shuffle(plan)
                salts = {name: 3 * order + index for index, name in enumerate("abc")}
                out += [submit(c, rank, *each, salts[each[0]]) for each in plan if rank in each[2]]
                if shared.random() < 0.1 or order % 100 == 99:
                    own.shuffle(out)
                    for handle, expected in out:
                        assert torch.equal(handle.wait(), expected), (order, handle)
                    checked, out = checked + len(out), []
    return checked


def like_torch(rank):
    """Every kind of tensor, against torch's own collectives on a dense copy."""
    generator = torch.Generator().manual_seed(rank)

    def whole_numbers(*shape, dtype=torch.float32):
        return torch.randint(1, 4, shape, generator=generator).to(dtype)

    def reduced(tensor, op=ReduceOp.SUM):
        dist.all_reduce(copy := tensor.detach().clone(memory_format=torch.contiguous_format), op)
        return copy

    def gathered(tensor):
        parts = [None] * 4
        dist.all_gather_object(parts, tensor.detach().clone())
        return torch.stack(parts)

    with torch.inference_mode():
        inferred = whole_numbers(6, 2).T
    tensors = [
        *(whole_numbers(5, dtype=each) for each in (torch.bfloat16, torch.int64, torch.complex64)),
        whole_numbers(),
        whole_numbers(0),
        whole_numbers(4, 6)[:, ::2],
        whole_numbers(4, 6)[:1, 0],
        whole_numbers(50_000),
        torch.nn.Parameter(whole_numbers(3)),
        inferred,
    ]
    with Collectives() as c:
        for tensor in tensors:
            total, everyones = reduced(tensor), gathered(tensor)
            assert torch.equal(c.all_gather("x", torch.zeros_like(everyones), tensor).wait(), everyones)
            parts = c.all_gather("x", list(torch.zeros_like(everyones)), tensor).wait()
            assert torch.equal(torch.stack(parts), everyones)
            part = c.reduce_scatter("x", torch.zeros_like(total), [tensor] * 4).wait()
            assert torch.equal(part, total)
            assert c.all_reduce("x", tensor).wait() is tensor
            assert torch.equal(tensor, total)
            with torch.inference_mode():
                tensor.copy_(everyones[rank])
            assert torch.equal(c.broadcast("x", tensor, 2).wait(), everyones[2])
        for op in (ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT, ReduceOp.BXOR, ReduceOp.AVG):
            tensor = whole_numbers(8, dtype=torch.int64 if op == ReduceOp.BXOR else torch.float32)
            expected = reduced(tensor) / 4 if op == ReduceOp.AVG else reduced(tensor, op)
            part = c.reduce_scatter("op", tensor.new_zeros(2), tensor, op).wait()
            assert torch.equal(part, expected.view(4, 2)[rank])
            assert torch.equal(c.all_reduce("op", tensor, op).wait(), expected)
        flags = c.all_reduce("any", torch.tensor([True, rank == 1, False])).wait()
        assert flags.view(torch.uint8).tolist() == [1, 1, 0]
        sent = torch.full((6, 2), rank, dtype=torch.int16)
        rows = c.all_to_all("uneven", sent.new_zeros(4 * rank, 2), sent, [rank] * 4, [0, 1, 2, 3]).wait()
        assert rows[:, 0].tolist() == sorted([0, 1, 2, 3] * rank)
        both = torch.arange(400_000) + rank
        expected = gathered(both).view(4, 4, -1)[:, rank].flatten()
        assert torch.equal(c.all_to_all("in place", both, both).wait(), expected)


def process_groups_beside_plain_calls(rank):
    odd = dist.new_group([1, 3])
    ours, plain = torch.tensor([rank]), torch.tensor([100 * rank])
    with Collectives() as c:
        if rank == 1:
            c.all_reduce("x", ours, group=odd)
        if rank % 2:
            dist.all_reduce(plain, group=odd)
        else:
            with pytest.raises(ValueError, match=f"Rank {rank} is not in this process group"):
                c.all_reduce("x", ours, group=odd)
        if rank == 3:
            c.all_reduce("x", ours, group=odd)
    return [ours.item(), plain.item()]


def threads_and_nesting(rank):
    def work(index):
        for step in range(5):
            assert c.all_reduce(f"t{index}", torch.tensor(index + step)).wait() == 4 * (index + step)

    with Collectives() as c, ThreadPoolExecutor(8) as pool:
        list(pool.map(work, random.Random(rank).sample(range(8), 8)))
        with Collectives() as inner:
            inner.all_reduce("inner", total := torch.ones(()))
        assert total == 4
        handle = c.all_reduce("polled", total)
        while not handle.is_completed():
            time.sleep(0.001)
        return total.item()


def unready_blocks_nothing(rank):
    """Rank 0 enters only after the others have finished a collective that they submitted second."""
    store = dist.distributed_c10d._get_default_store()
    if rank == 0:
        store.wait(["went ahead"])
    with Collectives() as c:
        everyone = c.all_reduce("everyone", torch.ones(()))
        if rank:
            assert c.all_reduce("three", torch.ones(()), group=[1, 2, 3]).wait() == 3
            store.set("went ahead", "")
        return everyone.wait().item()


def slow_is_no_error(rank):
    """The waits look like a cycle for a while, but a thread of rank 0 has yet to submit."""
    with Collectives() as c:
        if rank == 0:
            late = threading.Thread(target=lambda: (time.sleep(1.5), c.all_reduce("b", torch.ones(()))))
            late.daemon = True
            late.start()
        else:
            c.all_reduce("b", torch.ones(())).wait()
        return c.all_reduce("a", torch.ones(())).wait().item()


def nothing_accumulates(rank):
    def held():
        return threading.active_count(), psutil.Process().num_fds()

    with Collectives() as c:
        c.all_reduce("warm", torch.ones(1))
    before = held()
    for step in range(30):
        with Collectives() as c:
            c.all_reduce(f"step {step}", torch.ones(1)).wait()
            books = outlast.parallel.collectives.block._session.books
            assert not books.unclaimed and not books.senders
    return [max(0, now - then) for now, then in zip(held(), before, strict=True)]


def wrong_shape(rank):
    with Collectives() as c:
        c.all_reduce("fine", torch.ones(3))
        c.all_reduce("grad", torch.ones((2, 3) if rank == 2 else (3, 2))).wait()


def wrong_dtype(rank):
    with Collectives() as c:
        c.all_reduce("grad", torch.ones(3, dtype=torch.int32 if rank == 2 else torch.float32))


def wrong_operation(rank):
    with Collectives() as c:
        c.broadcast("grad", torch.ones(3), 0) if rank == 2 else c.all_reduce("grad", torch.ones(3))


def never_submitted(rank):
    with Collectives() as c:
        if rank != 2:
            c.all_reduce("grad", torch.ones(3)).wait()


def cycle(rank):
    with Collectives() as c:
        pairs = [(rank, (rank + 1) % 3), ((rank - 1) % 3, rank)] if rank < 3 else []
        for one, other in pairs:
            c.all_reduce(f"edge {one}", torch.ones(1), group=[one, other]).wait()


def cycle_in_threads(rank):
    def work():
        for name in "ab" if rank else "ba":
            c.all_reduce(name, torch.ones(1)).wait()

    with Collectives() as c, ThreadPoolExecutor(2) as pool:
        pool.submit(work).result()


def too_slow(rank):
    store = dist.distributed_c10d._get_default_store()
    try:
        with Collectives(timeout=0.5) as c:
            if rank == 2:
                store.wait(["gave up"])
            c.all_reduce("grad", torch.ones(1)).wait()
    finally:
        store.set("gave up", "")


def one_raises(rank):
    with Collectives() as c:
        c.all_reduce("first", torch.ones(1)).wait()
        if rank == 2:
            raise KeyError("label")
        c.all_reduce("grad", torch.ones(1)).wait()


def caught_inside(rank):
    with Collectives() as c, pytest.raises(outlast.parallel.CollectiveMismatchError):
        c.all_reduce("grad", torch.ones(rank + 1)).wait()
    with Collectives() as c:
        return c.all_reduce("grad", torch.ones(())).wait().item()


def one_dies(rank):
    with Collectives() as c:
        c.all_reduce("first", torch.ones(1)).wait()
        dist.barrier()
        if rank == 3:
            os._exit(0)  # With any other code, torchrun would end the others before they could report.
        c.all_reduce("grad", torch.ones(1)).wait()


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    for name in sys.argv[1:]:
        began = time.monotonic()
        try:
            outcome = {"result": globals()[name](rank)}
        except Exception as error:
            diagnosis = judge([RankExit(rank, "", 0, 1, capture(error), "")])
            outcome = {"error": capture(error), "verdict": diagnosis.verdict.kind}
        outcome["seconds"] = time.monotonic() - began
        Path(os.environ["OUT"], f"{name}.{rank}.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    main()
