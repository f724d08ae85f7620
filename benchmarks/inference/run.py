"""A service's latency beside bare Ray Serve's, on one cluster and in turns; and the MIG planner's time.

python benchmarks/inference/run.py [--rounds 10]
"""

import argparse
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from outlast import Client, JobSpec
from outlast.cluster.home import Home
from outlast.inference.mig.planner import plan
from outlast.inference.mig.profiles import models_called

HERE = Path(__file__).parent


class Case(NamedTuple):
    name: str
    model: str
    body: bytes
    content_type: str
    callers: int
    requests: int
    """Of each caller, in each round."""


def as_json(value: object) -> tuple[bytes, str]:
    return json.dumps(value, separators=(",", ":")).encode(), "application/json"


CASES = [
    Case("small JSON", "plain", *as_json({"prompt": "hello"}), 1, 100),
    Case("10,000 numbers", "plain", *as_json([number + 0.5 for number in range(10_000)]), 1, 20),
    Case("4 MiB of bytes", "plain", os.urandom(4 << 20), "application/octet-stream", 1, 4),
    Case("16 callers", "plain", *as_json({"prompt": "hello"}), 16, 12),
    Case("16 callers, batched", "batch", *as_json({"prompt": "hello"}), 16, 12),
]


def call(url: str, token: str, case: Case) -> list[float]:
    connection, seconds = HTTPConnection(urlsplit(url).netloc), []
    connection.connect()
    headers = {"Content-Type": case.content_type, "Authorization": f"Bearer {token}"}
    for _ in range(case.requests):
        began = time.perf_counter()
        connection.request("POST", urlsplit(url).path or "/", case.body, headers)
        answer = connection.getresponse().read()
        seconds.append(time.perf_counter() - began)
        assert answer == case.body, answer[:200]
    connection.close()
    return seconds


def compare(case: Case, systems: dict[str, tuple[str, str]], rounds: int) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in systems}
    with ThreadPoolExecutor(case.callers) as pool:
        for round in range(rounds + 1):
            for name, (url, token) in systems.items():
                callers = [pool.submit(call, url, token, case) for _ in range(case.callers)]
                seconds[name] += [each for caller in callers for each in caller.result() if round]
    medians = {name: 1000 * statistics.median(each) for name, each in seconds.items()}
    tails = {name: 1000 * statistics.quantiles(each, n=100)[-1] for name, each in seconds.items()}
    cells = "".join(f"  {name} {medians[name]:6.2f} ms (p99 {tails[name]:6.2f})" for name in systems)
    print(f"{case.name:20}{cells}  {medians['Outlast'] / medians['Serve'] - 1:+.0%}", flush=True)


def platform(*words: str) -> str:
    return subprocess.check_output([sys.executable, "-m", "outlast", *words], text=True)


def time_the_planner() -> None:
    (model,), chance = models_called("H100"), random.Random(0)
    for count in (10, 1000, 100_000):
        slowest = 0.0
        for _ in range(10):
            weights = [chance.random() for _ in model.profiles]
            requests, began = chance.choices(model.profiles, weights, k=count), time.perf_counter()
            plan(requests, model.profiles)
            slowest = max(slowest, time.perf_counter() - began)
        began = time.perf_counter()
        names = [profile.name for profile in requests]
        platform("mig", "plan", "--gpu", "H100", "--json", *(f"{n}:{names.count(n)}" for n in set(names)))
        command = time.perf_counter() - began
        print(
            f"Planning {count:,} slices: at most {slowest:.3f} s in ten mixes; {command:.2f} s as a command"
        )


def time_services(rounds: int) -> None:
    ray_address = json.loads(platform("up", "--nodes", "1", "--cpus", "3", "--json"))["ray_address"]
    client = Client()

    def start(name: str, service: dict[str, object]) -> tuple[str, str]:
        began = time.perf_counter()
        client.submit(JobSpec(name=name, workdir=HERE / "workload", service=service))
        with client.service(name) as ready:
            print(f"The service {name} was ready {time.perf_counter() - began:.1f} s after its submission")
            return ready.address, ready.token

    # Serve gets its proxy only from whoever starts it, so the bare one goes first.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    daemon = psutil.Process(Home.from_environment().plan().daemon_pid)
    bare = [sys.executable, str(HERE / "bare_serve.py"), ray_address, str(port)]
    subprocess.run(bare, env=daemon.environ(), check=True)
    ours = {
        "plain": start("plain", {"class": "echo:Echo"}),
        "batch": start("batch", {"class": "echo:BatchEcho", "batch": 16}),
    }
    for case in CASES:
        compare(
            case,
            {"Serve": (f"http://127.0.0.1:{port}/{case.model}", ""), "Outlast": ours[case.model]},
            rounds,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    rounds = parser.parse_args().rounds
    time_the_planner()
    with tempfile.TemporaryDirectory() as home:
        os.environ.pop("PLATFORM_ADDRESS", None)
        os.environ["PLATFORM_HOME"] = home
        try:
            time_services(rounds)
        finally:
            platform("down")


if __name__ == "__main__":
    main()
