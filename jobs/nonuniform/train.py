"""Tensor parallelism that outlasts a lost worker: a transformer learns to sort digits."""

import argparse

import torch
import torch.nn.functional as F
from model import Transformer
from safetensors.torch import save_file

import outlast
from outlast.parallel import ColwiseParallel, RowwiseParallel  # or torch's own

DIGITS, LENGTH = 10, 16
MICRO_BATCH = 16

PLAN = {
    "blocks.*.attention.query": ColwiseParallel(),
    "blocks.*.attention.key": ColwiseParallel(),
    "blocks.*.attention.value": ColwiseParallel(),
    "blocks.*.attention.out": RowwiseParallel(),
    "blocks.*.mlp.gate": ColwiseParallel(),
    "blocks.*.mlp.up": ColwiseParallel(),
    "blocks.*.mlp.down": RowwiseParallel(),
}


def problems(step: int, micro_index: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The loop seeds each call from its arguments, so all ranks of a replica draw the same batch."""
    digits = torch.randint(DIGITS, (MICRO_BATCH, LENGTH))
    return digits, digits.sort().values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--save", metavar="FILE", help="write the unsharded weights to this safetensors file")
    arguments = parser.parse_args()

    run = outlast.init(seed=0)
    model = Transformer(DIGITS, LENGTH).to(getattr(torch, arguments.dtype))
    run.parallelize(model, PLAN).to(run.device)  # in this order, only a part need fit on a GPU
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    run.track(model=model, optimizer=optimizer)

    for step in run.steps(problems, 6 * MICRO_BATCH, MICRO_BATCH, steps=arguments.steps):
        for digits, in_order in step:
            logits = model(digits)
            step.backward(F.cross_entropy(logits.flatten(0, 1), in_order.flatten()))
            step.metric("accuracy", (logits.argmax(-1) == in_order).float().mean())
        step.report(gradient_norm=torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        optimizer.zero_grad()
        if run.rank == 0 and ((step.index + 1) % 25 == 0 or step.index + 1 == arguments.steps):
            figures = f"loss {step.loss:.4f}, accuracy {step.metrics['accuracy']:.1%}"
            print(f"step {step.index + 1} on {'+'.join(map(str, run.replicas))}: {figures}")

    if arguments.save:
        weights = run.full_state_dict(model)
        if run.rank == 0:
            save_file(weights, arguments.save)


if __name__ == "__main__":
    main()
