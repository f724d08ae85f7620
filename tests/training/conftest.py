import os

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(autouse=True)
def _fresh_torch():
    """`outlast.init` is made to be called once in a process."""
    yield
    if dist.is_initialized():
        dist.destroy_process_group()
    torch.use_deterministic_algorithms(False)
    for name in ("RANK", "WORLD_SIZE"):
        os.environ.pop(name, None)
