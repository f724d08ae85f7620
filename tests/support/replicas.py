"""Real ranks in replicas of given degrees, forked from one process that has imported torch."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from pathlib import Path

import torch.distributed as dist

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.tensor.parallel", "outlast.parallel.tensor.sharding", "pytest"]
)


def on_replicas(degrees, function, *arguments, env=None, **options):
    """What `function` returns or raises on each rank. `degrees` is written as 2+1."""
    size = sum(map(int, degrees.split("+")))
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as folder:
        port = listener.getsockname()[1]
        _store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=os.dup(listener.fileno()))
        env = {
            "OUTLAST_TENSOR_PARALLEL": degrees,
            "WORLD_SIZE": str(size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            **(env or {}),
        }
        files = [Path(folder, str(rank)) for rank in range(size)]
        ranks = [
            _FORKS.Process(target=_rank, args=(env | {"RANK": file.name}, file, function, arguments, options))
            for file in files
        ]
        deadline = time.monotonic() + 120
        try:
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join(max(0, deadline - time.monotonic()))
            assert [rank.exitcode for rank in ranks] == [0] * size
        finally:
            for rank in ranks:
                rank.kill()
        return [pickle.loads(file.read_bytes()) for file in files]


def _rank(env, file, function, arguments, options):
    os.environ.update(env)
    try:
        outcome = function(*arguments, **options)
    except Exception as error:
        traceback.print_exc()
        outcome = error
    file.write_bytes(pickle.dumps(outcome))
    os._exit(0)
