"""How long each part of a plain-host cluster takes to come back, while a job trains on two workers.

As root: PYTHONPATH=tests python benchmarks/deploy/restarts.py
"""

import os
import signal
import tempfile
import time

import conftest  # noqa: F401  # Keeps every process away from cloud metadata.
from support.hosts import hosts
from support.training import Trial
from support.waiting import wait_until


def main():
    with hosts(cpus=[1, 1]) as made, tempfile.TemporaryDirectory() as folder:
        client = made.cluster.client
        trial = Trial(folder, steps=3000, pace=0.05)
        trial.submit(made.cluster, workers={"min": 1, "max": 2}, checkpoint={"every": "20 steps"})
        trial.until_training(2)

        def controller():
            return wait_until(made.main_process(0, "controller").children, "the controller")[0]

        def report(what, began):
            print(f"{what}: {time.monotonic() - began:.1f} s", flush=True)

        for name, find in {
            "controller": controller,
            "daemon": lambda: made.main_process(0, "controller"),
        }.items():
            for _ in range(3):
                victim, old = find(), controller()
                began = time.monotonic()
                os.kill(victim.pid, signal.SIGKILL)
                wait_until(lambda old=old: not old.is_running(), "the controller to end")
                client.jobs()
                report(f"{name} killed, until the API answers", began)
                made.wait_for_healthy(2)
                report(f"{name} killed, until it has heard from every node", began)
        assert trial.until_training(2).restarts == 0

        began = time.monotonic()
        made.crash(0, "head")
        wait_until(lambda: trial.job.status().state != "RUNNING", "the job to stop reading RUNNING")
        report("head killed, until the job reads RECOVERING", began)
        began = time.monotonic()
        made.start(0, "head")
        made.wait_for_healthy(2)
        report("head started, until the workers have rejoined and passed preflight", began)
        trial.until_training(2)
        report("head started, until the job trains", began)

        began = time.monotonic()
        made.stop(2, "worker")
        report("worker stopped, until its service has ended", began)
        trial.job.cancel()


if __name__ == "__main__":
    main()
