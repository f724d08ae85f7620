"""The real controller with a large history, a long queue and simulated nodes.

    python benchmarks/controller/run.py [--scale 10] [--log-mb 1000]

Ray is left out: the nodes are records, and supervisors are played by applying their reports.
"""

import argparse
import asyncio
import os
import random
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import uvicorn

from outlast.cluster.home import Home
from outlast.contract import LogLines, Report
from outlast.controller.__main__ import collect_garbage_less_often
from outlast.controller.api import create_app
from outlast.controller.capacity import Amount
from outlast.controller.core import Controller
from outlast.controller.fleet import Node, RayNode
from outlast.controller.store import Job
from outlast.health.node_record import NodeRecord
from outlast.records import JobState, Progress
from outlast.spec import JobSpec

NODE = Amount(cpu=96, gpu=8, memory=2**40)


def add_nodes(core: Controller, count: int) -> None:
    for number in range(count):
        name = f"{number:056x}"
        labels = {"outlast/rack": str(number // 16), "outlast/nvlink-domain": str(number // 8)}
        core.nodes[name] = Node(RayNode(name, name, "127.0.0.1", NODE, labels=labels), 1, True, identity=name)
        now = time.time()
        core.warden.records[name] = NodeRecord(identity=name, raylets=[name], passed_at=now, checked_at=now)
    core.nodes_seen.set()
    core.launch = lambda job: None


def submit(core: Controller, chance: random.Random, **keys: object) -> Job:
    fewest = chance.choice([1, 1, 2, 4, 8, 8, 16, 64])
    shape = {
        "workers": {"min": fewest, "max": fewest * chance.choice([1, 1, 2, 4])},
        "resources": {"cpu": chance.randint(1, 12), "gpu": 1, "memory": f"{chance.randint(8, 120)}GiB"},
        "priority": chance.randint(0, 3),
    }
    spec = JobSpec.model_validate({"name": f"job{chance.randrange(500)}", "run": "true"} | shape | keys)
    return core.jobs.submit(spec, time.time(), code="0", request_id=os.urandom(8).hex(), checkpoint_root="/x")


def report(core: Controller, job: Job, state: JobState = JobState.RUNNING, **fields: object) -> None:
    run = job.run
    news = {"sequence": run.sequence + 1, "progress": Progress(state=state), "held": run.slots} | fields
    core.jobs.report(job, run.epoch, Report.model_validate(news), time.time())


def settle(core: Controller) -> list[float]:
    """Schedule, with every job following its grant, until nothing changes. Returns each pass's seconds."""
    passes = []
    while True:
        passes.append(timed(core.schedule))
        behind = [
            job for job in core.jobs.active.values() if job.run.supervised and job.run.held != job.run.slots
        ]
        if not behind:
            return passes
        for job in behind:
            report(core, job)


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def show(what: str, seconds: list[float]) -> None:
    print(
        f"{what:<58}{statistics.median(seconds) * 1000:9.0f} ms median{max(seconds) * 1000:9.0f} ms at most"
    )


def platform(env: dict[str, str], *words: str) -> None:
    subprocess.run([sys.executable, "-m", "outlast", *words], env=env, check=True, stdout=subprocess.DEVNULL)


async def measure(home: Home, scale: float, log_mb: int) -> None:
    core, chance = Controller(home), random.Random(0)
    add_nodes(core, int(1024 * scale))
    with core.jobs.store.transaction():
        for _ in range(int(10_000 * scale)):
            core.jobs.cancel(submit(core, chance), time.time())
        for _ in range(int(1000 * scale)):
            submit(core, chance)
    show("Passes that fill an empty cluster", settle(core))
    while (waiting := sum(bool(job.position) for job in core.jobs.active.values())) < 1000 * scale:
        for _ in range(int(1000 * scale) - waiting):
            submit(core, chance, priority=0)
        settle(core)
    running = [job for job in core.jobs.active.values() if job.run.slots]
    print(f"{len(core.nodes):,} nodes, {len(running):,} jobs running, {waiting:,} queued")
    show("A pass with nothing to change", [timed(core.schedule) for _ in range(20)])
    passes = []
    for job in running[:20]:
        report(core, job, JobState.SUCCEEDED, held={})
        passes += settle(core)
    show("Passes after a job has ended", passes)
    submit(core, chance, priority=9, workers=len(core.nodes) * 4)
    show("Passes that clear half the cluster for an urgent job", settle(core))
    show("Opening the stored state", [timed(lambda: Controller(home)) for _ in range(3)])

    talker = next(job for job in core.jobs.active.values() if job.run.slots)
    megabyte = [LogLines(rank=0, lines=[f"step {n:094}" for n in range(10_000)])]
    for _ in range(log_mb):
        report(core, talker, logs=megabyte)

    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(create_app(core), log_level="warning", lifespan="off"))
    serving = asyncio.create_task(server.serve([listener]))
    env = os.environ | {
        "PLATFORM_ADDRESS": f"127.0.0.1:{listener.getsockname()[1]}",
        "PLATFORM_TOKEN": core.token,
    }

    async def keep_scheduling() -> None:
        while True:
            core.schedule()
            await asyncio.sleep(0.25)

    scheduling = asyncio.create_task(keep_scheduling())
    for words in (["status"], ["status", "--json"], ["status", talker.run.id], ["nodes"]):
        runs = [await asyncio.to_thread(timed, lambda words=words: platform(env, *words)) for _ in range(7)]
        show(f"platform {' '.join(words)}", runs)
    before = psutil.Process().memory_info().rss
    seconds = await asyncio.to_thread(timed, lambda: platform(env, "logs", talker.run.id))
    print(
        f"platform logs, {log_mb} MB: {seconds:.1f} s; the controller grew by "
        f"{(psutil.Process().memory_info().rss - before) / 1e6:.0f} MB"
    )
    print(f"The largest command: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000:.0f} MB")
    scheduling.cancel()
    server.should_exit = True
    await serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=1, help="times 1,024 nodes and 10,000 jobs")
    parser.add_argument("--log-mb", type=int, default=1000)
    options = parser.parse_args()
    collect_garbage_less_often()
    with tempfile.TemporaryDirectory() as folder:
        home = Home(Path(folder))
        home.create()
        home.create_token()
        asyncio.run(measure(home, options.scale, options.log_mb))


if __name__ == "__main__":
    main()
