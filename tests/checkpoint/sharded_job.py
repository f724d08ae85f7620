"""Run under torchrun: FOLDER STEPS MESH... trains to STEPS from the checkpoints in FOLDER."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from outlast_checkpoint import Checkpointer

OPTIMIZERS = {"adam": torch.optim.AdamW, "sgd": lambda parameters: torch.optim.SGD(parameters, 0.01, 0.9)}


def make_model(seed):
    """Rows that divide unevenly, a layer with fewer rows than ranks, a large one, and tied weights."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Embedding(157, 7),
        nn.Linear(7, 2),
        nn.Linear(2, 701),
        nn.Linear(701, 601),
        nn.Linear(601, 7),
        nn.Linear(7, 157),
    )
    model[5].weight = model[0].weight
    model.register_buffer("scale", torch.rand(3))
    return model.double()


def make_small_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(157, 7), nn.Linear(7, 9), nn.Linear(9, 157)).double()


def train(model, optimizer, steps):
    for step in steps:
        tokens = torch.randint(157, (8,), generator=torch.Generator().manual_seed(step))
        nn.functional.cross_entropy(model(tokens), tokens.roll(1)).backward()
        optimizer.step()
        optimizer.zero_grad()


def grid(seed):
    return torch.rand(7, 5, 3, generator=torch.Generator().manual_seed(seed))


def main(folder, steps, shape):
    from torch.distributed.checkpoint import save as save_dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    early = Checkpointer(folder / "grids")  # made before there is a process group
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])

    for name, optimizer_type in OPTIMIZERS.items():
        model = fully_shard(make_model(0 if not (folder / name).exists() else 1), mesh=mesh)
        optimizer = optimizer_type(model.parameters())
        with Checkpointer(folder / name) as checkpoints:
            state = {"model": model, "optimizer": optimizer}
            train(model, optimizer, range(checkpoints.restore(state) or 0, steps))
            checkpoints.save(steps, state)
        if name == "adam":
            weights, moments = get_state_dict(model, optimizer)
            save_dcp({"model": weights, "optimizer": moments}, checkpoint_id=folder / f"dcp-{steps}")

    model = make_small_model(0 if not (folder / "zero").exists() else 1)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    with Checkpointer(folder / "zero") as checkpoints:
        state = {"model": model, "optimizer": optimizer}
        train(model, optimizer, range(checkpoints.restore(state) or 0, steps))
        for rank in range(dist.get_world_size()):
            optimizer.consolidate_state_dict(to=rank)
            if rank == dist.get_rank():
                state["optimizer"] = optimizer.state_dict()
        checkpoints.save(steps, state)

    if len(shape) == 2:
        model = make_model(2)
        parallelize_module(model, mesh["shard"], {"2": ColwiseParallel(), "3": RowwiseParallel()})
        with Checkpointer(folder / "tensor-parallel") as checkpoints:
            checkpoints.save(steps, {"model": fully_shard(model, mesh=mesh["replicate"])})
            stage = distribute_tensor(grid(mesh["replicate"].get_local_rank()), mesh["shard"], [Shard(0)])
            assert "different values of stage" in str(
                checkpoints.save(steps + 1, {"stage": stage}).exception()
            )

    def grids(seed, turn):
        options = [Shard(0), Shard(1), Shard(2), Replicate()]
        placed = [
            [options[(index + turn + dim * index) % 4] for dim in range(len(shape))] for index in range(4)
        ]
        return {
            "grids": [distribute_tensor(grid(seed + index), mesh, one) for index, one in enumerate(placed)]
        }

    state = grids(100, turn=steps // 2)
    if (step := early.restore(state)) is not None:
        assert all(
            tensor.full_tensor().equal(grid(step + index)) for index, tensor in enumerate(state["grids"])
        )
    early.save(steps, grids(steps, turn=steps // 2))
    early.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), tuple(map(int, sys.argv[3:])))
