"""How the web page and `/metrics` hold up with a million steps, 10,000 jobs and 1,024 nodes.

The controller, its HTTP server and Chromium are real. Nodes and supervisors are played by this script.
"""

import argparse
import json
import math
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import httpx

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from outlast.contract import LogLines, Report, StepRecord
from outlast.controller.grants import Amount
from outlast.records import JobState, Progress
from outlast.spec import JobSpec
from support.browser import BrowsedController, chromium
from support.waiting import wait_until

STEPS = {"thousand": 1_000, "million": 1_000_000}
FINISHED, QUEUED, RUNNING, NODES = 10_000, 1_000, 100, 1_024
SPIKE_STEP, SPIKE = 777, 20.0
REPEATS = 7

WRITE_EVENTS = f"""
import math, sys
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter
writer = RecordWriter(sys.argv[1] + "/events.out.tfevents.1")
for step in range(1, {STEPS["million"]} + 1):
    event = Event(wall_time=step, step=step)
    event.summary.value.add(tag="loss", simple_value={SPIKE} if step == {SPIKE_STEP} else 2 + math.sin(step))
    writer.write(event.SerializeToString())
writer.close()
"""


def milliseconds(action):
    def once():
        started = time.perf_counter()
        action()
        return 1000 * (time.perf_counter() - started)

    return median(once() for _ in range(REPEATS))


def report_of(steps):
    def record(step):
        loss = SPIKE if step == SPIKE_STEP else 2 + math.sin(step)
        return StepRecord(time=time.time(), step=step, loss=loss, step_seconds=0.25, world_size=1)

    return Report(sequence=2, progress=Progress(state="RUNNING", world_size=1), steps=[*map(record, steps)])


def fill(served):
    core, jobs = served.core, served.core.jobs

    def submit(name, number, **keys):
        spec = JobSpec(name=name, run="true", **keys)
        return jobs.submit(spec, time.time(), code="0", request_id=f"{name}{number}", checkpoint_root="/none")

    def add_jobs():
        with jobs.store.transaction(durable=False):
            for number in range(FINISHED):
                jobs.end(submit("finished", number), time.time(), JobState.SUCCEEDED, "Succeeded.")
            for number in range(RUNNING):
                submit("running", number, workers=8)
            for number in range(QUEUED):
                submit("queued", number, workers=2 * NODES)

    for number in range(NODES):
        served.add_node(f"node-{number:04}", Amount(cpu=1))
    for name, steps in STEPS.items():
        id = served.submit(name=name).id
        lines = [f"step {step}: the loss is 2.345" for step in range(steps)]
        served.supervisor(id).report(state="RUNNING", step=steps, logs=[LogLines(rank=0, lines=lines)])
        for start in range(1, steps, 200):
            core.history.record(id, report_of(range(start, start + 200)), time.time())
    served.act(add_jobs)


def recording_microseconds(served):
    """Of a report with two steps, as a running job sends, with its share of the folding."""
    id, first = served.client.status("million").id, STEPS["million"] + 1
    reports = [report_of((step, step + 1)) for step in range(first, first + 10_000, 2)]
    started = time.perf_counter()
    for report in reports:
        served.core.history.record(id, report, time.time())
    return 1e6 * (time.perf_counter() - started) / len(reports)


def measure_page(served, browser):
    context = browser.new_context()
    page = context.new_page()
    page.goto(served.client.dashboard_link())
    page.wait_for_selector("tbody tr")
    views = {
        "jobs/thousand": ("/api/view/jobs/thousand/charts", ".loss .line"),
        "jobs/million": ("/api/view/jobs/million/charts", ".loss .line"),
        "jobs": ("/api/view/jobs", ".finished tr"),
        "fleet": ("/api/nodes", ".squares a"),
    }
    print("| View | From navigation until drawn | Its largest request | That answer |\n|---|---|---|---|")
    for view, (route, drawn) in views.items():

        def load(view=view, drawn=drawn):
            page.goto("about:blank")
            page.goto(f"{served.address}/#/{view}", wait_until="commit")
            page.wait_for_function("drawn => document.querySelector(drawn)", arg=drawn)
            return page.evaluate("new Promise(done => setTimeout(() => done(performance.now())))")

        shown = median(load() for _ in range(REPEATS))
        page.goto("about:blank")
        print(f"| {view} | {shown:.0f} ms | {describe(served.http, route)} |")
    print(f"| /metrics | | {describe(served.http, '/metrics')} |")


def describe(http, route):
    size = len(http.get(route).raise_for_status().content)
    return f"{milliseconds(lambda: http.get(route)):.0f} ms | {size / 1000:.0f} kB"


def measure_tensorboard(python, folder):
    subprocess.run([python, "-c", WRITE_EVENTS, folder], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [python, "-m", "tensorboard.main", f"--logdir={folder}", "--host=127.0.0.1", f"--port={port}"]
    fresh = httpx.Limits(max_keepalive_connections=0)  # As for the controller.
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, limits=fresh)
    route = "/data/plugin/scalars/scalars?run=.&tag=loss"

    def whole_curve():
        try:
            points = http.get(route).json()
        except (httpx.TransportError, json.JSONDecodeError):
            return None
        return points if points and points[-1][1] == STEPS["million"] else None

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            has_spike = any(loss == SPIKE for _, _, loss in wait_until(whole_curve, "TensorBoard"))
            print(f"| TensorBoard, million | | {describe(http, route)} |\nIt keeps the spike: {has_spike}")
        finally:
            server.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tensorboard", metavar="PYTHON", help="one with tensorboard, tensorboardX and crc32c"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, closing(BrowsedController(Path(folder), 0)) as served:
        fill(served)
        with chromium() as browser:
            measure_page(served, browser)
        if options.tensorboard:
            with tempfile.TemporaryDirectory() as events:
                measure_tensorboard(options.tensorboard, events)
        trace = served.core.history.read(served.client.status("million").id)
        print(f"Outlast keeps the spike: {any(bucket.highest_loss == SPIKE for bucket in trace.buckets)}")
        print(f"Recording a report: {recording_microseconds(served):.0f} microseconds")
        largest = max(file.stat().st_size for file in (served.home.state / "history").iterdir())
        print(f"The million steps on disk: {largest / 1000:.0f} kB")


if __name__ == "__main__":
    main()
