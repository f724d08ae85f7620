"""Train a small transformer with Outlast's loop. It runs the same under `python` and under `torchrun`."""

import argparse
import math
import sysconfig
from pathlib import Path

import fsspec
import torch
import torch.nn.functional as F
from model import GPT

import outlast

VALIDATION_WINDOWS = 96


class Windows(torch.utils.data.Dataset):
    """Consecutive stretches of the text, each with the bytes that follow its own."""

    def __init__(self, text: bytes, context: int) -> None:
        self.windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, context + 1, context)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        window = self.windows[index].long()
        return window[:-1], window[1:]


def read_text(url: str | None) -> bytes:
    if url is None:
        return b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    with fsspec.open(url, compression="infer") as file:
        return file.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a text file or URL; by default, Python's standard library")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--lr", type=float, default=5e-3)
    arguments = parser.parse_args()

    run = outlast.init(seed=0)
    model = GPT().to(run.device)
    text = read_text(arguments.data)
    if len(text) <= 2 * model.context:
        raise SystemExit(f"{arguments.data} is too short to train on: it has {len(text)} bytes")
    windows = Windows(text, model.context)
    held_out = min(VALIDATION_WINDOWS, math.ceil(len(windows) / 10))
    training, validation = torch.utils.data.random_split(windows, [len(windows) - held_out, held_out])

    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr, betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1 - 0.9 * step / max(1, arguments.steps))
    )
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)
    # Rank 0 only prints here, so any survivor can take its place without setting anything up.
    run.on_leader(lambda: None)

    def loss_of(batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        inputs, targets = batch
        return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())

    for step in run.steps(training, batch_size=24, micro_batch_size=4, steps=arguments.steps):
        for batch in step:
            step.backward(loss_of(batch))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        step.report(lr=scheduler.get_last_lr()[0])
        if step.index == 0 or (step.index + 1) % 100 == 0:
            validation_loss = run.evaluate(validation, loss_of, batch_size=16)
            if run.rank == 0:
                print(f"step {step.index + 1}: loss {step.loss:.3f}, validation loss {validation_loss:.3f}")

    if run.rank == 0:
        sample = model.generate(b"def " if arguments.data is None else text[:16], length=300)
        print(f"A sample of what the model writes:\n{sample.decode(errors='replace')}")


if __name__ == "__main__":
    main()
