import pytest
import torch

from outlast_checkpoint import Checkpointer
from support.checkpoints import assert_same


def training(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4096), torch.nn.Linear(4096, 4096)).cuda()
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def train(state, before_update=lambda: None):
    state["model"](torch.arange(8192.0, device="cuda").view(2, -1)).sum().backward()
    before_update()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("overlap", [False, True])
def test_a_copy_from_the_gpu_holds_the_state_as_of_the_call(url, overlap):
    state, expected, restored = training(0), training(0), training(1)
    train(state)
    train(expected)
    with Checkpointer(url) as checkpoints:
        checkpoints.save(1, state, overlap=overlap)
        train(state, checkpoints.wait_for_copy)
    with Checkpointer(url) as checkpoints:
        assert checkpoints.restore(restored) == 1
    assert_same(restored, expected)
