"""Running the scripts in tests/scripts, alone or on a cluster, and reading what they leave."""

import json
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch

from outlast import JobSpec
from support.waiting import wait_until

SCRIPTS = Path(__file__).parents[1] / "scripts"
_CHANGES_THE_RESULT = (
    "dtype",
    "exact",
    "autocast",
    "steps",
    "micro_batch",
    "sharded",
    "evaluate_first",
    "break_at",
)

LONG = {"steps": 90, "pace": 0.05}
"""Slows as it nears its end, until the test has done what it wants from outside and tells it to hurry."""


class Trial:
    def __init__(self, folder, script="loop.py", **plan):
        self.out, self.script = Path(folder), script
        self.plan = {**plan, "out": str(folder)}

    def run_alone(self, ranks=None, env=None, check=True):
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
        command = [sys.executable, *(torchrun if ranks else []), SCRIPTS / self.script]
        env = os.environ | {"PLAN": json.dumps(self.plan)} | (env or {})
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0 or not check, result.stderr
        return result

    def submit(self, cluster, env=None, run=None, **spec):
        env = {"PLAN": json.dumps(self.plan), **(env or {})}
        self.job = cluster.client.submit(
            JobSpec(name="trial", run=run or f"python {self.script}", workdir=SCRIPTS, env=env, **spec)
        )
        return self

    def finish(self, state="SUCCEEDED"):
        self.release("hurry")
        try:
            status = self.job.wait(timeout=120)
        except TimeoutError:
            self.job.cancel()
            raise AssertionError(self.story()) from None
        assert status.state == state, f"{status.failure}\n{self.story()}"
        fired = {record["number"] for record in self.trace("fault")}
        assert fired == set(range(len(self.plan.get("faults", [])))), "A planned fault never fired"
        return status

    def story(self):
        return "\n".join(
            [*(f"{event.type}: {event.message}" for event in self.job.events()), str(self.job.status())]
        )

    def events(self, type):
        return [event.message for event in self.job.events() if event.type == type]

    def trace(self, event):
        path = self.out / "trace.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [record for record in map(json.loads, lines) if record["event"] == event]

    def until_training(self, world_size):
        """Wait for a further step at that size, and return the job's status."""
        known = len(self.trace("step"))

        def has_stepped():
            status = self.job.status()
            assert not status.state.is_final, self.story()
            stepped = any(record["world"] == world_size for record in self.trace("step")[known:])
            return stepped and status.state == "RUNNING" and status.world_size == world_size and status

        return wait_until(has_stepped, f"a step with {world_size} workers")

    def release(self, name):
        (self.out / name).touch()

    def weights(self):
        return torch.load(self.out / "final.pt")

    def assert_undisturbed(self):
        """The model, the losses and the data are those of one process that nothing happened to."""
        weights, steps = _undisturbed(
            self.script, json.dumps({key: self.plan[key] for key in _CHANGES_THE_RESULT if key in self.plan})
        )
        tolerance = 0 if self.plan.get("exact") else 1e-7
        torch.testing.assert_close(self.weights(), weights, rtol=tolerance, atol=tolerance)
        for record in self.trace("step"):
            expected = steps[record["step"]]
            assert record["samples"] == expected["samples"]
            for figure in ("loss", "validation"):
                assert abs((record[figure] or 0) - (expected[figure] or 0)) <= tolerance
        assert {record["step"] for record in self.trace("step")} == set(range(len(steps)))

    def assert_no_step_ran_twice(self):
        """Each process ran the outer body once for each step of an unbroken stretch, and none went back."""
        by_process, furthest = {}, -1
        for record in self.trace("step"):
            by_process.setdefault(record["pid"], []).append(record["step"])
            assert record["step"] >= furthest - 1, self.story()
            furthest = max(furthest, record["step"])
        for steps in by_process.values():
            assert steps == list(range(steps[0], steps[-1] + 1))


@cache
def _undisturbed(script, plan):
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(folder, script, **json.loads(plan))
        trial.run_alone()
        return trial.weights(), trial.trace("step")
