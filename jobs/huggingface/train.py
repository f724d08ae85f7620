"""Fine-tunes DistilGPT2 on Python's standard library with the Hugging Face Trainer.

It knows nothing of Outlast but the name of its checkpoint folder, and also runs as

    torchrun --standalone --nproc-per-node 2 train.py --steps 4 --save-every 2
"""

import argparse
import os
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerBase,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

COMPLETE = "complete"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune a causal language model with the Trainer.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument(
        "--data", type=Path, help="a UTF-8 text file; by default, some of the standard library"
    )
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=2, help="per rank")
    parser.add_argument("--block-size", type=int, default=64, help="tokens per sample")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--save-every", type=int, default=10, help="steps")
    parser.add_argument("--checkpoints", default=os.environ.get("OUTLAST_CHECKPOINT_PATH", "checkpoints"))
    arguments = parser.parse_args()
    if "://" in arguments.checkpoints:
        parser.error("the Trainer needs a folder that all ranks share for its checkpoints, not a URL")
    return arguments


def read_text(path: Path | None) -> str:
    library = Path(sysconfig.get_path("stdlib"))
    paths = [path] if path else [library / f"{name}.py" for name in ("argparse", "difflib", "shutil")]
    return "\n".join(each.read_text(encoding="utf-8-sig") for each in paths)


def blocks(text: str, tokenizer: PreTrainedTokenizerBase, size: int) -> list[dict[str, torch.Tensor]]:
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < size:
        raise ValueError(f"The text has {len(tokens)} tokens, fewer than one block of {size}.")
    return [{"input_ids": block, "labels": block} for block in tokens.unfold(0, size, size)]


class MarkComplete(TrainerCallback):
    """The Trainer writes a checkpoint in place, file by file, so a kill can leave half of one."""

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_) -> None:
        if dist.is_initialized():
            dist.barrier()  # Every rank writes its own random state.
        if state.is_world_process_zero:
            Path(args.output_dir, f"checkpoint-{state.global_step}", COMPLETE).touch()


def newest_checkpoint(folder: str) -> str | None:
    complete = [str(mark.parent) for mark in Path(folder).glob(f"checkpoint-*/{COMPLETE}")]
    return max(complete, key=lambda path: int(path.rpartition("-")[2]), default=None)


def main() -> None:
    arguments = parse_arguments()
    on_cpu = not torch.cuda.is_available()
    training = TrainingArguments(
        output_dir=arguments.checkpoints,
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.batch_size,
        learning_rate=arguments.lr,
        save_steps=arguments.save_every,
        save_total_limit=2,  # With one, the last complete checkpoint would go before the next is marked.
        logging_steps=1,
        disable_tqdm=True,
        report_to="none",
        use_cpu=on_cpu,  # Without it, ranks on CPUs would each train alone.
        dataloader_pin_memory=not on_cpu,
        ddp_find_unused_parameters=False,
    )
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    trainer = Trainer(
        model=AutoModelForCausalLM.from_pretrained(arguments.model),
        args=training,
        train_dataset=blocks(read_text(arguments.data), tokenizer, arguments.block_size),
        callbacks=[MarkComplete()],
    )

    checkpoint = newest_checkpoint(arguments.checkpoints)
    if checkpoint and trainer.is_world_process_zero():
        print(f"resuming from {checkpoint} with world size {training.world_size}")
    trainer.train(resume_from_checkpoint=checkpoint)

    final = Path(arguments.checkpoints, "final")
    trainer.save_model(str(final))
    if trainer.is_world_process_zero():
        tokenizer.save_pretrained(final)
        print(f"saved the model after {trainer.state.global_step} steps to {final}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
