"""What a release has written must open in every later one. Never write the files under stored/ again."""

from collections import Counter, deque
from pathlib import Path

import numpy as np
import torch

from outlast_checkpoint import Checkpointer, verify
from support.checkpoints import assert_same

STORED = Path(__file__).with_name("stored")


def version_1_state(fill=1):
    """Saved by two ranks, which divided `grid` between them. Every kind of skeleton node is here."""
    model = torch.nn.Sequential(
        torch.nn.Linear(32, 32, bias=False), torch.nn.Linear(32, 32, bias=False)
    ).bfloat16()
    model[1].weight = model[0].weight
    torch.nn.init.constant_(model[0].weight, fill)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5 * fill, momentum=0.5)
    if fill:
        optimizer.state[model[0].weight]["momentum_buffer"] = torch.full((32, 32), 2, dtype=torch.bfloat16)
    values = {
        "plain": [None, True, 7, 0.25, "text", float("-inf"), 1j, b"\x00\xff", range(3), Path("a/b")],
        "collections": [(1, 2), {3}, frozenset([4]), deque([5], 6), Counter({7: 8}), {9: 10}],
        "torch": [torch.float16, torch.device("cpu"), torch.Size([1, 2])],
        "numpy": [np.int16(-5), np.arange(4.0), np.arange(4100, dtype=np.int16)],
        "bytes": torch.arange(5, dtype=torch.uint8),
        "sparse": torch.eye(3).to_sparse(),
        "empty": torch.empty(0, 2),
        "grid": torch.arange(6000.0).view(60, 100),
        "wide": torch.tensor([1 + 2j], dtype=torch.complex128),
    }
    return {"model": model, "optimizer": optimizer, "values": values if fill else {}}


def test_version_1_opens():
    assert list(verify(STORED / "version-1").values()) == [[]]
    restored, expected = version_1_state(fill=0), version_1_state()
    with Checkpointer(STORED / "version-1") as checkpoints:
        assert checkpoints.restore(restored) == 42

    optimizer, _ = restored.pop("optimizer"), expected.pop("optimizer")
    assert_same(restored, expected)
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert optimizer.state_dict()["state"][0]["momentum_buffer"].eq(2).all()
