"""Plain DistributedDataParallel: a network learns which arm of a noisy spiral a point lies on.

It knows nothing of Outlast but the name of its checkpoint folder, and also runs as

    torchrun --standalone --nproc-per-node 2 train.py --epochs 2
"""

import argparse
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

ARMS = 8
BATCHES_PER_EPOCH = 100


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small classifier with DistributedDataParallel.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=384, help="over all ranks")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--save-every", type=int, default=50, help="steps")
    parser.add_argument("--checkpoints", default=os.environ.get("OUTLAST_CHECKPOINT_PATH", "checkpoints"))
    arguments = parser.parse_args()
    if "://" in arguments.checkpoints:
        parser.error(
            "this script saves with torch.save, so it needs a folder that all ranks share, not a URL"
        )
    return arguments


def spirals(points: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    arm = torch.randint(ARMS, (points,), generator=generator)
    radius = torch.rand(points, generator=generator).sqrt()
    angle = 2 * math.pi * (arm / ARMS + radius) + 0.15 * torch.randn(points, generator=generator)
    return TensorDataset(3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), arm)


def batches_of_this_rank(samples: int, batch_size: int, epoch: int) -> list[list[int]]:
    """Global batches do not depend on the world size, so a run can resume with another."""
    order = torch.randperm(samples, generator=torch.Generator().manual_seed(epoch))
    return order.view(-1, batch_size)[:, dist.get_rank() :: dist.get_world_size()].tolist()


def save(state: dict, path: Path) -> None:
    """A kill at any moment leaves either the old checkpoint or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def main() -> None:
    arguments = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    is_leader, world_size = dist.get_rank() == 0, dist.get_world_size()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, ARMS))
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr)
    total_steps = arguments.epochs * BATCHES_PER_EPOCH
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total_steps)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    step, checkpoint = 0, Path(arguments.checkpoints) / "latest.pt"
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        step = state["step"]
        if is_leader:
            print(f"resumed at step {step} with world size {world_size}")
    replicated = DistributedDataParallel(model)

    dataset = spirals(BATCHES_PER_EPOCH * arguments.batch_size, seed=0)
    for epoch in range(step // BATCHES_PER_EPOCH, arguments.epochs):
        batches = batches_of_this_rank(len(dataset), arguments.batch_size, epoch)
        for points, arms in DataLoader(dataset, batch_sampler=batches[step % BATCHES_PER_EPOCH :]):
            loss = F.cross_entropy(replicated(points.to(device)), arms.to(device), reduction="sum")
            # DDP averages over ranks, whose shares of the batch may differ in size.
            (loss * world_size / arguments.batch_size).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            step += 1
            if is_leader and (step % arguments.save_every == 0 or step == total_steps):
                save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, checkpoint)
                print(f"step {step}/{total_steps} loss {loss.item() / len(arms):.4f}")

    if is_leader:
        points, arms = spirals(10_000, seed=1).tensors
        with torch.no_grad():
            accuracy = (model(points.to(device)).argmax(dim=1).cpu() == arms).float().mean()
        print(f"accuracy on held-out points {accuracy:.2%}")
    dist.barrier()  # An exit straight after a backward pass can abort one of gloo's threads.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
