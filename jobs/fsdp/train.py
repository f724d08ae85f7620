"""FSDP2 on Outlast's loop: a transformer learns to sort digits."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import outlast

DIGITS, LENGTH, WIDTH = 10, 16, 64
MICRO_BATCH = 16


class Sorter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.digits = nn.Embedding(DIGITS, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, digits: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.digits(digits) + self.positions))


def problems(step: int, micro_index: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The loop seeds each call from its arguments, so any rank would draw the same batch."""
    digits = torch.randint(DIGITS, (MICRO_BATCH, LENGTH))
    return digits, digits.sort().values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()

    run = outlast.init(seed=0)
    model = Sorter()
    mesh = init_device_mesh(run.device.type, (run.world_size,))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    run.track(model=model, optimizer=optimizer)

    for step in run.steps(problems, 6 * MICRO_BATCH, MICRO_BATCH, steps=arguments.steps):
        for digits, in_order in step:
            logits = model(digits)
            step.backward(F.cross_entropy(logits.flatten(0, 1), in_order.flatten()))
            step.metric("accuracy", (logits.argmax(-1) == in_order).float().mean())
        optimizer.step()
        optimizer.zero_grad()
        if run.rank == 0 and ((step.index + 1) % 50 == 0 or step.index + 1 == arguments.steps):
            print(f"step {step.index + 1}: loss {step.loss:.4f}, accuracy {step.metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main()
