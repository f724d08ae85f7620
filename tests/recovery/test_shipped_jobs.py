"""Each job in jobs/ survives a kill."""

import os
import re
import signal
from pathlib import Path

import pytest

from outlast import JobSpec
from support.waiting import wait_until

JOBS = Path(__file__).parents[2] / "jobs"


def survive_a_kill(cluster, name, arguments, has_saved, **more):
    job = cluster.client.submit(
        JobSpec(name=name, workdir=JOBS / name, run=f"python train.py {arguments}", workers=2, **more)
    )

    def ready_for_it():
        status = job.status()
        assert not status.state.is_final, job.logs()
        return len(status.workers) == 2 and has_saved(status) and status

    os.kill(wait_until(ready_for_it, "a checkpoint", timeout=200).workers[0].pid, signal.SIGKILL)
    status = job.wait(timeout=200)
    assert (status.state, status.restarts) == ("SUCCEEDED", 1), job.logs()
    return job.logs()


@pytest.mark.parametrize(("name", "steps"), [("gpt", 100), ("fsdp", 60)])
def test_jobs_on_the_loop(cluster, name, steps):
    logs = survive_a_kill(cluster, name, f"--steps {steps}", lambda status: (status.step or 0) > 1)
    first, *_, last = map(float, re.findall(r"step \d+: loss ([\d.]+)", logs))
    assert last < first


def test_ddp(cluster):
    logs = survive_a_kill(
        cluster, "ddp", "--epochs 3", lambda status: Path(status.checkpoint_path, "latest.pt").exists()
    )
    assert "resumed at step" in logs
    assert float(re.search(r"held-out points ([\d.]+)%", logs)[1]) > 80


def test_huggingface(cluster, tmp_path):
    """The script's own path, on a model small enough to need neither a download nor minutes of training."""
    import tokenizers
    import transformers

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([Path(__file__).read_text()], vocab_size=300, special_tokens=["<end>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer, eos_token="<end>"
    ).save_pretrained(tmp_path)
    config = transformers.GPT2Config(
        vocab_size=300, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    logs = survive_a_kill(
        cluster,
        "huggingface",
        f"--model {tmp_path} --steps 150",
        lambda status: Path(status.checkpoint_path, "checkpoint-20").exists(),
        env={"HF_HUB_OFFLINE": "1"},
    )
    assert "resuming from" in logs
    assert "saved the model after 150 steps" in logs
