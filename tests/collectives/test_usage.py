"""Mistakes that one rank can see by itself are refused before any other hears of them."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from outlast.parallel import Collectives
from outlast.parallel.collectives import block

ONE = torch.ones(2)


@pytest.fixture
def c():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with Collectives() as collectives:
            yield collectives
            assert collectives.all_reduce("still usable", torch.tensor(3)).wait() == 3
    finally:
        block._close_session()
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda c: c.all_reduce(ONE, "x"), "name comes first"),
        (lambda c: c.all_reduce("x" * 1001, ONE), "1000 characters"),
        (lambda c: c.all_reduce("x", [1.0]), "Expected a tensor, not list"),
        (lambda c: c.all_reduce("x", ONE.to_sparse()), "dense"),
        (lambda c: c.all_reduce("x", ONE, "sum"), "op must be one of"),
        (lambda c: c.all_reduce("x", ONE, dist.ReduceOp.BOR), "BOR cannot reduce torch.float32"),
        (lambda c: c.all_reduce("x", ONE.long(), dist.ReduceOp.AVG), "AVG cannot reduce torch.int64"),
        (lambda c: c.all_reduce("x", ONE, group=[0, 1]), "distinct ranks from 0 to 0"),
        (lambda c: c.all_reduce("x", ONE, group=[]), "not in the group"),
        (lambda c: c.broadcast("x", ONE, 1), "src is rank 1"),
        (lambda c: c.all_gather("x", torch.ones(3), ONE), r"must hold \[2\] for each of 1 ranks"),
        (lambda c: c.reduce_scatter("x", ONE, ONE.double()), "input is torch.float64"),
        (lambda c: c.all_to_all("x", ONE, ONE, [2], [3]), r"2 rows of input cannot be split as \[3\]"),
    ],
)
def test_a_bad_call_is_refused(c, call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call(c)


def test_threads_share_a_block_but_not_a_name(c):
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(RuntimeError, match="must share one block"):
            pool.submit(Collectives().__enter__).result()
        theirs = pool.submit(c.all_reduce, "x", ONE).result()
        with pytest.raises(ValueError, match="Another thread has submitted 'x'"):
            c.all_reduce("x", ONE)
        theirs.wait()
        c.all_reduce("x", ONE).wait()


@pytest.mark.parametrize("greeting", [b'["wrong", 0]\n["fail", "lost", ""]\n', b"GET /\r\n\r\n", b"x" * 2000])
def test_the_hub_drops_a_stranger(c, greeting):
    with socket.create_connection(block._session._line.socket.getpeername(), timeout=30) as stranger:
        stranger.sendall(greeting)
        assert stranger.recv(1) == b""


def test_a_block_needs_a_group_and_a_submission_needs_a_block():
    with pytest.raises(RuntimeError, match="init_process_group"), Collectives():
        pass
    with pytest.raises(RuntimeError, match="only inside"):
        Collectives().all_reduce("x", ONE)


def test_torch_is_loaded_only_with_the_class():
    code = (
        "import outlast, sys; p = outlast.parallel; assert 'torch' not in sys.modules; print(p.Collectives)"
    )
    assert "Collectives" in subprocess.check_output([sys.executable, "-c", code], text=True)
