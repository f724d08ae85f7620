"""`make demo`: train this job on three local nodes, kill one of them, and add another.

Arguments are passed on to train.py.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import outlast
from outlast.client import JobStatus
from outlast.spec import load_spec


def platform(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "outlast", *arguments]


def say(message: str) -> None:
    print(f"\r\033[K\033[1m>>> {message}\033[0m" if sys.stdout.isatty() else f">>> {message}", flush=True)


def disturb(client: outlast.Client, job_id: str) -> None:
    def until(condition: Callable[[JobStatus], object]) -> JobStatus | None:
        while not (status := client.status(job_id)).state.is_final:
            if condition(status):
                return status
            time.sleep(0.25)
        return None

    before = until(
        lambda status: status.workers and status.total_steps and 5 * status.step > status.total_steps
    )
    if before is None:
        return
    victim = before.workers[-1]
    say(f"Killing node {victim.node[:8]}, and with it rank {victim.rank}.")
    os.kill(next(node.pid for node in client.nodes() if node.id == victim.node), signal.SIGKILL)
    # With a single GPU there is no survivor, and the job waits for the next node.
    if until(lambda status: status.restarts and (status.step > before.step + 30 or not status.workers)):
        say("Adding a node.")
        subprocess.run(platform("up", "--nodes", "3"), stdout=subprocess.DEVNULL, check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a text file or URL")
    options, arguments = parser.parse_known_args()
    if options.data:
        arguments += ["--data", options.data if "://" in options.data else os.path.abspath(options.data)]
    spec = load_spec(Path(__file__).with_name("job.yaml"))
    spec = outlast.JobSpec(**spec.model_dump() | {"run": [*spec.argv, *arguments]})

    with tempfile.TemporaryDirectory(prefix="outlast-demo-") as home:
        os.environ["PLATFORM_HOME"] = home
        os.environ.pop("PLATFORM_ADDRESS", None)
        try:
            say("Starting a local cluster of three Ray nodes.")
            subprocess.run(
                platform("up", "--nodes", "3", "--cpus", "1"), stdout=subprocess.DEVNULL, check=True
            )
            with outlast.Client() as client:
                job = client.submit(spec)
                with subprocess.Popen(platform("wait", job.id)) as watching:
                    disturb(client, job.id)
                status = job.status()
            if status.state == "SUCCEEDED" and status.restarts:
                spent = status.time_spent
                lost_s = spent.detecting + spent.recovering + spent.redone
                say(
                    f"Losing a node, and taking in another, cost {lost_s:.2f} s of a {spent.total:.0f} s run."
                )
            return watching.returncode
        finally:
            subprocess.run(platform("down"), stdout=subprocess.DEVNULL, check=False)


if __name__ == "__main__":
    sys.exit(main())
